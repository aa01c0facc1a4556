/* xgrammar, for C. No exception leaves these functions, and they print nothing. For this folder only. */
#pragma once

#ifdef __cplusplus
extern "C" {
#define NO_THROW noexcept
#else
#define NO_THROW
#endif

#include "common/buffer.h"
#include "common/error.h"

/* ---- Neither of these changes once it is made, and any thread may use it */

struct shim_vocabulary;
struct shim_grammar;

/* Copies the pieces. An id with an empty one matches no text, but a grammar can name it. */
struct shim_vocabulary *shim_vocabulary_create(const struct span *pieces, uint32_t count) NO_THROW;
void shim_vocabulary_destroy(struct shim_vocabulary *vocabulary) NO_THROW;

/* Appends the compiled grammar as bytes that this same program can unpack. Nothing bounds the time or the
 * stack that this takes. Running out of memory is ERROR_UNAVAILABLE. */
bool shim_compile(const struct shim_vocabulary *vocabulary, struct span format, size_t most_bytes,
                  struct buffer *packed, struct error *err) NO_THROW;

/* Takes time and memory in proportion to the bytes. NULL if reaching the first state takes over `work`. */
struct shim_grammar *shim_grammar_unpack(const struct shim_vocabulary *vocabulary, struct span packed,
                                         int64_t work) NO_THROW;
void shim_grammar_destroy(struct shim_grammar *grammar) NO_THROW;

/* Finds the longest piece that begins the text, and says whether some piece begins with the whole text and
 * goes on. Returns that piece's size, which is 0 if there is none. */
size_t shim_longest_piece(const struct shim_grammar *grammar, struct span text, uint32_t *id,
                          bool *may_go_on) NO_THROW;

/* ---- A parser belongs to one thread at a time
 *
 * Work is counted in steps of its inner loops, so it depends on the grammar and the tokens alone. A call
 * that runs out of work leaves the parser as it was. */

struct shim_parser;

enum shim_result { SHIM_DONE, SHIM_REFUSED, SHIM_OUT_OF_WORK };

struct shim_parser *shim_parser_create(const struct shim_grammar *grammar) NO_THROW;
void shim_parser_destroy(struct shim_parser *parser) NO_THROW;

/* Each of these two takes what it used from `*work`. */
enum shim_result shim_parser_accept(struct shim_parser *parser, uint32_t id, int64_t *work) NO_THROW;
enum shim_result shim_parser_fill_mask(struct shim_parser *parser, uint32_t *words, int64_t *work) NO_THROW;

/* Writes all that the next mask and its work depend on, and returns the count of words. That is 0 if they are
 * more than `most`, or if the mask is no slower to make than to look up. This uses work too. */
size_t shim_parser_describe(struct shim_parser *parser, int32_t *words, size_t most, int64_t *work) NO_THROW;

void shim_parser_roll_back(struct shim_parser *parser) NO_THROW; /* By one id. */
bool shim_parser_is_complete(const struct shim_parser *parser) NO_THROW;

/* The states that it keeps, those of earlier positions too. */
size_t shim_parser_state_count(const struct shim_parser *parser) NO_THROW;

/* Roughly its memory, which also depends on what it has tried and forgotten. */
size_t shim_parser_bytes(const struct shim_parser *parser) NO_THROW;

/* Writes up to `most` bytes that must come next, and returns their count. `*ends` says that no more can. */
size_t shim_parser_forced_text(struct shim_parser *parser, char *text, size_t most, int64_t work,
                               bool *ends) NO_THROW;

#ifdef __cplusplus
}
#endif
