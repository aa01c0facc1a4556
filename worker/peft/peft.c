#include "worker/peft/peft.h"

#include <xxhash.h>

#include "common/check.h"
#include "common/file.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "worker/peft/numbers.h"
#include "worker/peft/pairs.h"

enum { MIB = 1 << 20 };

/* A module, or one expert's, within its pair. */
struct entry {
    struct factor_pair *pair; /* NULL if the adapter leaves it alone. */
    size_t a_first, b_first;
    bool is_read;
    XXH128_hash_t hashes[2]; /* Of its factors, once it is. */
};

struct peft_adapter {
    const struct peft_model *model;
    struct shards files; /* Their arena holds all that is small. */
    struct module_index index;
    struct factor_pairs pairs;
    struct entry **entries; /* For each target: NULL, or one for each expert. */

    struct float_reader reader;
    const struct factor_pair *held; /* That whose numbers `a` and `b` have. */
    struct buffer a, b, packed;
};

/* ---- Opening */

static size_t numbers_in(const struct stored_tensor *matrix)
{
    return matrix->shape[0] * matrix->shape[1];
}

static bool open_file(struct shards *files, const char *folder, struct error *err)
{
    static const char *const names[] = {"adapter_model.safetensors", "adapter_model.bin"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (file_exists(arena_format(&files->arena, "%s/%s", folder, names[i])))
            return shards_open_file(files, folder, names[i], err);
    return error_set(err, ERROR_NOT_FOUND, "%s/%s: missing, and so is %s", folder, names[0], names[1]);
}

static bool check_size(const struct peft_adapter *adapter, struct error *err)
{
    const struct factor_pairs pairs = adapter->pairs;
    size_t bytes = 0;
    for (size_t i = 0; i < pairs.count; i++)
        bytes += (numbers_in(pairs.items[i].a) + numbers_in(pairs.items[i].b)) * sizeof(float);
    return bytes <= adapter->model->max_bytes ||
           error_set(err, ERROR_UNSUPPORTED,
                     "%s: takes %zu MiB as floats, but there is room for %zu; raise --lora-memory-mib",
                     adapter->files.listing, DIVIDE_UP(bytes, MIB), adapter->model->max_bytes / MIB);
}

static bool assign(struct peft_adapter *adapter, struct factor_pair *pair, struct error *err)
{
    const struct found_module *module = &pair->module;
    for (uint32_t i = 0; i < module->expert_count * module->target_count; i++) {
        const struct lora_target *target = module->targets[i % module->target_count];
        const size_t expert = i / module->target_count;
        struct entry **stack = &adapter->entries[target - adapter->model->targets];
        if (!*stack) *stack = ARENA_ARRAY(&adapter->files.arena, struct entry, MAX(target->experts, 1U));
        struct entry *entry = &(*stack)[module->first_expert + expert];
        if (entry->pair)
            return error_set(err, ERROR_INVALID, "%s: %.150s: other tensors are for the same module",
                             adapter->files.listing, pair->a->name);
        *entry = (struct entry){pair, .a_first = expert * pair->rank * target->inputs,
                                .b_first = (size_t)i * target->outputs * pair->rank};
    }
    return true;
}

static bool assign_all(struct peft_adapter *adapter, struct error *err)
{
    adapter->entries = ARENA_ARRAY(&adapter->files.arena, struct entry *, adapter->model->target_count);
    for (size_t i = 0; i < adapter->pairs.count; i++)
        if (!assign(adapter, &adapter->pairs.items[i], err)) return false;
    return true;
}

/* A targeted module without tensors keeps the factors that PEFT starts it with. */
static bool check_absent(const struct peft_adapter *adapter, struct peft_config *config, struct error *err)
{
    const char *absent = NULL, *path = adapter->files.listing;
    for (size_t i = 0; !absent && i < adapter->model->target_count; i++) {
        const struct lora_target *target = &adapter->model->targets[i];
        if (!adapter->entries[i] && !target->experts && peft_config_targets_module(config, target->module))
            absent = target->module;
    }
    if (absent && peft_config_starts_random(config))
        return error_set(err, ERROR_INVALID,
                         "%s: %s: missing, so PEFT would draw it at random, as init_lora_weights is false",
                         path, absent);
    if (absent)
        log_warning("%s: has no tensors for some targeted modules, such as %s, which stay as they are", path,
                    absent);
    return peft_config_check(config, err);
}

struct peft_adapter *peft_open(const char *folder, const struct peft_model *model, struct error *err)
{
    struct peft_adapter *adapter = NEW(struct peft_adapter);
    adapter->model = model;
    adapter->index = modules_index(model, &adapter->files.arena);
    struct peft_config *config = peft_config_read(folder, err);
    const bool ok = config && open_file(&adapter->files, folder, err) &&
                    pairs_find(&adapter->files.items[0], config, &adapter->index, &adapter->pairs, err) &&
                    check_size(adapter, err) && assign_all(adapter, err) &&
                    check_absent(adapter, config, err);
    peft_config_destroy(config);
    if (ok) return adapter;
    peft_close(adapter);
    return NULL;
}

void peft_close(struct peft_adapter *adapter)
{
    if (!adapter) return;
    buffer_free(&adapter->a);
    buffer_free(&adapter->b);
    buffer_free(&adapter->packed);
    float_reader_free(&adapter->reader);
    shards_close(&adapter->files);
    free(adapter);
}

struct lora_shape peft_shape(const struct peft_adapter *adapter, size_t target, uint32_t expert)
{
    const struct factor_pair *pair = adapter->entries[target] ? adapter->entries[target][expert].pair : NULL;
    return pair ? (struct lora_shape){pair->rank, pair->scale, pair} : (struct lora_shape){0};
}

/* ---- Reading */

static float *room_for(struct buffer *buffer, const struct stored_tensor *tensor)
{
    return (void *)buffer_at_least(buffer, numbers_in(tensor) * sizeof(float));
}

static bool read_whole(struct peft_adapter *adapter, const struct stored_tensor *tensor, float *to,
                       struct error *err)
{
    const struct stored_matrix matrix = {&adapter->files.items[0], tensor};
    return floats_read(&adapter->reader, matrix, 0, numbers_in(tensor), to, err);
}

/* Turns [outputs, rank, experts] into [experts, outputs, rank]. */
static bool read_b(struct peft_adapter *adapter, const struct factor_pair *pair, float *to, struct error *err)
{
    const size_t experts = pair->module.expert_count, rank = pair->rank, outputs = pair->b->shape[0];
    if (experts == 1) return read_whole(adapter, pair->b, to, err);
    float *packed = room_for(&adapter->packed, pair->b);
    if (!read_whole(adapter, pair->b, packed, err)) return false;
    for (size_t output = 0; output < outputs; output++)
        for (size_t expert = 0; expert < experts; expert++)
            for (size_t i = 0; i < rank; i++)
                to[(expert * outputs + output) * rank + i] = packed[(output * rank + i) * experts + expert];
    return true;
}

static bool hold(struct peft_adapter *adapter, struct factor_pair *pair, struct error *err)
{
    if (adapter->held == pair) return true;
    adapter->reader.rounded_values = 0;
    const bool ok = read_whole(adapter, pair->a, room_for(&adapter->a, pair->a), err) &&
                    read_b(adapter, pair, room_for(&adapter->b, pair->b), err);
    pair->rounded_values = adapter->reader.rounded_values;
    adapter->held = ok ? pair : NULL;
    return ok;
}

bool peft_read(struct peft_adapter *adapter, size_t target, uint32_t expert, struct lora_factors *factors,
               struct error *err)
{
    const struct lora_target *module = &adapter->model->targets[target];
    struct entry *entry = &adapter->entries[target][expert];
    if (!hold(adapter, entry->pair, err)) return false;
    *factors = (struct lora_factors){room_for(&adapter->a, entry->pair->a) + entry->a_first,
                                     room_for(&adapter->b, entry->pair->b) + entry->b_first};
    entry->hashes[0] = XXH3_128bits(factors->a, sizeof(float) * entry->pair->rank * module->inputs);
    entry->hashes[1] = XXH3_128bits(factors->b, sizeof(float) * entry->pair->rank * module->outputs);
    entry->is_read = true;
    return true;
}

/* ---- The summary */

static void hash_entry(XXH3_state_t *state, const struct lora_target *target, uint32_t expert,
                       const struct entry *entry)
{
    CHECK(entry->is_read);
    XXH3_128bits_update(state, target->module, strlen(target->module) + 1);
    XXH3_128bits_update(state, (const uint32_t[]){expert, entry->pair->rank}, 2 * sizeof(uint32_t));
    XXH3_128bits_update(state, &entry->pair->scale, sizeof entry->pair->scale);
    XXH3_128bits_update(state, entry->hashes, sizeof entry->hashes);
}

static XXH128_hash_t hash(const struct peft_adapter *adapter)
{
    XXH3_state_t *state = XXH3_createState();
    CHECK(state);
    XXH3_128bits_reset(state);
    for (size_t i = 0; i < adapter->model->target_count; i++) {
        const struct lora_target *target = adapter->index.sorted[i];
        const struct entry *stack = adapter->entries[target - adapter->model->targets];
        for (uint32_t expert = 0; stack && expert < MAX(target->experts, 1U); expert++)
            if (stack[expert].pair) hash_entry(state, target, expert, &stack[expert]);
    }
    const XXH128_hash_t digest = XXH3_128bits_digest(state);
    XXH3_freeState(state);
    return digest;
}

bool peft_summarise(const struct peft_adapter *adapter, struct peft_summary *summary, struct error *err)
{
    const XXH128_hash_t digest = hash(adapter);
    *summary = (struct peft_summary){.hash_low = digest.low64, .hash_high = digest.high64};
    for (size_t i = 0; i < adapter->pairs.count; i++) {
        summary->rank = MAX(summary->rank, adapter->pairs.items[i].rank);
        summary->rounded_values += adapter->pairs.items[i].rounded_values;
    }
    return shard_is_unchanged(&adapter->files.items[0]) ||
           error_set(err, ERROR_UNAVAILABLE, "%s: changed while it was read", adapter->files.listing);
}
