/* What a matcher needs of a grammar. For this folder only. */
#pragma once

#include "router/grammar/grammar.h"
#include "router/grammar/shim.h"

struct grammar {
    struct shim_grammar *shim;
    const struct tokenizer *tokenizer;
    uint32_t vocabulary_size;
};
