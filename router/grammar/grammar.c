#include "router/grammar/grammar.h"

#include <sys/queue.h>
#include <xxhash.h>

#include "common/check.h"
#include "common/memory.h"
#include "common/sampling.h"
#include "router/callers/shares.h"
#include "router/grammar/compiled.h"
#include "router/grammar/compiler.h"
#include "router/grammar/waiting.h"
#include "router/request/task_pool.h"

/* Unpacked, each state's mask has a few vectors and a node of a hash table around it. */
enum { BUCKET_COUNT = 1 << 14, MEMORY_PER_PACKED_BYTE = 2, ENTRY_BYTES = 4096 };

static const struct share_bounds held_bounds = {.alone = (uint64_t)MAX_HELD_GRAMMARS_MIB << 20,
                                                .together = (uint64_t)MAX_ALL_HELD_GRAMMARS_MIB << 20};

enum entry_state {
    UNCOMPILED, /* Also after an attempt that failed through no fault of the grammar. */
    COMPILING,
    COMPILED,
    REFUSED,
};

/* The mutex guards all but `format`, and `grammar` once that is compiled. */
struct entry {
    struct grammar grammar; /* First, so that it leads back here. */
    struct grammars *owner;
    struct span format;
    uint64_t hash;
    enum entry_state state;
    struct error refusal;
    size_t bytes, holder_count; /* Those that wait for it hold it too. */
    struct caller payer;        /* The first of its present holders. */
    pthread_cond_t changed;
    LIST_ENTRY(entry) bucket_link;
    TAILQ_ENTRY(entry) idle_link; /* While it has no holder. */
};

TAILQ_HEAD(entry_queue, entry);

struct grammars {
    bool has_reserved_id;
    uint32_t reserved_id;
    struct matcher_commons commons;

    pthread_mutex_t preparing; /* Guards the making of these and the masks, at the first grammar. */
    struct span *pieces;
    struct shim_vocabulary *vocabulary;
    struct compilers *compilers;

    pthread_mutex_t mutex;
    LIST_HEAD(, entry) buckets[BUCKET_COUNT];
    struct entry_queue idle; /* The least recently used is first. */
    size_t idle_bytes;
    struct shares held;
    uint64_t entries_made;
};

struct grammars *grammars_create(const struct tokenizer *tokenizer, uint32_t vocabulary_size)
{
    struct grammars *grammars = NEW(struct grammars);
    grammars->commons.tokenizer = tokenizer;
    grammars->commons.vocabulary_size = vocabulary_size;
    pthread_mutex_init(&grammars->preparing, NULL);
    pthread_mutex_init(&grammars->mutex, NULL);
    TAILQ_INIT(&grammars->idle);
    return grammars;
}

static void destroy_entries(struct entry_queue *entries)
{
    for (struct entry *entry = TAILQ_FIRST(entries), *next; entry; entry = next) {
        next = TAILQ_NEXT(entry, idle_link);
        shim_grammar_destroy(entry->grammar.shim);
        pthread_cond_destroy(&entry->changed);
        free((char *)entry->format.data);
        free(entry);
    }
}

void grammars_reserve_token(struct grammars *grammars, uint32_t id)
{
    grammars->has_reserved_id = true;
    grammars->reserved_id = id;
}

void grammars_destroy(struct grammars *grammars)
{
    if (!grammars) return;
    CHECK(grammars->held.counted == 0);
    destroy_entries(&grammars->idle);
    compilers_destroy(grammars->compilers);
    shim_vocabulary_destroy(grammars->vocabulary);
    mask_cache_destroy(grammars->commons.masks);
    free(grammars->pieces);
    pthread_mutex_destroy(&grammars->preparing);
    pthread_mutex_destroy(&grammars->mutex);
    free(grammars);
}

/* ---- Compiling, outside the mutex */

static void prepare(struct grammars *grammars)
{
    pthread_mutex_lock(&grammars->preparing);
    if (!grammars->pieces) {
        const uint32_t size = grammars->commons.vocabulary_size;
        grammars->pieces = NEW_ARRAY(struct span, size);
        for (uint32_t id = 0; id < size; id++) {
            const struct span piece = tokenizer_piece(grammars->commons.tokenizer, id);
            const bool is_text = piece.size > 0 && !tokenizer_is_special(grammars->commons.tokenizer, id) &&
                                 !(grammars->has_reserved_id && id == grammars->reserved_id);
            grammars->pieces[id] = is_text ? piece : span_of("");
        }
        grammars->vocabulary = shim_vocabulary_create(grammars->pieces, size);
        grammars->compilers = compilers_create(grammars->pieces, size);
        grammars->commons.masks = mask_cache_create((size + MASK_WORD_IDS - 1) / MASK_WORD_IDS);
    }
    pthread_mutex_unlock(&grammars->preparing);
}

static struct shim_grammar *compile(struct grammars *grammars, struct span format, double deadline,
                                    size_t *bytes, struct error *err)
{
    prepare(grammars);
    struct buffer packed = {0};
    const bool ok =
        program_can_be_compiler()
            ? compilers_compile(grammars->compilers, format, deadline, &packed, err)
            : shim_compile(grammars->vocabulary, format, (size_t)MAX_GRAMMAR_MIB << 20, &packed, err);
    struct shim_grammar *shim =
        ok ? shim_grammar_unpack(grammars->vocabulary, buffer_span(&packed), MAX_TOKEN_WORK) : NULL;
    if (ok && !shim)
        error_set(err, ERROR_INVALID, "the grammar is too ambiguous: its start passes the limit");
    *bytes = shim ? packed.size * MEMORY_PER_PACKED_BYTE : 0;
    buffer_free(&packed);
    return shim;
}

/* ---- The cache, under the mutex */

static struct entry *add_entry(struct grammars *grammars, struct span format, uint64_t hash)
{
    struct entry *entry = NEW(struct entry);
    entry->grammar = (struct grammar){.number = ++grammars->entries_made, .commons = &grammars->commons};
    entry->owner = grammars;
    entry->format = (struct span){memory_duplicate(format.data, format.size), format.size};
    entry->hash = hash;
    entry->bytes = ENTRY_BYTES + format.size;
    pthread_cond_init(&entry->changed, NULL);
    LIST_INSERT_HEAD(&grammars->buckets[hash % BUCKET_COUNT], entry, bucket_link);
    return entry;
}

static void leave_idle(struct grammars *grammars, struct entry *entry)
{
    TAILQ_REMOVE(&grammars->idle, entry, idle_link);
    grammars->idle_bytes -= entry->bytes;
}

static struct entry *hold_entry(struct grammars *grammars, struct span format, uint64_t hash)
{
    struct entry *entry = LIST_FIRST(&grammars->buckets[hash % BUCKET_COUNT]);
    while (entry && (entry->hash != hash || !span_equal(entry->format, format)))
        entry = LIST_NEXT(entry, bucket_link);
    if (entry && entry->holder_count == 0) leave_idle(grammars, entry);
    if (!entry) entry = add_entry(grammars, format, hash);
    if (entry->holder_count++ > 0) return entry;
    entry->payer = *task_pool_running_caller();
    shares_change(&grammars->held, held_bounds, &entry->payer, (int64_t)entry->bytes);
    return entry;
}

static void let_go(struct grammars *grammars, struct entry *entry)
{
    if (--entry->holder_count > 0) return;
    shares_change(&grammars->held, held_bounds, &entry->payer, -(int64_t)entry->bytes);
    grammars->idle_bytes += entry->bytes;
    TAILQ_INSERT_TAIL(&grammars->idle, entry, idle_link);
}

/* Moves them to `evicted`, to be freed outside the mutex. */
static void evict(struct grammars *grammars, struct entry_queue *evicted)
{
    while (grammars->idle_bytes > (size_t)GRAMMAR_CACHE_MIB << 20) {
        struct entry *entry = TAILQ_FIRST(&grammars->idle);
        leave_idle(grammars, entry);
        LIST_REMOVE(entry, bucket_link);
        TAILQ_INSERT_TAIL(evicted, entry, idle_link);
    }
}

static bool has_room(const struct grammars *grammars, struct error *err)
{
    return shares_have_room(&grammars->held, held_bounds, task_pool_running_caller(), 0) ||
           error_set(err, ERROR_UNAVAILABLE, "the server is full: its requests hold over %d MiB of grammars",
                     MAX_HELD_GRAMMARS_MIB);
}

/* Leaves the mutex meanwhile. Fails only if the outcome is not the grammar's own. */
static bool compile_entry(struct grammars *grammars, struct entry *entry, double deadline, struct error *err)
{
    if (!has_room(grammars, err)) return false;
    entry->state = COMPILING;
    pthread_mutex_unlock(&grammars->mutex);
    size_t bytes;
    struct error failure = {0};
    struct shim_grammar *shim = compile(grammars, entry->format, deadline, &bytes, &failure);
    pthread_mutex_lock(&grammars->mutex);
    /* Others may have been compiled meanwhile. */
    if (shim && has_room(grammars, &failure)) {
        entry->state = COMPILED;
        entry->grammar.shim = shim;
        entry->bytes += bytes;
        shares_change(&grammars->held, held_bounds, &entry->payer, (int64_t)bytes);
    } else {
        shim_grammar_destroy(shim);
        entry->state = failure.kind == ERROR_INVALID ? REFUSED : UNCOMPILED;
        *(entry->state == REFUSED ? &entry->refusal : err) = failure;
    }
    pthread_cond_broadcast(&entry->changed);
    return entry->state != UNCOMPILED;
}

/* One thread compiles, and the others wait. If that one is cancelled, another starts over. */
static bool settle(struct grammars *grammars, struct entry *entry, struct error *err)
{
    if (entry->state == COMPILED || entry->state == REFUSED) return true;
    if (!task_pool_step_aside(err)) return false;
    const double deadline = clock_seconds() + MAX_COMPILE_WAIT_SECONDS;
    bool ok = true;
    while (ok && entry->state == COMPILING)
        ok = wait_a_moment(&entry->changed, &grammars->mutex, deadline, err);
    if (ok && entry->state == UNCOMPILED) ok = compile_entry(grammars, entry, deadline, err);
    task_pool_step_back();
    return ok;
}

struct grammar *grammars_compile(struct grammars *grammars, struct span format, struct error *err)
{
    if (format.size > MAX_FORMAT_BYTES) {
        error_set(err, ERROR_INVALID, "the grammar has %zu bytes, but may have %d", format.size,
                  MAX_FORMAT_BYTES);
        return NULL;
    }
    const uint64_t hash = XXH3_64bits(format.data, format.size);
    struct entry_queue evicted = TAILQ_HEAD_INITIALIZER(evicted);
    pthread_mutex_lock(&grammars->mutex);
    struct entry *entry = hold_entry(grammars, format, hash);
    const bool is_settled = settle(grammars, entry, err), ok = is_settled && entry->state == COMPILED;
    if (is_settled && !ok) *err = entry->refusal;
    if (!ok) let_go(grammars, entry);
    evict(grammars, &evicted);
    pthread_mutex_unlock(&grammars->mutex);
    destroy_entries(&evicted);
    return ok ? &entry->grammar : NULL;
}

/* Frees nothing, so the engine's thread may call it. The next grammars_compile trims the cache. */
void grammar_release(struct grammar *grammar)
{
    if (!grammar) return;
    struct entry *entry = (struct entry *)grammar;
    struct grammars *grammars = entry->owner;
    pthread_mutex_lock(&grammars->mutex);
    let_go(grammars, entry);
    pthread_mutex_unlock(&grammars->mutex);
}
