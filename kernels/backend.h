/* A device, and the kernels that run on it.
 *
 * Device memory is opaque: the host may offset its pointers, but reads and writes it only through
 * `upload` and `download`. Work is asynchronous and runs in the order given; `finish` waits for it
 * and reports the first failure. One thread uses a back end. */
#pragma once

#include "common/error.h"
#include "kernels/coding.h"
#include "kernels/operations.h"

enum number_type { NUMBER_F32, NUMBER_BF16, NUMBER_F16 };

static inline size_t number_bytes(enum number_type type)
{
    return type == NUMBER_F32 ? 4 : 2;
}

/* What fills a matrix, and how it keeps that. */
enum matrix_format {
    MATRIX_PLAIN, /* Numbers, which it keeps as they are, or as operands. */
    MATRIX_CODED, /* A quantised checkpoint's codes, which it keeps as they are. */
    /* Numbers, which it rounds to codes that depend on their own group alone. See matrix_coding. */
    MATRIX_INT8,
    MATRIX_INT4,
    MATRIX_DRAFT, /* MATRIX_INT4 for a drafter, and so multiplied in the fastest way, however coarse. */
};

/* Weights of [outputs, inputs], or a stack of such experts, in a layout of the back end's own. */
struct matrix_shape {
    uint32_t outputs, inputs;
    uint32_t
        whole_outputs; /* Before the split among ranks. Unlike `outputs`, it may choose an order of sums. */
    enum number_type type; /* Of the numbers that fill it. */
    enum matrix_format format;
    uint32_t experts; /* 0 for one matrix. Only `grouped_matmul` takes a stack, and it takes nothing else. */
    struct coding coding; /* For MATRIX_CODED, in place of `type`. */
};

/* The largest arguments that kernels will get, so that their scratch memory is sized once. */
struct backend_demand {
    uint32_t rows, sample_rows;
    uint32_t matmul_inputs, matmul_outputs;
    uint32_t query_heads, head_size, context_tokens;
    uint32_t vocabulary;
    uint32_t picks, experts; /* Rows times top_k, and the experts of a stack. */
    uint32_t expert_inputs, expert_outputs;
    uint32_t lora_rows, lora_rank; /* The rows of `lora`, or its picks, and the highest rank of a term. */
};

static inline struct backend_demand greater_demand(const struct backend_demand *a,
                                                   const struct backend_demand *b)
{
    struct backend_demand most = *a;
#define RAISE(field) most.field = a->field > b->field ? a->field : b->field
    RAISE(rows), RAISE(sample_rows), RAISE(matmul_inputs), RAISE(matmul_outputs);
    RAISE(query_heads), RAISE(head_size), RAISE(context_tokens), RAISE(vocabulary);
    RAISE(picks), RAISE(experts), RAISE(expert_inputs), RAISE(expert_outputs);
    RAISE(lora_rows), RAISE(lora_rank);
#undef RAISE
    return most;
}

struct backend;

struct backend_ops {
    void (*destroy)(struct backend *);
    /* Call it before any kernel or recording; a later call may raise the demand. */
    bool (*reserve)(struct backend *, const struct backend_demand *, struct error *);
    size_t (*free_bytes)(struct backend *);

    /* Zeroed, and aligned to 256 bytes. On a CPU, pages cost nothing until they are written. */
    void *(*allocate)(struct backend *, size_t bytes, struct error *);
    void (*release)(struct backend *, void *memory);
    /* Host memory that transfers are fastest with. */
    void *(*allocate_staging)(struct backend *, size_t bytes, struct error *);
    void (*release_staging)(struct backend *, void *memory);
    /* The host's side must stay valid and untouched until `finish`. */
    void (*upload)(struct backend *, void *to, const void *from, size_t bytes);
    void (*download)(struct backend *, void *to, const void *from, size_t bytes);
    bool (*finish)(struct backend *, struct error *);

    /* Refuses, by name, a shape that the kernels lack. */
    struct matrix *(*matrix_create)(struct backend *, const struct matrix_shape *, struct error *);
    /* Sets `count` outputs, of one expert if it is a stack, from matrix_output_bytes each on the host, which
     * may be reused at once. `first` is a multiple of MATRIX_FILL_UNIT, and so is `count` unless it reaches
     * the last output. */
    void (*matrix_fill)(struct backend *, struct matrix *, uint32_t expert, uint32_t first, uint32_t count,
                        const void *numbers);
    /* For a reordered coding: code i of each output multiplies input order[i]. `order` is a permutation on
     * the host, which may be reused at once. Each expert has its own. `embed` takes no such matrix. */
    void (*matrix_reorder)(struct backend *, struct matrix *, uint32_t expert, const uint32_t *order);
    void (*matrix_destroy)(struct backend *, struct matrix *);
    /* The bytes of one block of one layer; 0, with an error, for heads that the kernels lack. */
    size_t (*kv_block_bytes)(struct backend *, struct head_shape, struct error *);
    /* The floats of one layer's matrices in one state; 0, with an error, for heads that the kernels lack. */
    size_t (*delta_state_floats)(struct backend *, struct delta_shape, struct error *);

    void (*embed)(struct backend *, const struct embed_args *);
    void (*norm)(struct backend *, const struct norm_args *);
    void (*matmul)(struct backend *, const struct matmul_args *);
    void (*pointwise)(struct backend *, const struct pointwise_args *);
    void (*route)(struct backend *, const struct route_args *);
    void (*grouped_matmul)(struct backend *, const struct grouped_matmul_args *);
    void (*combine)(struct backend *, const struct combine_args *);
    void (*lora)(struct backend *, const struct lora_args *);
    void (*store_kv)(struct backend *, const struct store_kv_args *);
    void (*attention)(struct backend *, const struct attention_args *);
    void (*convolve)(struct backend *, const struct convolve_args *);
    void (*delta_rule)(struct backend *, const struct delta_rule_args *);
    void (*sample)(struct backend *, const struct sample_args *);
    void (*accept)(struct backend *, const struct accept_args *);
    void (*update)(struct backend *, const struct update_args *);
    /* From 1 to MAX_COPIES rectangles, in any order. A GPU takes them in one launch. */
    void (*copy)(struct backend *, const struct copy_args *, uint32_t count);
    void (*move)(struct backend *, const struct move_args *);

    /* Runs the kernels and collectives that `work` gives. The first call with a key may record them,
     * and later ones replay the record without calling `work`: so equal keys must mean equal
     * arguments, and all that varies must be in device memory. NULL where nothing is recorded. */
    void (*replay)(struct backend *, uint64_t key, void (*work)(void *context), void *context);
};

enum { MATRIX_FILL_UNIT = 64 };

/* The first member of each back end's own state. */
struct backend {
    const struct backend_ops *ops;
    enum number_type operand_type;
    bool shares_host_memory; /* Work is done when its call returns, so `finish` costs nothing. */
    char description[128];   /* For people: "cpu (AVX2, 2 threads)". */
    /* Enters the fingerprint: equal where bits are equal. Any change of arithmetic must change it. */
    char arithmetic[64];
    uint32_t lora_arithmetic; /* The same for `lora`, which enters the fingerprints of adapters alone. */
};
