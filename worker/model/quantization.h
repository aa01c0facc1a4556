/* What config.json allows a checkpoint's quantised modules to look like. Whether a module is quantised, and
 * in which of these forms, is for its tensors to tell, so no list of names or patterns can be misread. */
#pragma once

#include "common/buffer.h"
#include "kernels/coding.h"

/* How codes lie in a file. Within a byte or a word, the earliest is the lowest. */
enum packing {
    PACKING_BYTES,   /* weight: F8_E4M3 or I8, in the shape of a plain one. */
    PACKING_WORDS,   /* weight_packed: I32 [outputs, words], unsigned. */
    PACKING_NIBBLES, /* weight_packed: U8 [outputs, inputs / 2]. */
    PACKING_BLOCKS,  /* weight_blocks: U8 [outputs, inputs / 32, 16]. */
    PACKING_GPTQ,    /* qweight: I32 [words, outputs]. */
    PACKING_AWQ,     /* qweight: I32 [inputs, words], whose even outputs come before the odd ones. */
};

struct quantized_form {
    enum packing packing;
    enum code_type code;
    uint32_t block_outputs, group_inputs; /* What shares a scale. 0 stands for all. */
    bool needs_zeros, needs_order;        /* Either tensor is used if it is there, needed or not. */
    bool zeros_less_one;                  /* As GPTQ's first format stores them. */
};

enum { MAX_QUANTIZED_FORMS = 16 };

/* A zeroed one is none. */
struct quantization {
    const char *method;
    struct quantized_form forms[MAX_QUANTIZED_FORMS];
    uint32_t form_count;
};

/* For people, and to compare two. Neither holds a newline. */
void quantization_describe(const struct quantization *quantization, struct buffer *out);
void quantized_form_describe(const struct quantized_form *form, struct buffer *out);
