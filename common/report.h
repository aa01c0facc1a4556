/* The numbers reported for one token. A kernel writes them in this layout, which they keep until the
 * router serialises them. The API's Logprobs message says what each one means. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum report_mode {
    REPORT_RAW_LOGPROBS,
    REPORT_PROCESSED_LOGPROBS,
    REPORT_RAW_LOGITS,
    REPORT_PROCESSED_LOGITS,
    REPORT_TOKEN_ONLY, /* No number is wanted, so none is computed: only `token` and `valid` count. */
};

/* A row is this header, then 32-bit words: the top ids, their values, the selected ids' values, the whole
 * vocabulary's, and the routed experts. Those last are the worker's to write, and no kernel's. */
struct report_row {
    uint32_t token; /* Within the vocabulary, even if the row is not valid. */
    uint32_t valid; /* 0 if a logit was NaN or infinite; the other fields then mean nothing. */
    float raw, processed, value;
    uint32_t rank;
    float entropy;
    uint32_t kept;
    float kept_log_mass, allowed_log_mass;
};

enum { REPORT_HEADER_WORDS = sizeof(struct report_row) / sizeof(uint32_t) };

/* The lengths of a row's arrays. */
struct report_shape {
    uint32_t top, selected;
    uint32_t whole;  /* 0, or the size of the vocabulary. */
    uint32_t routed; /* 0, or sparsity_report_words. */
};

#ifdef __CUDACC__
#define REPORT_INLINE static inline __host__ __device__
#else
#define REPORT_INLINE static inline
#endif

REPORT_INLINE uint32_t report_words(struct report_shape shape)
{
    return REPORT_HEADER_WORDS + 2 * shape.top + shape.selected + shape.whole + shape.routed;
}

/* As with strchr, these may be written through if `row` may. */

REPORT_INLINE uint32_t *report_top_ids(const struct report_row *row)
{
    return (uint32_t *)(row + 1);
}

REPORT_INLINE float *report_top_values(const struct report_row *row, struct report_shape shape)
{
    return (float *)(report_top_ids(row) + shape.top);
}

REPORT_INLINE float *report_selected_values(const struct report_row *row, struct report_shape shape)
{
    return report_top_values(row, shape) + shape.top;
}

REPORT_INLINE float *report_whole_values(const struct report_row *row, struct report_shape shape)
{
    return report_selected_values(row, shape) + shape.selected;
}

/* [layers with experts, top_k]: those that the row's own position picked, the best first. */
REPORT_INLINE uint16_t *report_routed_experts(const struct report_row *row, struct report_shape shape)
{
    return (uint16_t *)(report_whole_values(row, shape) + shape.whole);
}
