#include "tests/kernels/conformance.h"

#include <stdio.h>
#include <string.h>

#include "common/flags.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "kernels/reference/reference.h"
#include "tests/kernels/cases/cases.h"

static const struct kernel_case *const case_lists[] = {
    transfer_cases,  embed_cases,          norm_cases,      matmul_cases,  pointwise_cases,
    route_cases,     grouped_matmul_cases, quantized_cases, combine_cases, lora_cases,
    attention_cases, recurrent_cases,      sample_cases,    accept_cases,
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
    struct options options;
    struct flag_texts prefixes;
    const struct round *round;
    struct contestant *contestants;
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
    trial->rounds_factors = contestant->reference.rounds_factors = suite->round->rounds_factors;
    trial->context = contestant->reference.context = suite->round->context;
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
    struct contestant *const end = suite->contestants + suite->round->subject_count;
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

static bool begins_with(const char *name, const char *prefix)
{
    return strncmp(name, prefix, strlen(prefix)) == 0;
}

static bool is_chosen(const struct suite *suite, const struct kernel_case *kernel_case)
{
    const char *const *prefix = suite->round->prefixes;
    while (prefix && *prefix && !begins_with(kernel_case->name, *prefix)) prefix++;
    if (kernel_case->size > suite->options.size || (prefix && !*prefix)) return false;
    for (uint32_t i = 0; i < suite->prefixes.count; i++)
        if (begins_with(kernel_case->name, suite->prefixes.items[i])) return true;
    return suite->prefixes.count == 0;
}

static void run_list(struct suite *suite, const struct kernel_case *list)
{
    for (const struct kernel_case *each = list; each->name; each++) {
        if (!is_chosen(suite, each)) continue;
        if (suite->options.list)
            puts(each->name);
        else
            run_case(suite, each);
    }
}

static int run_round(struct suite *suite, const struct round *round)
{
    if (round->name) printf("-- %s\n", round->name);
    suite->round = round;
    suite->contestants = NEW_ARRAY(struct contestant, round->subject_count);
    int status = CONFORMANCE_PASSED;
    for (uint32_t i = 0; i < round->subject_count && status == CONFORMANCE_PASSED && !suite->options.list;
         i++)
        status = enter(&suite->contestants[i], &round->subjects[i]);
    if (status == CONFORMANCE_PASSED) {
        for (size_t i = 0; i < COUNT_OF(case_lists); i++) run_list(suite, case_lists[i]);
        for (size_t i = 0; round->own_cases && round->own_cases[i]; i++) run_list(suite, round->own_cases[i]);
    }
    free(suite->contestants);
    return status;
}

static int summarise(const struct suite *suite)
{
    const uint32_t *counts = suite->verdict_counts;
    printf("%u passed, %u failed, %u skipped\n", counts[VERDICT_PASSED], counts[VERDICT_FAILED],
           counts[VERDICT_SKIPPED]);
    return counts[VERDICT_FAILED] == 0 && counts[VERDICT_PASSED] > 0 ? CONFORMANCE_PASSED
                                                                     : CONFORMANCE_FAILED;
}

int conformance_main_in_rounds(int argc, char **argv, const struct round *rounds, uint32_t round_count)
{
    const struct flag_table table = {.rows = flags, .count = COUNT_OF(flags)};
    struct suite suite = {0};
    struct parsed_flags parsed;
    struct error err;
    if (!flags_parse(table, argc, argv, &suite.options, &parsed, &err)) {
        fprintf(stderr, "%s\n", err.message);
        return CONFORMANCE_USAGE;
    }
    if (parsed.help) {
        puts("Runs the cases whose names begin with one of the operands, or else all.");
        flags_print_help(table, stdout);
        return CONFORMANCE_PASSED;
    }

    suite.prefixes = parsed.operands;
    int status = CONFORMANCE_PASSED;
    for (uint32_t i = 0; i < round_count && status == CONFORMANCE_PASSED; i++)
        status = run_round(&suite, &rounds[i]);
    return status != CONFORMANCE_PASSED || suite.options.list ? status : summarise(&suite);
}

int conformance_main(int argc, char **argv, const struct subject *subjects, uint32_t subject_count)
{
    const struct round round = {.subjects = subjects, .subject_count = subject_count};
    return conformance_main_in_rounds(argc, argv, &round, 1);
}
