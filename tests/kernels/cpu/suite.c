#include "tests/kernels/cpu/suite.h"

#include <string.h>

#include "common/check.h"
#include "common/numbers.h"

enum { MAX_SUBJECTS = 4 };

static const char *const products[] = {"embed",        "matmul",      "grouped", "quantized",
                                       "lora/no-term", "cpu/product", NULL};
static const char *const coded_products[] = {"quantized", "lora/no-term", "cpu/product", NULL};
static const char *const own_attention[] = {"cpu/attention", NULL};
static const char *const attention[] = {"attention", "cpu/attention", NULL};

static const struct mode {
    const char *name;
    struct cpu_options options;
    const char *const *prefixes; /* Of the cases that reach kernels which no earlier mode does. */
} modes[] = {
    {"f32", {.activations = ACTIVATIONS_F32}, NULL},
    {"bf16", {.activations = ACTIVATIONS_BF16}, products},
    {"int8", {.activations = ACTIVATIONS_INT8}, coded_products},
    {"f32, 16-bit cache", {.activations = ACTIVATIONS_F32, .kv_16_bit = true}, own_attention},
    {"bf16, 16-bit cache", {.activations = ACTIVATIONS_BF16, .kv_16_bit = true}, attention},
    {"int8, 16-bit cache", {.activations = ACTIVATIONS_INT8, .kv_16_bit = true}, own_attention},
};

/* ---- Stale scratch memory */

static const struct cpu_kernels *wrapped; /* Of the latest subject: only one lives at a time. */

static const struct cpu_context *spoiled(const struct cpu_context *cpu)
{
    memset(cpu->scratch, 0xff, wrapped->scratch_bytes(&cpu->demand, pool_threads(cpu->pool)));
    return cpu;
}

static void spoiled_matmul(const struct cpu_context *cpu, const struct matmul_args *args)
{
    wrapped->matmul(spoiled(cpu), args);
}

static void spoiled_grouped_matmul(const struct cpu_context *cpu, const struct grouped_matmul_args *args)
{
    wrapped->grouped_matmul(spoiled(cpu), args);
}

static void spoiled_lora(const struct cpu_context *cpu, const struct lora_args *args)
{
    wrapped->lora(spoiled(cpu), args);
}

static void spoiled_attention(const struct cpu_context *cpu, const struct attention_args *args)
{
    wrapped->attention(spoiled(cpu), args);
}

static void spoiled_delta_rule(const struct cpu_context *cpu, const struct delta_rule_args *args)
{
    wrapped->delta_rule(spoiled(cpu), args);
}

static const struct cpu_kernels *with_spoiled_scratch(const struct cpu_kernels *kernels)
{
    static struct cpu_kernels wrapper;
    wrapped = kernels;
    wrapper = *kernels;
    wrapper.matmul = spoiled_matmul;
    wrapper.grouped_matmul = spoiled_grouped_matmul;
    wrapper.lora = spoiled_lora;
    wrapper.attention = spoiled_attention;
    wrapper.delta_rule = spoiled_delta_rule;
    return &wrapper;
}

/* ---- Subjects */

struct entry {
    const struct cpu_subject *subject;
    struct cpu_options options;
};

static struct backend *create(const void *context, struct error *err)
{
    const struct entry *entry = context;
    const struct cpu_subject *subject = entry->subject;
    const struct cpu_kernels *kernels = cpu_kernels_find(subject->set, err);
    if (!kernels) return NULL;
    struct backend *backend = cpu_backend_create_with(
        with_spoiled_scratch(subject->emulated ? subject->emulated : kernels), &entry->options, err);
    if (backend && subject->adapt) subject->adapt(backend);
    return backend;
}

/* What a round points to. */
struct lineup {
    struct entry entries[MAX_SUBJECTS];
    struct subject subjects[MAX_SUBJECTS];
};

static struct round round_for(const struct mode *mode, const struct cpu_subject *subjects, uint32_t count,
                              struct lineup *lineup)
{
    static const struct kernel_case *const own_cases[] = {cpu_arithmetic_cases, cpu_attention_cases, NULL};
    struct round round = {.name = mode->name,
                          .subjects = lineup->subjects,
                          .rounds_factors = mode->options.activations != ACTIVATIONS_F32,
                          .prefixes = mode->prefixes,
                          .own_cases = own_cases,
                          .context = &mode->options};
    for (const struct cpu_subject *subject = subjects; subject < subjects + count; subject++) {
        if (subject->activations && !(subject->activations >> mode->options.activations & 1)) continue;
        struct entry *entry = &lineup->entries[round.subject_count];
        *entry = (struct entry){subject, mode->options};
        entry->options.threads = subject->threads;
        lineup->subjects[round.subject_count++] = (struct subject){subject->name, create, entry};
    }
    return round;
}

int cpu_conformance_main(int argc, char **argv, const struct cpu_subject *subjects, uint32_t subject_count)
{
    CHECK(subject_count <= MAX_SUBJECTS);
    struct lineup lineups[COUNT_OF(modes)];
    struct round rounds[COUNT_OF(modes)];
    for (size_t i = 0; i < COUNT_OF(modes); i++)
        rounds[i] = round_for(&modes[i], subjects, subject_count, &lineups[i]);
    return conformance_main_in_rounds(argc, argv, rounds, COUNT_OF(rounds));
}
