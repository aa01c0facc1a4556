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
    MAX_HELD_GRAMMARS_MIB = 1024, /* By one caller. */
    MAX_ALL_HELD_GRAMMARS_MIB = 1280,

    /* Matching, in steps of the parser's inner loops. A mask may have to try every id. To accept tokens an
     * output has an allowance, and earns more with each byte. */
    MASK_WORK_PER_ID = 2048,
    LEAST_MASK_WORK = 64 << 20,
    MAX_TOKEN_WORK = 64 << 20,
    FIRST_OUTPUT_WORK = 128 << 20,
    OUTPUT_WORK_PER_BYTE = 32 << 10,

    /* A parser keeps the states of every position, of about 40 bytes each. Once all parsers together pass
     * their limit, only the small ones go on. */
    MAX_PARSER_STATES = 4 << 20,
    MAX_ALL_PARSERS_MIB = 1024,
    SMALL_PARSER_MIB = 4,

    MASK_CACHE_MIB = 64,
};
