/* What a matcher needs of a grammar. For this folder only. */
#pragma once

#include <stdatomic.h>

#include "router/grammar/grammar.h"
#include "router/grammar/mask_cache.h"
#include "router/grammar/shim.h"

/* What the matchers over one vocabulary share. */
struct matcher_commons {
    const struct tokenizer *tokenizer;
    uint32_t vocabulary_size;
    struct mask_cache *masks;
    atomic_size_t parser_bytes;
};

struct grammar {
    struct shim_grammar *shim;
    uint64_t number; /* From 1, and never used again. */
    struct matcher_commons *commons;
};
