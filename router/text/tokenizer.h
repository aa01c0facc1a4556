/* A model's tokenizer. Ids and text equal those of the tokenizers library. Once loaded it does
 * not change, and any thread may use it. */
#pragma once

#include "common/buffer.h"
#include "common/error.h"
#include "router/jinja/marked.h"

struct tokenizer;

/* Whether the folder has tokenizer.json, or vocab.json and merges.txt. */
bool tokenizer_exists(const char *folder);

/* Reads those, or else tokenizer.model, and the tokens that the folder's other files add. The caller owns
 * the result. Errors name the file and the cause. */
struct tokenizer *tokenizer_load(const char *folder, struct error *err);
struct tokenizer *tokenizer_parse(struct span json, struct error *err); /* A tokenizer.json alone. */
void tokenizer_destroy(struct tokenizer *tokenizer);

/* The ways in which AutoTokenizer would read the folder otherwise, for the log; NULL after the last. */
const char *tokenizer_warning(const struct tokenizer *tokenizer, size_t index);

/* False unless the folder's own files name an eos_token. */
bool tokenizer_eos_id(const struct tokenizer *tokenizer, uint32_t *id);

struct encode_options {
    bool add_special_tokens;   /* Applies the post-processor, which may add a BOS token. */
    bool parse_special_tokens; /* A special token's spelling becomes that token. */
    uint32_t token_limit;      /* Unless it is 0, a text far longer than this fails early. */
    bool *passed_limit;        /* Unless it is NULL, is set to true by that failure, and by no other. */
    /* NULL, or for each id whether a mark protects it, as it does a special token. */
    const bool *control_tokens;
};

/* Appends the ids of `text`, which is valid UTF-8. */
bool tokenizer_encode(const struct tokenizer *tokenizer, struct span text, struct encode_options options,
                      struct id_list *out, struct error *err);

/* The same, but a spelling that has a marked byte never becomes a special token. */
bool tokenizer_encode_marked(const struct tokenizer *tokenizer, struct marked text,
                             struct encode_options options, struct id_list *out, struct error *err);

/* Appends the text of `ids` as a whole, with U+FFFD for invalid bytes. */
void tokenizer_decode(const struct tokenizer *tokenizer, const uint32_t *ids, size_t count, bool skip_special,
                      struct buffer *out);

/* The bytes that a token adds in the middle of a text, leading space included; empty for an id that
 * the tokenizer lacks. They live as long as the tokenizer. */
struct span tokenizer_piece(const struct tokenizer *tokenizer, uint32_t id);

bool tokenizer_is_special(const struct tokenizer *tokenizer, uint32_t id);

/* Whether it is found by its spelling, before the rest is split. Every special token is. */
bool tokenizer_is_added(const struct tokenizer *tokenizer, uint32_t id);

/* One more than the highest id. */
uint32_t tokenizer_size(const struct tokenizer *tokenizer);

/* Whether every id that both have stands for the same bytes, as a drafter's must. */
bool tokenizer_agrees_with(const struct tokenizer *tokenizer, const struct tokenizer *other,
                           struct error *err);

/* Whether the two have the same tokens and merges, and the same steps or those that AutoTokenizer
 * writes when it saves the other. The error names what differs. */
bool tokenizer_means_the_same(const struct tokenizer *tokenizer, const struct tokenizer *other,
                              struct error *err);

enum { TOKENIZER_DIGEST_BYTES = 32 };

/* A hash of all that decides ids and text, however the file was formatted. */
const uint8_t *tokenizer_digest(const struct tokenizer *tokenizer);
