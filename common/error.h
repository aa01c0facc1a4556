/* A failure that a caller can report. A function that can fail takes one last, and fills it only
 * when it returns false or NULL. */
#pragma once

#include <stdbool.h>

enum error_kind {
    ERROR_NONE,
    ERROR_INVALID,      /* The input is wrong: a request, a flag or a file. */
    ERROR_NOT_FOUND,    /* The model or file named does not exist. */
    ERROR_PRECONDITION, /* The input is right for another server, such as one with another fingerprint. */
    ERROR_UNSUPPORTED,  /* The input asks for something that Lockstep lacks. */
    ERROR_UNAVAILABLE,  /* Trying again later may work. */
    ERROR_EXHAUSTED,    /* The caller is past a limit of its own, and may try again later. */
    ERROR_INTERNAL,
};

struct error {
    enum error_kind kind;
    char message[512]; /* Begins with the field or file at fault. Valid UTF-8 without control characters. */
};

/* Both return false, so that `return error_set(...)` ends a function that failed. */
__attribute__((format(printf, 3, 4))) bool error_set(struct error *err, enum error_kind kind,
                                                     const char *format, ...);

/* Puts "CONTEXT: " before the message. */
__attribute__((format(printf, 2, 3))) bool error_prefix(struct error *err, const char *format, ...);

/* Puts "PARENT." before a message that begins with the path of a field. */
__attribute__((format(printf, 2, 3))) bool error_within(struct error *err, const char *format, ...);
