/* xgrammar recurses, allocates without a bound and cannot be interrupted, so it compiles in child processes
 * that can be limited and killed. Each is this same program, started when it is first needed. Any thread. */
#pragma once

#include "router/grammar/shim.h"

struct compilers;

/* The pieces are as for shim_vocabulary_create, and must outlive the result, which the caller owns. */
struct compilers *compilers_create(const struct span *pieces, uint32_t count);
void compilers_destroy(struct compilers *compilers);

/* As shim_compile, within the limits. ERROR_INVALID is the grammar's own fault, and any other the moment's.
 */
bool compilers_compile(struct compilers *compilers, struct span format, double deadline,
                       struct buffer *packed, struct error *err);

/* ---- Between the two processes
 *
 * The child's standard input is a socket. A message is its size in 64 bits and then its bytes. The parent
 * sends the sizes of the pieces, their bytes, and then formats. To each format the child answers with a
 * struct error, and with the packed grammar, which is empty after a failure. */

#define COMPILER_ARGUMENT "--compile-grammars"
#define SLOW_COMPILER_ARGUMENT "--compile-slow-grammars"

enum compiler_exit { COMPILER_OUT_OF_TIME = 71, COMPILER_OUT_OF_MEMORY, COMPILER_OUT_OF_STACK };

/* Whether the program's main lets it be run as a compiler. */
bool program_can_be_compiler(void);
