/* Command-line flags from a table. Parsing, defaults and --help all come from the same rows. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include "common/error.h"

/* The comments give the type of the field that the flag fills. */
enum flag_type {
    FLAG_SWITCH, /* bool */
    FLAG_TEXT,   /* const char *, which points into argv */
    FLAG_TEXTS,  /* struct flag_texts; the flag may be repeated */
    FLAG_COUNT,  /* uint32_t, from `least` to `most` */
    FLAG_U64,    /* uint64_t */
    FLAG_I64,    /* int64_t */
    FLAG_NUMBER, /* float, finite */
    FLAG_CHOICE, /* uint32_t: the index of the word in `value_name`, which reads "a|b|c" */
};

enum { FLAG_MAX_TEXTS = 1024, FLAGS_MAX_ROWS = 128 };

struct flag_texts {
    const char *items[FLAG_MAX_TEXTS];
    uint32_t count;
};

struct flag {
    const char *name; /* Without the dashes. */
    enum flag_type type;
    size_t offset;          /* Of the field in the caller's struct. */
    const char *value_name; /* For --help. */
    const char *fallback;   /* Parsed like a given value. NULL leaves the field alone. */
    const char *help;
    uint32_t least, most;
    bool takes_several; /* FLAG_TEXTS: the arguments up to the next flag are its values too. */
    uint32_t audience;  /* A mask of the commands that take the flag; 0 for all that use the table. */
};

struct flag_table {
    const struct flag *rows;
    size_t count;
    uint32_t audience; /* The bit of the command at hand. */
};

struct parsed_flags {
    bool help;                  /* -h or --help; the other arguments were not read. */
    bool given[FLAGS_MAX_ROWS]; /* Whether each row was on the command line. */
    struct flag_texts operands; /* Arguments that are no flags, and all after "--". */
};

/* Fills `values` from `--name value` and `--name=value`. argv[0] is skipped. */
bool flags_parse(struct flag_table table, int argc, char **argv, void *values, struct parsed_flags *parsed,
                 struct error *err);

bool flags_given(struct flag_table table, const struct parsed_flags *parsed, const char *name);

/* One of the arguments that would give the flag its value in `values`, for the caller to free; NULL past the
 * last. There is none for a switch that is off, a text that is unset or a count below `least`. */
char *flag_spell(const struct flag *flag, const void *values, uint32_t index);

static inline bool flag_is_for(const struct flag *flag, uint32_t audience)
{
    return flag->audience == 0 || (flag->audience & audience) != 0;
}

void flags_print_help(struct flag_table table, FILE *out);
