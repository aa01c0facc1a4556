#include "router/events/batch.h"

#include <msgpack/pack.h>
#include <time.h>

#include "common/memory.h"
#include "common/utf8.h"

enum { MAX_RUN_BLOCKS = 256 };

/* llm-d's name for the memory in which a model computes. It scores "CPU" lower, as a place for offloading. */
static const char MEDIUM[] = "GPU";

/* The blocks of one part that will make one event. Stored ones follow each other in a prompt. */
struct run {
    uint32_t count;
    uint64_t hashes[MAX_RUN_BLOCKS];
    uint32_t ids[MAX_RUN_BLOCKS * TOKENS_PER_BLOCK];
    bool is_first;
    uint64_t parent_hash;
    struct buffer salt, adapter;
};

struct batch {
    void (*send)(void *context, struct span payload);
    void *context;
    uint32_t window_tokens;
    bool runs_store; /* Otherwise they remove. */
    struct run runs[PART_COUNT];
    uint32_t event_count;
    struct buffer events, payload;
    msgpack_packer packer; /* Writes to `events`. */
};

static int append(void *buffer, const char *bytes, size_t size)
{
    buffer_append(buffer, (struct span){bytes, size});
    return 0;
}

struct batch *batch_create(void (*send)(void *context, struct span payload), void *context)
{
    struct batch *batch = NEW(struct batch);
    batch->send = send;
    batch->context = context;
    msgpack_packer_init(&batch->packer, &batch->events, append);
    return batch;
}

void batch_destroy(struct batch *batch)
{
    for (struct run *run = batch->runs; run < batch->runs + PART_COUNT; run++) {
        buffer_free(&run->salt);
        buffer_free(&run->adapter);
    }
    buffer_free(&batch->events);
    buffer_free(&batch->payload);
    free(batch);
}

/* Nil if it is empty. A decoder may refuse a whole message for a string that is not UTF-8. */
static void pack_text(msgpack_packer *packer, struct span text)
{
    if (text.size == 0)
        msgpack_pack_nil(packer);
    else if (utf8_valid(text))
        msgpack_pack_str_with_body(packer, text.data, text.size);
    else
        msgpack_pack_bin_with_body(packer, text.data, text.size);
}

static void begin_event(struct batch *batch, const char *tag, size_t fields)
{
    batch->event_count++;
    msgpack_pack_array(&batch->packer, 1 + fields);
    pack_text(&batch->packer, span_of(tag));
}

/* Always in 64 bits: llm-d refuses a hash in a shorter form. */
static void pack_hashes(msgpack_packer *packer, const struct run *run)
{
    msgpack_pack_array(packer, run->count);
    for (uint32_t i = 0; i < run->count; i++) msgpack_pack_fix_uint64(packer, run->hashes[i]);
}

/* vLLM names the adapter here too. llm-d would mix that into its keys, and then match no request to them. */
static void pack_extra_keys(msgpack_packer *packer, const struct run *run)
{
    if (run->salt.size == 0) {
        msgpack_pack_nil(packer);
        return;
    }
    msgpack_pack_array(packer, run->count);
    msgpack_pack_array(packer, 1);
    pack_text(packer, buffer_span(&run->salt));
    for (uint32_t i = 1; i < run->count; i++) msgpack_pack_nil(packer);
}

static void pack_stored(struct batch *batch, enum cache_part part)
{
    static const char *const kinds[PART_COUNT] = {
        [PART_FULL] = "full_attention", [PART_SLIDING] = "sliding_window", [PART_STATE] = "mamba"};
    msgpack_packer *packer = &batch->packer;
    const struct run *run = &batch->runs[part];
    const uint32_t tokens = run->count * TOKENS_PER_BLOCK;
    begin_event(batch, "BlockStored", 11);
    pack_hashes(packer, run);
    run->is_first ? msgpack_pack_nil(packer) : msgpack_pack_fix_uint64(packer, run->parent_hash);
    msgpack_pack_array(packer, tokens);
    for (uint32_t i = 0; i < tokens; i++) msgpack_pack_uint32(packer, run->ids[i]);
    msgpack_pack_uint32(packer, TOKENS_PER_BLOCK);
    msgpack_pack_nil(packer); /* lora_id, which the name has replaced. */
    pack_text(packer, span_of(MEDIUM));
    pack_text(packer, buffer_span(&run->adapter));
    pack_extra_keys(packer, run);
    msgpack_pack_uint32(packer, part);
    pack_text(packer, span_of(kinds[part]));
    part == PART_SLIDING ? msgpack_pack_uint32(packer, batch->window_tokens) : msgpack_pack_nil(packer);
}

static void pack_removed(struct batch *batch, enum cache_part part)
{
    begin_event(batch, "BlockRemoved", 3);
    pack_hashes(&batch->packer, &batch->runs[part]);
    pack_text(&batch->packer, span_of(MEDIUM));
    msgpack_pack_uint32(&batch->packer, part);
}

static void send_events(struct batch *batch)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    msgpack_packer packer;
    msgpack_packer_init(&packer, &batch->payload, append);
    msgpack_pack_array(&packer, 3);
    msgpack_pack_double(&packer, (double)now.tv_sec + (double)now.tv_nsec * 1e-9);
    msgpack_pack_array(&packer, batch->event_count);
    buffer_append(&batch->payload, buffer_span(&batch->events));
    msgpack_pack_uint32(&packer, 0); /* data_parallel_rank */
    batch->send(batch->context, buffer_span(&batch->payload));
    buffer_truncate(&batch->payload, 0);
    buffer_truncate(&batch->events, 0);
    batch->event_count = 0;
}

/* All at once and the full part first, since the others' parents are full blocks. */
static void end_runs(struct batch *batch)
{
    for (enum cache_part part = 0; part < PART_COUNT; part++) {
        if (batch->runs[part].count == 0) continue;
        if (batch->events.size >= BATCH_BYTES) send_events(batch);
        (batch->runs_store ? pack_stored : pack_removed)(batch, part);
        batch->runs[part].count = 0;
    }
}

static struct run *run_with_room(struct batch *batch, enum cache_part part, bool stores)
{
    if (batch->runs_store != stores || batch->runs[part].count == MAX_RUN_BLOCKS) end_runs(batch);
    batch->runs_store = stores;
    return &batch->runs[part];
}

static void replace_text(struct buffer *buffer, struct span text)
{
    buffer_truncate(buffer, 0);
    buffer_append(buffer, text);
}

void batch_store(struct batch *batch, enum cache_part part, const struct told_block *block)
{
    struct run *run = run_with_room(batch, part, true);
    if (run->count > 0 && (block->is_first || block->parent_hash != run->hashes[run->count - 1]))
        end_runs(batch);
    if (run->count == 0) {
        run->is_first = block->is_first;
        run->parent_hash = block->parent_hash;
        replace_text(&run->salt, block->salt);
        replace_text(&run->adapter, span_of(block->adapter ? block->adapter : ""));
    }
    memcpy(run->ids + (size_t)run->count * TOKENS_PER_BLOCK, block->ids, TOKENS_PER_BLOCK * sizeof *run->ids);
    run->hashes[run->count++] = block->hash;
}

void batch_remove(struct batch *batch, enum cache_part part, uint64_t hash)
{
    struct run *run = run_with_room(batch, part, false);
    run->hashes[run->count++] = hash;
}

void batch_clear(struct batch *batch, struct cache_shape shape)
{
    end_runs(batch);
    begin_event(batch, "AllBlocksCleared", 0);
    batch->window_tokens = shape.window_blocks * TOKENS_PER_BLOCK;
}

bool batch_is_empty(const struct batch *batch)
{
    for (enum cache_part part = 0; part < PART_COUNT; part++)
        if (batch->runs[part].count > 0) return false;
    return batch->event_count == 0;
}

void batch_send(struct batch *batch)
{
    end_runs(batch);
    send_events(batch);
}
