/* What a grammar may cost. docs/structured-output.md lists these. */
#pragma once

enum {
    MAX_FORMAT_BYTES = 4 << 20,

    /* Compiling. A grammar that outlasts the quick try starts over among the slow ones. */
    QUICK_COMPILE_CPU_SECONDS = 1,
    MAX_COMPILE_CPU_SECONDS = 10,
    MAX_COMPILE_WAIT_SECONDS = 120, /* By the clock, queueing included. */
    MAX_COMPILE_MIB = 1024,
    MAX_COMPILE_STACK_MIB = 8,
    MAX_GRAMMAR_MIB = 128,
    COMPILERS_OF_A_KIND = 2,

    /* Grammars that no request holds are dropped past the first; new ones are refused past the second. */
    GRAMMAR_CACHE_MIB = 256,
    MAX_HELD_GRAMMARS_MIB = 1024,

    /* Matching, in steps of the parser's inner loops. An output has an allowance of work and of parser
     * states, and earns more with each byte. */
    MAX_TOKEN_WORK = 32 << 20, /* For one mask, or to accept one token. */
    FIRST_OUTPUT_WORK = 32 << 20,
    OUTPUT_WORK_PER_BYTE = 8 << 10,
    FIRST_OUTPUT_STATES = 1 << 19,
    OUTPUT_STATES_PER_BYTE = 128,
};
