/* The GPU benchmark. Parts that the kit reads print a JSON object for each result, and the others a table. */
#pragma once

#include "kernels/cuda/device.h"

#ifdef __cplusplus
extern "C" {
#endif

struct llama_sizes;

struct bench_size {
    const struct llama_sizes *model;
    size_t uncached_bytes; /* Several times what any card's caches hold. */
    uint32_t multiply_rounds;
    uint32_t row_counts[20]; /* Ends with 0. */
    uint32_t prompt_tokens, output_tokens, streams;
    struct delta_shape recurrent_shapes[4]; /* Ends with zeros. */
    uint32_t trials;
};

struct card_limits {
    double bytes_per_second, flops_per_second;
    double fmas_per_second; /* In fp32, without tensor cores. */
};

struct bench {
    struct backend *backend;
    const struct bench_size *size;
    struct card_limits limits;
    const char *cublaslt; /* The library's name or path, or NULL. */
};

struct weight_format {
    const char *name;
    double bits;          /* Of a weight, with its share of a scale and a zero. */
    struct coding coding; /* Unless it has 16. */
    bool for_experts;     /* Whether those are timed in it too. */
};

/* bf16 comes first. The last has no name. */
extern const struct weight_format WEIGHT_FORMATS[];

static inline struct matrix_shape shape_in_format(struct matrix_shape shape,
                                                  const struct weight_format *format)
{
    shape.type = NUMBER_BF16;
    shape.format = format == WEIGHT_FORMATS ? MATRIX_PLAIN : MATRIX_CODED;
    shape.coding = format->coding;
    return shape;
}

/* Reading memory, and mma.sync on registers. An H100's wgmma, which cuBLASLt uses, is faster than that. */
struct card_limits measure_limits(const struct bench *bench);

/* These two return false if a result was wrong. */
bool bench_matmuls(const struct bench *bench);
/* Takes over the back end, and destroys it. */
bool bench_model(const struct bench *bench);
/* `load` spells groups of sequences, as in 128x1x256+1x1x32768: how many, their rows, and their keys. */
bool bench_attention(const struct bench *bench, const char *load, struct error *err);
/* The mixtures that are about as wide as the size's model. bench_matmuls ends with it. */
void bench_experts(const struct bench *bench, const struct weight_format *format);
/* The model's matmuls in each format beside bf16, and then the mixtures. */
void bench_formats(const struct bench *bench);
void bench_adapters(const struct bench *bench);
void bench_recurrent(const struct bench *bench);
void bench_sampler(const struct bench *bench);

/* ---- Support. A benchmark cannot go on after a failure, so these stop the process. */

void require_success(bool succeeded, const struct error *err);
void *bench_allocate(const struct bench *bench, size_t bytes);
/* Both wait for the copy. */
void bench_upload(const struct bench *bench, void *to, const void *from, size_t bytes);
void bench_download(const struct bench *bench, void *to, const void *from, size_t bytes);
/* bf16 numbers from fill_with_weights. */
void *bench_upload_random(const struct bench *bench, size_t first, size_t count);

/* Records `work` as a graph, so that launching costs what it does in a step, and times its best replay. */
double best_seconds(const struct bench *bench, void (*work)(void *context), void *context);

/* The same with the kernels of cards that lack wgmma. */
double best_seconds_without_wgmma(const struct bench *bench, void (*work)(void *context), void *context);

/* About normal, with a deviation of 1. The same for the same index. */
float random_normal(uint64_t index);
/* bf16 numbers of the size of a model's weights. They repeat, but only after millions. */
void fill_with_weights(uint16_t *numbers, size_t first, size_t count);

#ifdef __cplusplus
}
#endif
