/* One run of one case on one back end.
 *
 * A case is written against a single back end, and runs first on the reference and then on each subject,
 * with the same random numbers. What it observes on the reference becomes what is expected of the others.
 * The trial owns all memory, and the first failure ends it at once. */
#pragma once

#include <setjmp.h>

#include "common/arena.h"
#include "kernels/backend.h"

enum case_size {
    SIZE_SMALL,  /* Tens of millions of multiply-adds, for an emulator. */
    SIZE_MEDIUM, /* A real vocabulary, and hundreds of millions. */
    SIZE_LARGE,  /* The shapes of real models, on which the reference takes seconds. */
};

struct trial;

/* A list of these ends with a NULL name. */
struct kernel_case {
    const char *name;
    enum case_size size;
    void (*run)(struct trial *trial, const void *shape);
    const void *shape;
};

enum verdict { VERDICT_PASSED, VERDICT_FAILED, VERDICT_SKIPPED };

struct trial {
    struct backend *backend;
    const struct trial *reference; /* NULL when this is the reference's own trial. */
    const struct trial *peer;      /* An earlier trial that must have had the same bits, or NULL. */
    bool rounds_factors;           /* These two are the round's, in the reference's trial too. */
    const void *context;

    enum verdict verdict;
    struct error reason; /* Unless it passed. */

    struct arena arena;
    uint64_t random_state;
    struct observation *observations;
    size_t observation_count, observation_capacity;
    struct allocation *allocations;
    jmp_buf end;
};

/* Set the first five fields and zero the rest. The back end may be destroyed afterwards. */
void trial_run(struct trial *trial, const struct kernel_case *kernel_case);
void trial_release(struct trial *trial);

/* ---- Verdicts */

__attribute__((noreturn, format(printf, 2, 3))) void trial_fail(struct trial *trial, const char *format, ...);
/* For the reason in trial->reason, which the back end gave for refusing a shape. */
__attribute__((noreturn)) void trial_skip(struct trial *trial);

#define REQUIRE(trial, condition) \
    ((condition) ? (void)0 : trial_fail(trial, "%s:%d: %s", __FILE__, __LINE__, #condition))

/* The error allowed is absolute + relative * |expected|. */
struct tolerance {
    float absolute, relative;
};

/* For numbers near 1 that were summed in fp32 and then rounded to `type`. */
struct tolerance tolerance_of(enum number_type type);

/* These compare with the reference, and with the peer's bits. NaN does not pass. */
void expect_close(struct trial *trial, const char *what, const float *values, size_t count,
                  struct tolerance tolerance);
/* Passes NaN just where the reference has it. */
void expect_close_or_nan(struct trial *trial, const char *what, const float *values, size_t count,
                         struct tolerance tolerance);
void expect_words(struct trial *trial, const char *what, const uint32_t *words, size_t count);
/* Compares with the peer's bits alone. It must follow all that the reference observes. */
void expect_as_peer(struct trial *trial, const char *what, const void *words, size_t count);
/* Compares two results of this trial, as 32-bit words. */
void expect_same(struct trial *trial, const char *what, const void *actual, const void *expected,
                 size_t count);

/* ---- Host memory and random numbers */

#define TRIAL_ARRAY(trial, type, count) ARENA_ARRAY(&(trial)->arena, type, count)

uint32_t random_word(struct trial *trial);
uint32_t random_below(struct trial *trial, uint32_t limit);
/* Uniform from -scale to scale. */
float random_float(struct trial *trial, float scale);
float *random_floats(struct trial *trial, size_t count, float scale);
/* The same, but such that a subject that rounds its factors to bf16 leaves them as they are. */
float *random_factors(struct trial *trial, size_t count, float scale);
uint32_t *random_permutation(struct trial *trial, uint32_t count);
/* A copy of some rows of `width` 32-bit words, in the order given. */
void *chosen_rows(struct trial *trial, const void *words, size_t width, const uint32_t *rows, uint32_t count);
void *numbers_from_floats(struct trial *trial, enum number_type type, const float *floats, size_t count);
