/* The arguments of every kernel.
 *
 * The rule that all back ends keep: the bits of a row's result depend on that row's inputs and the
 * model's shape, never on the other rows, the row's place in the batch, or the share of a weight
 * that this rank holds.
 *
 * Every pointer here is device memory. An "operand" is an activation in the format that the back
 * end multiplies (backend.operand_type). Strides count elements. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/report.h"
#include "common/sampling.h"

struct matrix;

/* ---- The batch */

/* The slot of a row that only pads a batch to a size that has been recorded. Kernels read and write
 * no table, cache or report for it. Its activations may be anything, NaN too. */
#define SLOT_NONE UINT32_MAX

struct batch_row {
    uint32_t slot, position;
};

enum { RUN_MAX_ROWS = 16 };

/* Neighbouring rows that are consecutive positions of one sequence. Padding has no rows. */
struct batch_run {
    uint32_t first_row, row_count;
};

/* What the device knows of each sequence. */
struct sequence_tables {
    uint32_t *tokens;       /* [slots, token_stride], by position. */
    const uint32_t *blocks; /* [slots, block_stride], by position / TOKENS_PER_BLOCK. */
    uint32_t token_stride, block_stride;
};

struct batch {
    const struct batch_row *rows;
    const struct batch_run *runs; /* Cover every row but the padding. */
    uint32_t row_count, run_count;
    uint32_t position_limit; /* Above every row's position. It may size a launch, but changes no bit. */
    struct sequence_tables tables;
};

/* One layer's keys and values. The layout within a block is the back end's own. A place that the
 * sequence has not written may hold anything, NaN too. */
struct kv_layer {
    void *blocks;
    size_t block_stride_bytes; /* A multiple of 256, and at least backend_ops.kv_block_bytes. */
};

/* This rank's share. `queries` is a multiple of `keys`. */
struct head_shape {
    uint32_t queries, keys, size;
};

/* ---- The decoder */

/* out = table[the row's token] (+ positions[the row's position]). A token past the table gives zeros. */
struct embed_args {
    float *out; /* [rows, the table's inputs] */
    uint32_t out_stride;
    const struct matrix *table;
    const struct matrix *positions; /* May be NULL. */
    struct batch batch;
};

enum norm_kind {
    NORM_RMS,   /* out = in / sqrt(mean(in^2) + epsilon) * weight */
    NORM_LAYER, /* out = (in - mean(in)) / sqrt(variance(in) + epsilon) * weight + bias */
    NORM_NONE,  /* out = in, which only changes the format. */
};

struct norm_args {
    void *out; /* [rows, width] operands, or floats if `float_out`, and then it may be `in`. */
    uint32_t out_stride;
    bool float_out;
    const float *in; /* [any, width] */
    uint32_t in_stride;
    /* NULL, or [rows, width] without gaps. Then residual = residual + in * in_factor comes first, with the
     * product rounded, and the norm is of that sum. `in_rows` is NULL. */
    float *residual;
    float in_factor;
    const uint32_t *in_rows;    /* [rows]: the row of `in` for each row of `out`. NULL: the same row. */
    const float *weight, *bias; /* [width] */
    uint32_t rows, width;
    enum norm_kind kind;
    float epsilon;
};

/* What becomes of y = in * weights^T + bias. */
enum epilogue {
    EPILOGUE_STORE,  /* Floats: out = y. */
    EPILOGUE_GELU,   /* Operands: out = gelu(y), in its tanh form. */
    EPILOGUE_SWIGLU, /* Operands, half as many: out[i] = silu(y[2i]) * y[2i + 1]. */
    EPILOGUE_GEGLU,  /* The same with gelu for silu. */
    /* The same for gpt-oss: with g = min(y[2i], GLU_LIMIT), and u = y[2i + 1] clamped to within GLU_LIMIT of
     * 0, out[i] = g * sigmoid(GLU_SLOPE * g) * (u + 1). NaN stays NaN. */
    EPILOGUE_CLAMPED_SWIGLU,
};

#define GLU_LIMIT 7.0F
#define GLU_SLOPE 1.702F

struct matmul_args {
    void *out; /* [rows, outputs]; aligned to its elements and no more, as it may be a rank's columns. */
    uint32_t out_stride;
    const void *in; /* [rows, inputs] operands, without gaps. */
    const struct matrix *weights;
    const float *bias; /* [outputs], or NULL. */
    uint32_t rows;
    enum epilogue epilogue;
};

enum pointwise_kind {
    POINTWISE_SCALE,    /* out = a * factor */
    POINTWISE_SCALE_BY, /* out = a * b[0], the same number for every row. */
    POINTWISE_ADD,      /* out = a + b * factor, with the product rounded. */
    POINTWISE_SOFTCAP,  /* out = tanh(a / factor) * factor. What is not finite gives NaN. */
    POINTWISE_SWIGLU,   /* Operands: out = silu(a) * b */
    POINTWISE_GEGLU,    /* Operands: out = gelu(a) * b */
    POINTWISE_GATE,     /* Operands, in place: out = out * sigmoid(a) */
    POINTWISE_GATE_ROW, /* out = a * sigmoid(b), where `b` has one number for each row. */
};

struct pointwise_args {
    void *out;          /* [rows, width] floats, which may be `a`, or operands where the kind says so. */
    const float *a, *b; /* [rows, width]. All three are aligned to their elements and no more. */
    uint32_t out_stride, a_stride, b_stride;
    uint32_t rows, width;
    enum pointwise_kind kind;
    float factor;
};

/* ---- Experts */

enum { MAX_EXPERTS = 1024, MAX_TOP_K = 32 };

#define EXPERT_NONE UINT32_MAX

enum scoring {
    SCORING_SOFTMAX, /* Over all experts. They are ranked by their logits. */
    SCORING_SIGMOID, /* They are ranked by their scores plus `choice_bias`. */
};

/* How a row picks `top_k` experts and weighs them. Among equals, the lower expert or group ranks first. */
struct routing {
    uint32_t experts, top_k;
    enum scoring scoring;
    /* For SCORING_SIGMOID, unless `groups` is below 2: the experts form that many equal runs of two or more,
     * ranked by the sum of their two best, and only the best `kept_groups`, which hold at least `top_k`
     * experts, take part. */
    uint32_t groups, kept_groups;
    bool normalises; /* The picked scores are divided by their sum, to which sigmoids add 1e-20. */
    float scale;     /* Then multiplies each. */
};

/* A pick is one of a row's experts. Its number is row * top_k + its rank among them. */
struct picks {
    uint32_t *experts;   /* [rows, top_k], the best first; EXPERT_NONE for padding. */
    float *weights;      /* [rows, top_k] */
    uint32_t *by_expert; /* The numbers of all picks but padding's, ordered by expert and then by number. */
    uint32_t *starts; /* [experts + 1]: where each expert's begin in `by_expert`, and the last one's end. */
    uint32_t rows, top_k;
};

/* Fills `picks`. A row with a logit that is not finite gets distinct experts still, and NaN for weights. */
struct route_args {
    struct picks picks;
    const float *logits;        /* [rows, experts] */
    const float *choice_bias;   /* [experts], or NULL. */
    const float *expert_scales; /* [experts], or NULL. Multiplies the weights last. */
    struct routing routing;
    const struct batch_row *rows; /* Tells which are padding. */
};

/* A matmul with a row for each pick, which is multiplied by its own expert. Padding's are left alone. */
struct grouped_matmul_args {
    void *out; /* [rows * top_k, outputs], by the pick's number; as matmul_args.out. */
    uint32_t out_stride;
    const void *in; /* [rows, inputs] operands without gaps, or with `in_by_pick` [rows * top_k, inputs]. */
    bool in_by_pick;
    const struct matrix *weights; /* A stack. */
    const float *bias;            /* [experts, outputs], or NULL. */
    struct picks picks;
    enum epilogue epilogue;
};

/* out = the sum of in * weight over a row's picks: one chain of fused multiply-adds from 0, by rank. */
struct combine_args {
    float *out; /* [rows, width]; aligned to its elements and no more. */
    uint32_t out_stride;
    const float *in; /* [rows * top_k, width], without gaps. */
    uint32_t width;
    struct picks picks;
};

/* ---- Adapters */

enum { MAX_LORA_PARTS = 3, MAX_LORA_PLACES = 2048 };

/* What one adapter adds to one part of one matrix or expert: scale * (in * a^T) * b. The factors are aligned
 * to their elements, and are fastest at multiples of 64 bytes, with `b` right after `a`. */
struct lora_term {
    const float *a; /* [rank, inputs] */
    const float *b; /* [rank, the part's outputs on this rank]: PEFT's B, transposed. */
    uint32_t rank;  /* At most backend_demand.lora_rank. 0 adds nothing, and `a` and `b` are not read. */
    float scale;
};

/* Follows a matmul or a grouped_matmul with EPILOGUE_STORE: adds the terms of each row's adapter to its sums,
 * in floats, and then applies the epilogue that the matmul would have. A sum that gains no term ends with the
 * bits that the matmul would have given by itself. The order of sums depends on `inputs` and the rank alone.
 */
struct lora_args {
    float *sums; /* [rows, the parts' outputs], as the matmul stored them. They are changed. */
    uint32_t sums_stride;
    void
        *out; /* As matmul_args.out, and apart from `sums`. Unused by EPILOGUE_STORE, which ends in `sums`. */
    uint32_t out_stride;
    enum epilogue epilogue;
    const void *in; /* What the matmul was given. */
    uint32_t rows, inputs;

    /* The modules that the matrix is made of. They follow one another or, with `interleaved`, there are two
     * of one size whose outputs alternate. Those past `part_count` have 0 outputs, and others may. */
    uint32_t part_count, part_outputs[MAX_LORA_PARTS];
    bool interleaved;

    /* A row's term for a part is adapters[places[row]][first_term + expert * part_count + part], where the
     * expert is 0 without picks. A place is at most MAX_LORA_PLACES. Place 0 has no adapter, and adapters[0]
     * is not read; padding has that place. All of this may change between the replays of a record. */
    const uint32_t *places; /* [rows] */
    const struct lora_term *const *adapters;
    uint32_t first_term;

    /* Those of a grouped_matmul, with as many rows, or all zero. With them, `sums` and `out` have a row for
     * each pick, and padding's are left alone. */
    struct picks picks;
    uint32_t experts; /* Of its stack. */
    bool in_by_pick;
};

/* ---- Attention */

/* Splits each row into queries, keys and values. Norms and rotates each query and key head, in that
 * order, and stores the keys and values in the cache. With no key heads it only prepares the queries, and
 * touches no cache. */
struct store_kv_args {
    void *queries;    /* [rows, queries * size] operands. */
    const float *qkv; /* [rows, (queries + 2 * keys) * size] */
    struct kv_layer cache;
    struct head_shape heads;
    const float *query_norm, *key_norm; /* [size], for an RMS norm; NULL for none. */
    bool norms_values;                  /* An RMS norm without a weight, on each value head. */
    float epsilon;
    /* [positions, rotary_size]: rotary_size / 2 cosines, then as many sines. Element i of a head pairs with
     * element i + rotary_size / 2, and those from rotary_size on stay as they are. NULL for none. */
    const float *rope_cache;
    uint32_t rotary_size; /* Even, and at most the heads' size. 0 stands for that. */
    struct batch batch;
};

/* Causal attention over the cache, which already holds the batch's own keys and values. */
struct attention_args {
    void *out; /* [rows, queries * size] operands. */
    uint32_t out_stride;
    const void *queries; /* [rows, queries * size] operands. */
    struct kv_layer cache;
    struct head_shape heads;
    float scale;
    const float *sinks; /* [queries], or NULL: one more score for each head's softmax, whose value is 0. */
    /* A row sees at most this many positions, ending with its own. 0: no limit. The table's entry for a block
     * that no row of the sequence sees may name any block, whatever that holds. */
    uint32_t window;
    uint32_t first_key; /* No row sees a position before this one, or lies before it. */
    struct batch batch;
};

/* ---- Recurrent layers
 *
 * A state stands for a sequence's positions up to some point, and moves on one position at a time. Positions
 * that may yet be taken back, as a draft's, leave it alone. Their inputs go into the slot's journal instead,
 * and a later batch replays those that were kept. A "step" is a replayed position or a row of the batch. */

#define STATE_NONE UINT32_MAX

enum { JOURNAL_STEPS = 15, MAX_CONVOLUTION_TAPS = 8 };

/* All the steps of one sequence in a batch: `replayed` from the start of its journal, and then its rows. */
struct state_span {
    uint32_t slot;                 /* SLOT_NONE for padding, of which nothing else counts. */
    uint32_t state;                /* Where it starts from, and is stored. */
    uint32_t fresh;                /* If not 0, it starts from zeros, whatever `state` holds. */
    uint32_t first_row, row_count; /* At least 1. */
    uint32_t replayed;
    uint32_t first_step; /* Among all steps of the batch. */
    /* The state is stored as it is after so many steps, which are at least `replayed`; or 0 leaves it alone.
     * The journal then starts with the steps after those, of which there are at most JOURNAL_STEPS. */
    uint32_t settled;
};

/* No two spans or snapshots name the same state. All of it may change between the replays of a record. */
struct state_batch {
    const struct state_span *spans;
    const uint32_t *snapshots; /* [rows]: STATE_NONE, or one that gets the state as it is after this row. */
    uint32_t span_count, row_count;
};

/* What one layer keeps of each state or slot. A part that no span has written may hold anything, NaN too. */
struct state_memory {
    float *first;  /* Aligned to 256 bytes. */
    size_t stride; /* From one to the next. A multiple of 64. */
};

/* A causal convolution of each channel by itself: out = silu(the sum of weights[i] * in[i + 1 - taps steps
 * later]), as one chain of fused multiply-adds from 0 with i ascending. Steps before the first hold zeros. */
struct convolve_args {
    float *out;          /* [steps, channels + carried], without gaps. */
    const float *in;     /* [rows, channels]; aligned to its elements and no more, as `passed` is. */
    const float *passed; /* [rows, carried]: further inputs of the recurrence, which are only copied. */
    uint32_t in_stride, passed_stride;
    const float *weights;             /* [taps, channels] */
    uint32_t channels, carried, taps; /* From 2 to MAX_CONVOLUTION_TAPS taps. */
    struct state_memory windows;      /* By state: [taps - 1, channels], the inputs of the last steps. */
    struct state_memory journals;     /* By slot: [JOURNAL_STEPS, channels + carried] */
    struct state_batch batch;
};

/* This rank's share. Each key head serves value_heads / key_heads neighbouring value heads. */
struct delta_shape {
    uint32_t key_heads, value_heads, key_size, value_size;
};

/* The queries, keys and values of a step. */
static inline uint32_t delta_channels(struct delta_shape shape)
{
    return 2 * shape.key_heads * shape.key_size + shape.value_heads * shape.value_size;
}

/* With `b` and then `a` of each value head. */
static inline uint32_t delta_step_width(struct delta_shape shape)
{
    return delta_channels(shape) + 2 * shape.value_heads;
}

#define DELTA_NORM_EPSILON 1e-6F

/* The gated delta rule, in floats. Each value head has a matrix S of [key_size, value_size], and a step does:
 *
 *     k = key / sqrt(sum(key^2) + DELTA_NORM_EPSILON), and q likewise, also divided by sqrt(key_size)
 *     S = S * exp(-exp(log_rate) * softplus(a + rate_bias))
 *     S = S + k (sigmoid(b) * (value - k^T S))
 *     out = q^T S
 *
 * The bits of S and `out` depend on the steps alone, and not on how spans divide them. */
struct delta_rule_args {
    float *out;   /* [rows, value_heads * value_size], without gaps. Padding's rows are left alone. */
    float *steps; /* [steps, delta_step_width], as `convolve` left them. They may be changed. */
    const float *log_rates, *rate_biases; /* [value_heads] */
    struct delta_shape shape;
    struct state_memory matrices; /* By state: those of all value heads, in a layout of the back end's own. */
    struct state_batch batch;
};

/* ---- Sampling */

enum sample_task {
    SAMPLE_DRAW,  /* Draws the token at position + 1, and reports it. */
    SAMPLE_KNOWN, /* Reports the token that the table holds at position + 1. */
    SAMPLE_GUESS, /* A drafter's draw: also writes the token into the table at position + 1. */
};

/* Words in sample_args.lists. */
struct list_range {
    uint32_t first, count;
};

/* One row of logits, and what to make of it. The sequence's history is the table's tokens up to and
 * including `position`; those from `prompt_tokens` on are its output. A row that describes a prompt
 * token arrives with neutral settings. Ids in the history or a list that lie past the vocabulary,
 * as a drafter's may, are passed over. */
struct sample_row {
    uint32_t slot, position;
    uint32_t task; /* enum sample_task */
    uint32_t prompt_tokens;
    uint32_t seed_low, seed_high, choice;
    struct sampling sampling;
    struct list_range bias_ids, bias_values;   /* Distinct ids, and the bits of as many floats. */
    struct list_range ending_ids;              /* Removed while the output is shorter than min_tokens. */
    struct list_range allowed_mask, bad_words; /* As in common/sampling.h. */
    /* A mask too, for this position alone. It applies after all of those, and the report says how much of
     * the probability it allowed. */
    struct list_range constraint;
    uint32_t selected_first;   /* Of shape.selected ids in the lists. */
    uint32_t mode;             /* enum report_mode */
    struct report_shape shape; /* All zero for REPORT_TOKEN_ONLY. */
    uint32_t report_first;     /* The word of sample_args.reports where the row begins. */
};

struct sample_args {
    uint32_t *reports;
    const float *logits; /* [rows, vocabulary]; never changed. */
    uint32_t logits_stride;
    const struct sample_row *rows;
    const uint32_t *lists;
    uint32_t row_count, vocabulary;
    struct sequence_tables tables;
};

/* The rows of one sequence that drew a token: the ordinary one, then one for each draft token. */
struct draft_span {
    uint32_t slot, position;          /* Of the first row. */
    uint32_t report_first, row_words; /* The rows' reports follow one another. */
    uint32_t drafted;
};

/* Counts the draft tokens, up to the first miss or invalid row, that the target drew too. Writes the
 * token drawn after them into the table. */
struct accept_args {
    uint32_t *accepted; /* [span_count] */
    const struct draft_span *spans;
    uint32_t span_count;
    const uint32_t *reports;
    struct sequence_tables tables;
};

/* ---- Moving data */

struct word_update {
    uint32_t index, value; /* An index of UINT32_MAX is padding. */
};

/* words[index] = value, for distinct indices. */
struct update_args {
    uint32_t *words;
    const struct word_update *updates;
    uint32_t count;
};

enum { MAX_COPIES = 16 };

/* Copies a rectangle of bytes between areas that do not overlap. */
struct copy_args {
    void *to;
    const void *from;
    size_t to_stride_bytes, from_stride_bytes, row_bytes;
    uint32_t rows;
};

/* to[to_index[i]] = from[from_index[i]] for i below `count`, where an item is a row of `width` floats
 * or, with `columns`, a column of that height. A NULL index list is the identity, and UINT32_MAX in
 * either skips the item. */
struct move_args {
    float *to;
    const float *from;
    const uint32_t *to_index, *from_index;
    uint32_t to_stride, from_stride;
    uint32_t count, width;
    bool columns;
};
