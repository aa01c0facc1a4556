/* Finding one's way through lora_args. An item is one of its rows or, if it has picks, one of those. */
#pragma once

#include "kernels/math/formats.h"
#include "kernels/operations.h"

MATH_INLINE uint32_t lora_items(const struct lora_args *args)
{
    return args->picks.top_k ? args->rows * args->picks.top_k : args->rows;
}

MATH_INLINE uint32_t lora_row(const struct lora_args *args, uint32_t item)
{
    return args->picks.top_k ? item / args->picks.top_k : item;
}

MATH_INLINE uint32_t lora_in_row(const struct lora_args *args, uint32_t item)
{
    return args->in_by_pick ? item : lora_row(args, item);
}

/* EXPERT_NONE for a pick that is to be left alone. */
MATH_INLINE uint32_t lora_expert(const struct lora_args *args, uint32_t item)
{
    return args->picks.top_k ? args->picks.experts[item] : 0;
}

/* One for each part, or NULL if the item has no adapter. */
MATH_INLINE const struct lora_term *lora_terms(const struct lora_args *args, uint32_t item)
{
    const uint32_t place = args->places[lora_row(args, item)], expert = lora_expert(args, item);
    if (place == 0 || expert == EXPERT_NONE) return NULL;
    return args->adapters[place] + args->first_term + expert * args->part_count;
}

/* The column of `sums` that holds a part's output. */
MATH_INLINE uint32_t lora_column(const struct lora_args *args, uint32_t part, uint32_t output)
{
    if (args->interleaved) return 2 * output + part;
    return output + (part > 0 ? args->part_outputs[0] : 0) + (part > 1 ? args->part_outputs[1] : 0);
}

MATH_INLINE uint32_t lora_outputs(const struct lora_args *args)
{
    return args->part_outputs[0] + args->part_outputs[1] + args->part_outputs[2];
}
