/* What a loaded tokenizer holds, for the files that implement tokenizer.h. */
#pragma once

#include "router/text/added_tokens.h"
#include "router/text/bpe.h"
#include "router/text/decoder.h"
#include "router/text/post_processor.h"
#include "router/text/pre_tokenizer.h"
#include "router/text/tokenizer.h"
#include "router/text/tokenizer_folder.h"

struct token {
    struct span spelling; /* `data` is NULL for an id that no token has. */
    struct span piece;
    const struct added_token *added; /* NULL for a token that only the vocabulary has. */
};

struct tokenizer {
    struct arena arena;
    struct added_tokens added;
    struct normalizer normalizer;
    struct pre_tokenizer pre_tokenizer;
    struct bpe bpe;
    struct post_processor post_processor;
    struct decoder decoder;
    struct token *tokens; /* [added.id_end] */
    size_t longest_spelling_bytes;
    uint8_t digest[TOKENIZER_DIGEST_BYTES];
    struct pipeline pipeline;
    struct tokenizer_origin origin;
};

/* NULL for an id that no token has. */
static inline const struct token *find_token(const struct tokenizer *tokenizer, uint32_t id)
{
    return id < tokenizer->added.id_end && tokenizer->tokens[id].spelling.data ? &tokenizer->tokens[id]
                                                                               : NULL;
}
