/* Grammars that xgrammar has compiled for one vocabulary, and their cache. Any thread. */
#pragma once

#include "router/text/tokenizer.h"

struct grammars;
struct grammar;

/* Call it first in main. The program runs itself to compile grammars, and this does not return in such a
 * child. A program that leaves it out compiles in its own process, with no limit on time, memory or stack. */
void grammars_serve_if_compiler(int argc, char **argv);

/* `tokenizer` must outlive the result, which the caller owns. Masks cover `vocabulary_size` ids. */
struct grammars *grammars_create(const struct tokenizer *tokenizer, uint32_t vocabulary_size);

/* Text then never matches this token, as if it were special. For one token, before any grammar is compiled.
 */
void grammars_reserve_token(struct grammars *grammars, uint32_t id);

/* Every grammar must have been released. NULL is ignored. */
void grammars_destroy(struct grammars *grammars);

/* `format` is the JSON of a format of xgrammar's structural tags, such as {"type": "regex", "pattern": "a+"}.
 * Text in it never matches a special token; only a token's id does. Unless the grammar is cached this waits
 * for it, so call it from the task pool. The error names no field. The caller holds the result. */
struct grammar *grammars_compile(struct grammars *grammars, struct span format, struct error *err);

/* NULL is ignored. */
void grammar_release(struct grammar *grammar);
