/* The "decoder" section, which turns tokens back into text. It lives in the tokenizer's arena. */
#pragma once

#include "router/text/loading.h"

struct decoder {
    struct decoder_step {
        enum { DECODE_BYTE_LEVEL, DECODE_BYTE_FALLBACK, DECODE_FUSE, DECODE_REPLACE, DECODE_STRIP } kind;
        struct replacement replacement;
        bool bare_first_token; /* The first token's matches are dropped, not replaced. */
        struct span stripped;  /* Dropped from each end of a token, so many times at most. */
        uint32_t start_count, stop_count;
    } steps[MAX_TOKENIZER_STEPS];
    size_t step_count;
};

bool decoder_load(struct decoder *decoder, struct json_object *section, struct loading *loading);

/* Appends the bytes that a token stands for in the middle of a text. */
void decoder_append_piece(const struct decoder *decoder, struct span spelling, struct buffer *out);

/* A text being decoded. Set `decoder`, and zero the rest. */
struct decoding {
    const struct decoder *decoder;
    struct decoding_stage {
        struct buffer held; /* What the step waits to join with more, or has just rewritten. */
        size_t token_count;
    } stages[MAX_TOKENIZER_STEPS];
    struct buffer bytes;
};

void decoding_add(struct decoding *decoding, struct span spelling);

/* Appends the text, and frees the decoding's memory. */
void decoding_finish(struct decoding *decoding, struct buffer *out);
