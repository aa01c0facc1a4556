#include "tests/kernels/conformance.h"

#include <stdio.h>
#include <string.h>

#include "common/flags.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "kernels/reference/reference.h"
#include "tests/kernels/cases/cases.h"

static const struct kernel_case *const case_lists[] = {
    transfer_cases,       embed_cases,     norm_cases,    matmul_cases,    pointwise_cases, route_cases,
    grouped_matmul_cases, quantized_cases, combine_cases, attention_cases, sample_cases,    accept_cases,
};

struct options {
    uint32_t size;
    bool list;
};

static const struct flag flags[] = {
    {"size", FLAG_CHOICE, offsetof(struct options, size), "small|medium|large", "medium",
     .help = "Leave out the cases above this size."},
    {"list", FLAG_SWITCH, offsetof(struct options, list), .help = "Name the cases without running them."},
};

struct contestant {
    const struct subject *subject;
    struct backend traits; /* A copy, for its types and names. */
    struct trial reference, trial;
};

struct suite {
    struct contestant *contestants;
    uint32_t contestant_count;
    bool rounds_factors;
    uint32_t verdict_counts[VERDICT_SKIPPED + 1];
};

/* The reference runs once for each operand type. */
static const struct trial *reference_for(struct suite *suite, struct contestant *contestant,
                                         const struct kernel_case *kernel_case)
{
    struct contestant *first = suite->contestants;
    while (first->traits.operand_type != contestant->traits.operand_type) first++;
    if (first != contestant) return &first->reference;

    struct backend *backend = reference_backend_create(contestant->traits.operand_type);
    contestant->reference.backend = backend;
    trial_run(&contestant->reference, kernel_case);
    backend->ops->destroy(backend);
    return &contestant->reference;
}

static const struct trial *peer_for(const struct suite *suite, const struct contestant *contestant)
{
    for (const struct contestant *other = suite->contestants; other < contestant; other++) {
        const bool promises_same_bits = strcmp(other->traits.arithmetic, contestant->traits.arithmetic) == 0;
        if (promises_same_bits && other->trial.verdict == VERDICT_PASSED) return &other->trial;
    }
    return NULL;
}

static void run_contestant(struct suite *suite, struct contestant *contestant,
                           const struct kernel_case *kernel_case)
{
    struct trial *trial = &contestant->trial;
    trial->rounds_factors = contestant->reference.rounds_factors = suite->rounds_factors;
    trial->reference = reference_for(suite, contestant, kernel_case);
    trial->peer = peer_for(suite, contestant);
    trial->verdict = VERDICT_FAILED;
    if (trial->reference->verdict != VERDICT_PASSED) {
        error_set(&trial->reason, ERROR_INTERNAL, "on the reference: %s", trial->reference->reason.message);
        return;
    }
    trial->backend = contestant->subject->create(contestant->subject->context, &trial->reason);
    if (!trial->backend) return;
    trial->verdict = VERDICT_PASSED;
    trial_run(trial, kernel_case);
    trial->backend->ops->destroy(trial->backend);
}

static void run_case(struct suite *suite, const struct kernel_case *kernel_case)
{
    struct contestant *const end = suite->contestants + suite->contestant_count;
    bool all_passed = true;
    for (struct contestant *each = suite->contestants; each < end; each++) {
        run_contestant(suite, each, kernel_case);
        suite->verdict_counts[each->trial.verdict]++;
        if (each->trial.verdict == VERDICT_PASSED) continue;
        all_passed = false;
        printf("%s %s on %s: %s\n", each->trial.verdict == VERDICT_FAILED ? "FAIL" : "skip",
               kernel_case->name, each->subject->name, each->trial.reason.message);
    }
    if (all_passed) printf("ok   %s\n", kernel_case->name);
    fflush(stdout);
    for (struct contestant *each = suite->contestants; each < end; each++) {
        trial_release(&each->trial);
        trial_release(&each->reference);
        *each = (struct contestant){.subject = each->subject, .traits = each->traits};
    }
}

static int enter(struct contestant *contestant, const struct subject *subject)
{
    struct error err;
    struct backend *backend = subject->create(subject->context, &err);
    if (!backend) {
        const bool is_absent = err.kind == ERROR_UNSUPPORTED || err.kind == ERROR_UNAVAILABLE;
        printf("%s %s: %s\n", is_absent ? "skip" : "FAIL", subject->name, err.message);
        return is_absent ? CONFORMANCE_SKIPPED : CONFORMANCE_FAILED;
    }
    printf("%s: %s\n", subject->name, backend->description);
    *contestant = (struct contestant){.subject = subject, .traits = *backend};
    backend->ops->destroy(backend);
    return CONFORMANCE_PASSED;
}

static bool is_chosen(const struct kernel_case *kernel_case, const struct options *options,
                      const struct flag_texts *prefixes)
{
    if (kernel_case->size > options->size) return false;
    for (uint32_t i = 0; i < prefixes->count; i++)
        if (strncmp(kernel_case->name, prefixes->items[i], strlen(prefixes->items[i])) == 0) return true;
    return prefixes->count == 0;
}

static int run_cases(struct suite *suite, const struct options *options, const struct flag_texts *prefixes)
{
    for (size_t list = 0; list < COUNT_OF(case_lists); list++) {
        for (const struct kernel_case *each = case_lists[list]; each->name; each++) {
            if (!is_chosen(each, options, prefixes)) continue;
            if (options->list)
                puts(each->name);
            else
                run_case(suite, each);
        }
    }
    if (options->list) return CONFORMANCE_PASSED;
    const uint32_t *counts = suite->verdict_counts;
    printf("%u passed, %u failed, %u skipped\n", counts[VERDICT_PASSED], counts[VERDICT_FAILED],
           counts[VERDICT_SKIPPED]);
    return counts[VERDICT_FAILED] == 0 && counts[VERDICT_PASSED] > 0 ? CONFORMANCE_PASSED
                                                                     : CONFORMANCE_FAILED;
}

int conformance_main(int argc, char **argv, const struct subject *subjects, uint32_t subject_count)
{
    return conformance_main_rounding(argc, argv, subjects, subject_count, false);
}

int conformance_main_rounding(int argc, char **argv, const struct subject *subjects, uint32_t subject_count,
                              bool rounds_factors)
{
    const struct flag_table table = {.rows = flags, .count = COUNT_OF(flags)};
    struct options options = {0};
    struct parsed_flags parsed;
    struct error err;
    if (!flags_parse(table, argc, argv, &options, &parsed, &err)) {
        fprintf(stderr, "%s\n", err.message);
        return CONFORMANCE_USAGE;
    }
    if (parsed.help) {
        puts("Runs the cases whose names begin with one of the operands, or else all.");
        flags_print_help(table, stdout);
        return CONFORMANCE_PASSED;
    }

    struct suite suite = {.contestants = NEW_ARRAY(struct contestant, subject_count),
                          .contestant_count = subject_count,
                          .rounds_factors = rounds_factors};
    int status = CONFORMANCE_PASSED;
    for (uint32_t i = 0; i < subject_count && status == CONFORMANCE_PASSED && !options.list; i++)
        status = enter(&suite.contestants[i], &subjects[i]);
    if (status == CONFORMANCE_PASSED) status = run_cases(&suite, &options, &parsed.operands);
    free(suite.contestants);
    return status;
}
