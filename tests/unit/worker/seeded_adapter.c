#include "tests/unit/worker/seeded_adapter.h"

#include "common/check.h"
#include "common/memory.h"

static const float *random_floats(uint64_t *state, size_t count, struct arena *arena)
{
    float *floats = ARENA_ARRAY(arena, float, count);
    for (size_t i = 0; i < count; i++) floats[i] = ((float)random_below(state, 2001) - 1000) / 5000;
    return floats;
}

struct listed_module {
    struct lora_shape shape;
    struct lora_factors factors;
};

static struct lora_shape listed_shape(void *context, size_t target, uint32_t expert)
{
    return ((struct listed_module **)context)[target][expert].shape;
}

static bool listed_factors(void *context, size_t target, uint32_t expert, struct lora_factors *factors,
                           struct error *err)
{
    (void)err;
    *factors = ((struct listed_module **)context)[target][expert].factors;
    return true;
}

struct lora_source seeded_source(struct seeded_adapter adapter, const struct lora_targets *targets,
                                 struct arena *arena)
{
    struct listed_module **lists = ARENA_ARRAY(arena, struct listed_module *, targets->module_count);
    for (uint32_t i = 0; i < targets->module_count; i++) {
        const struct lora_target *module = &targets->modules[i];
        const uint32_t height = MAX(module->experts, 1);
        const size_t rank = adapter.rank;
        lists[i] = ARENA_ARRAY(arena, struct listed_module, height);
        if (adapter.modules && !strstr(module->module, adapter.modules)) continue;
        for (struct listed_module *each = lists[i]; each < lists[i] + height; each++) {
            each->shape = (struct lora_shape){adapter.rank, .scale = 0.5F, .a_identity = each};
            each->factors.a = random_floats(&adapter.seed, rank * module->inputs, arena);
            each->factors.b = random_floats(&adapter.seed, rank * module->outputs, arena);
        }
    }
    return (struct lora_source){lists, listed_shape, listed_factors};
}

struct lora_pool *tiny_pool(struct tiny_worker worker)
{
    return model_runner_decoder(worker.runner)->model->adapters->pool;
}

bool seeded_adapter_load(struct tiny_worker worker, uint32_t place, struct seeded_adapter adapter)
{
    struct lora_pool *pool = tiny_pool(worker);
    struct arena arena = {0};
    const struct lora_source source = seeded_source(adapter, pool->targets, &arena);
    const size_t bytes = lora_pool_charge(pool, lora_bytes(pool->targets, source));
    const bool fits = bytes <= pool->free_bytes;
    if (fits) {
        char *image = ARENA_ARRAY(&arena, char, bytes);
        struct lora_layout layout;
        CHECK(lora_lay_out(pool->targets, source, image, &layout, &(struct error){0}));
        struct byte_range extent;
        do extent = lora_pool_make_room(pool, bytes);
        while (!extent.bytes);
        device_send(worker.device, pool->memory + extent.first_bytes, image, layout.end_bytes);
        lora_pool_admit(pool, place, extent, &layout);
    }
    arena_free(&arena);
    return fits;
}
