#include "worker/lora/adapters.h"

void adapters_touch_all(const struct adapters *adapters)
{
    for (uint32_t i = 0; i < adapters->targets.matrix_count; i++) adapters->touched[i] = true;
}

void adapters_touch_only(const struct adapters *adapters, const uint32_t *places, uint32_t count)
{
    memset(adapters->touched, 0, adapters->targets.matrix_count * sizeof *adapters->touched);
    bool marked[MAX_LORA_PLACES + 1] = {[0] = true};
    for (const uint32_t *place = places; place < places + count; place++) {
        if (!marked[*place]) lora_pool_mark_matrices(adapters->pool, *place, adapters->touched);
        marked[*place] = true;
    }
}
