#include "worker/peft/peft.h"

#include <sys/mman.h>
#include <xxhash.h>

#include "common/check.h"
#include "common/file.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "worker/peft/numbers.h"
#include "worker/peft/pairs.h"

enum { MIB = 1 << 20 };

struct peft_adapter {
    struct lora_factors **factors; /* For each target: NULL, or one for each expert. */
    float *numbers;
    size_t number_bytes;
    struct peft_summary summary;
    struct arena arena;
};

/* What is needed only while reading. */
struct reading {
    const struct peft_model *model;
    struct peft_config *config;
    struct shards files;
    struct module_index index;
    struct factor_pairs pairs;
    struct float_reader reader;
    struct buffer packed;
};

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

static bool allocate_numbers(struct peft_adapter *adapter, const struct reading *reading, struct error *err)
{
    const char *path = reading->files.listing;
    size_t bytes = 0;
    for (size_t i = 0; i < reading->pairs.count; i++)
        bytes +=
            (numbers_in(reading->pairs.items[i].a) + numbers_in(reading->pairs.items[i].b)) * sizeof(float);
    if (bytes > reading->model->max_bytes)
        return error_set(err, ERROR_UNSUPPORTED,
                         "%s: takes %zu MiB as floats, but there is room for %zu; raise --lora-memory-mib",
                         path, DIVIDE_UP(bytes, MIB), reading->model->max_bytes / MIB);
    void *numbers = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (numbers == MAP_FAILED)
        return error_set(err, ERROR_UNAVAILABLE, "%s: the host lacks the %zu MiB to read it", path,
                         DIVIDE_UP(bytes, MIB));
    /* Faults on small pages would take longer than the reading. */
    madvise(numbers, bytes, MADV_HUGEPAGE);
    adapter->numbers = numbers;
    adapter->number_bytes = bytes;
    return true;
}

static bool read_whole(struct reading *reading, const struct stored_tensor *tensor, float *to,
                       struct error *err)
{
    const struct stored_matrix matrix = {&reading->files.items[0], tensor};
    return floats_read(&reading->reader, matrix, 0, numbers_in(tensor), to, err);
}

/* Turns [outputs, rank, experts] into [experts, outputs, rank]. */
static bool read_b(struct reading *reading, const struct factor_pair *pair, float *to, struct error *err)
{
    const size_t experts = pair->module.expert_count, rank = pair->rank, outputs = pair->b->shape[0];
    if (experts == 1) return read_whole(reading, pair->b, to, err);
    float *packed = (void *)buffer_at_least(&reading->packed, numbers_in(pair->b) * sizeof *packed);
    if (!read_whole(reading, pair->b, packed, err)) return false;
    for (size_t output = 0; output < outputs; output++)
        for (size_t expert = 0; expert < experts; expert++)
            for (size_t i = 0; i < rank; i++)
                to[(expert * outputs + output) * rank + i] = packed[(output * rank + i) * experts + expert];
    return true;
}

static bool assign(struct peft_adapter *adapter, const struct reading *reading,
                   const struct factor_pair *pair, const float *a, const float *b, struct error *err)
{
    const struct found_module *module = &pair->module;
    for (uint32_t i = 0; i < module->expert_count * module->target_count; i++) {
        const struct lora_target *target = module->targets[i % module->target_count];
        const size_t expert = i / module->target_count;
        struct lora_factors **stack = &adapter->factors[target - reading->model->targets];
        if (!*stack) *stack = ARENA_ARRAY(&adapter->arena, struct lora_factors, MAX(target->experts, 1U));
        struct lora_factors *factors = &(*stack)[module->first_expert + expert];
        if (factors->rank)
            return error_set(err, ERROR_INVALID, "%s: %.150s: other tensors are for the same module",
                             reading->files.listing, pair->a->name);
        *factors = (struct lora_factors){pair->rank, pair->scale, a + expert * pair->rank * target->inputs,
                                         b + (size_t)i * target->outputs * pair->rank};
    }
    adapter->summary.rank = MAX(adapter->summary.rank, pair->rank);
    return true;
}

static bool read_factors(struct peft_adapter *adapter, struct reading *reading, struct error *err)
{
    adapter->factors = ARENA_ARRAY(&adapter->arena, struct lora_factors *, reading->model->target_count);
    float *a = adapter->numbers;
    for (size_t i = 0; i < reading->pairs.count; i++) {
        const struct factor_pair *pair = &reading->pairs.items[i];
        float *b = a + numbers_in(pair->a);
        if (!assign(adapter, reading, pair, a, b, err) || !read_whole(reading, pair->a, a, err) ||
            !read_b(reading, pair, b, err))
            return false;
        a = b + numbers_in(pair->b);
    }
    adapter->summary.rounded_values = reading->reader.rounded_values;
    return shard_is_unchanged(&reading->files.items[0]) ||
           error_set(err, ERROR_UNAVAILABLE, "%s: changed while it was read", reading->files.listing);
}

/* A targeted module without tensors keeps the factors that PEFT starts it with. */
static bool check_absent(const struct peft_adapter *adapter, const struct reading *reading, struct error *err)
{
    const char *absent = NULL, *path = reading->files.listing;
    for (size_t i = 0; !absent && i < reading->model->target_count; i++) {
        const struct lora_target *target = &reading->model->targets[i];
        if (!adapter->factors[i] && !target->experts &&
            peft_config_targets_module(reading->config, target->module))
            absent = target->module;
    }
    if (absent && peft_config_starts_random(reading->config))
        return error_set(err, ERROR_INVALID,
                         "%s: %s: missing, so PEFT would draw it at random, as init_lora_weights is false",
                         path, absent);
    if (absent)
        log_warning("%s: has no tensors for some targeted modules, such as %s, which stay as they are", path,
                    absent);
    return peft_config_check(reading->config, err);
}

static void hash_factors(XXH3_state_t *state, const struct lora_target *target, uint32_t expert,
                         struct lora_factors factors)
{
    XXH3_128bits_update(state, target->module, strlen(target->module) + 1);
    XXH3_128bits_update(state, (const uint32_t[]){expert, factors.rank}, 2 * sizeof(uint32_t));
    XXH3_128bits_update(state, &factors.scale, sizeof factors.scale);
    XXH3_128bits_update(state, factors.a, sizeof(float) * factors.rank * target->inputs);
    XXH3_128bits_update(state, factors.b, sizeof(float) * factors.rank * target->outputs);
}

static void hash(struct peft_adapter *adapter, const struct reading *reading)
{
    XXH3_state_t *state = XXH3_createState();
    CHECK(state);
    XXH3_128bits_reset(state);
    for (size_t i = 0; i < reading->model->target_count; i++) {
        const struct lora_target *target = reading->index.sorted[i];
        for (uint32_t expert = 0; expert < MAX(target->experts, 1U); expert++) {
            const struct lora_factors factors =
                peft_factors(adapter, target - reading->model->targets, expert);
            if (factors.rank) hash_factors(state, target, expert, factors);
        }
    }
    const XXH128_hash_t digest = XXH3_128bits_digest(state);
    XXH3_freeState(state);
    adapter->summary.hash_low = digest.low64;
    adapter->summary.hash_high = digest.high64;
}

struct peft_adapter *peft_read(const char *folder, const struct peft_model *model, struct error *err)
{
    struct peft_adapter *adapter = NEW(struct peft_adapter);
    struct reading *reading = NEW(struct reading);
    reading->model = model;
    reading->index = modules_index(model, &reading->files.arena);
    reading->config = peft_config_read(folder, err);
    const bool ok =
        reading->config && open_file(&reading->files, folder, err) &&
        pairs_find(&reading->files.items[0], reading->config, &reading->index, &reading->pairs, err) &&
        allocate_numbers(adapter, reading, err) && read_factors(adapter, reading, err) &&
        check_absent(adapter, reading, err);
    if (ok) hash(adapter, reading);
    buffer_free(&reading->packed);
    float_reader_free(&reading->reader);
    shards_close(&reading->files);
    peft_config_destroy(reading->config);
    free(reading);
    if (ok) return adapter;
    peft_destroy(adapter);
    return NULL;
}

void peft_destroy(struct peft_adapter *adapter)
{
    if (!adapter) return;
    if (adapter->numbers) munmap(adapter->numbers, adapter->number_bytes);
    arena_free(&adapter->arena);
    free(adapter);
}

struct peft_summary peft_summary(const struct peft_adapter *adapter)
{
    return adapter->summary;
}

struct lora_factors peft_factors(const struct peft_adapter *adapter, size_t target, uint32_t expert)
{
    return adapter->factors[target] ? adapter->factors[target][expert] : (struct lora_factors){0};
}
