#include "worker/lora/targets.h"

#include "common/numbers.h"

_Static_assert((int)MAX_PARTS <= (int)MAX_LORA_PARTS, "The kernel takes every part of a matrix.");

static uint32_t add_module(struct lora_targets *targets, struct lora_target module, struct arena *arena)
{
    /* Parts that come from one module follow one another. */
    const uint32_t count = targets->module_count;
    if (count && strcmp(targets->modules[count - 1].module, module.module) == 0) return count - 1;
    if (count == targets->module_capacity) {
        targets->module_capacity = 2 * count + 1;
        struct lora_target *larger = ARENA_ARRAY(arena, struct lora_target, targets->module_capacity);
        targets->modules = count ? memcpy(larger, targets->modules, count * sizeof *larger) : larger;
    }
    module.module = arena_copy(arena, span_of(module.module)).data;
    targets->modules[count] = module;
    return targets->module_count++;
}

const struct lora_matrix *lora_targets_add(struct lora_targets *targets, const struct weight_mapping *mapping,
                                           struct arena *arena)
{
    struct lora_matrix *matrix = ARENA_NEW(arena, struct lora_matrix);
    *matrix = (struct lora_matrix){.index = targets->matrix_count++,
                                   .first_term = targets->term_count,
                                   .inputs = mapping->inputs,
                                   .height = MAX(mapping->experts, 1),
                                   .part_count = mapping->part_count,
                                   .interleaved = mapping->interleaved && mapping->part_count > 1};
    for (uint32_t i = 0; i < mapping->part_count; i++) {
        const struct weight_part *part = &mapping->parts[i];
        const struct lora_target module = {part->module, part->outputs, mapping->inputs, mapping->experts};
        matrix->parts[i] = (struct lora_part){add_module(targets, module, arena), part->taken,
                                              i == 0 ? mapping->picked : NULL};
    }
    targets->term_count += matrix->height * matrix->part_count;
    *(targets->matrices ? &targets->last_matrix->next : &targets->matrices) = matrix;
    return targets->last_matrix = matrix;
}
