/* Times the CPU sampler on one row, beside a plain loop that only finds the greatest logit. */
#include <math.h>
#include <stdio.h>

#include "common/clock.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "kernels/cpu/cpu.h"
#include "kernels/math/noise.h"

enum { VOCABULARY = 49152, HISTORY_TOKENS = 512, LOGIT_ROWS = 4, ROUNDS = 15, CALLS = 40 };
enum { MASK_WORDS = VOCABULARY / MASK_WORD_IDS };

/* Zero means off, for every field. */
static const struct scenario {
    const char *name;
    bool reports;
    struct report_shape shape;
    uint32_t top_k;
    float top_p, frequency_penalty;
    uint32_t odd_one_in; /* A constraint that treats one id in so many unlike the rest. */
    bool allows_rest;
} scenarios[] = {
    {"greedy", .top_k = 1},
    {"greedy, top 20", true, {.top = 20}, .top_k = 1},
    {"drawn", .reports = false},
    {"drawn, top 20", true, .shape = {.top = 20}},
    {"top_k 50, top_p 0.9, penalty, top 20", true, {.top = 20}, .top_k = 50, 0.9F, 0.5F},
    {"top_p 0.9, top 20", true, {.top = 20}, .top_p = 0.9F},
    {"drawn, top 1024", true, .shape = {.top = 1024}},
    {"drawn, whole row", true, .shape = {.whole = VOCABULARY}},
    {"drawn, 2% forbidden", .odd_one_in = 50, true},
    {"drawn, 2% forbidden, top 20", true, .shape = {.top = 20}, .odd_one_in = 50, true},
    {"drawn, 0.1% allowed", .odd_one_in = 1000},
    {"drawn, 0.1% allowed, top 20", true, .shape = {.top = 20}, .odd_one_in = 1000},
};

struct bench {
    struct backend *backend; /* Its memory is the host's. */
    float *logits;
    uint32_t *tokens, *reports, *mask;
};

/* An exponential tail with no clear favourite, which leaves the filters much to do. */
static float *made_up_logits(void)
{
    float *logits = NEW_ARRAY(float, LOGIT_ROWS *VOCABULARY);
    for (uint32_t i = 0; i < LOGIT_ROWS * VOCABULARY; i++)
        logits[i] = -1.2F * math_log(noise_uniform(noise_words((struct noise_source){0}, i).words[0]));
    return logits;
}

static void find_greatest(const struct bench *bench, const float *logits)
{
    float greatest = -INFINITY;
    for (uint32_t id = 0; id < VOCABULARY; id++) {
        if (logits[id] <= greatest) continue;
        greatest = logits[id];
        bench->reports[0] = id;
    }
}

static void sample(const struct bench *bench, const float *logits, const struct scenario *scenario,
                   uint32_t seed)
{
    const struct sample_row row = {
        .position = HISTORY_TOKENS - 1,
        .seed_low = seed,
        .sampling = {.repetition_penalty = 1,
                     .frequency_penalty = scenario->frequency_penalty,
                     .temperature = 1,
                     .top_k = scenario->top_k,
                     .top_p = scenario->top_p > 0 ? scenario->top_p : 1},
        .constraint.count = scenario->odd_one_in ? MASK_WORDS : 0,
        .mode = scenario->reports ? REPORT_RAW_LOGPROBS : REPORT_TOKEN_ONLY,
        .shape = scenario->shape,
    };
    const struct sample_args args = {.reports = bench->reports,
                                     .logits = logits,
                                     .rows = &row,
                                     .lists = bench->mask,
                                     .row_count = 1,
                                     .vocabulary = VOCABULARY,
                                     .tables.tokens = bench->tokens};
    bench->backend->ops->sample(bench->backend, &args);
}

/* A NULL scenario is the plain loop. */
static double best_seconds(const struct bench *bench, const struct scenario *scenario)
{
    double best = INFINITY;
    for (uint32_t round = 0; round < ROUNDS; round++) {
        const double start = clock_seconds();
        for (uint32_t call = 0; call < CALLS; call++) {
            const float *logits = bench->logits + call % LOGIT_ROWS * VOCABULARY;
            if (scenario)
                sample(bench, logits, scenario, call);
            else
                find_greatest(bench, logits);
        }
        best = fmin(best, (clock_seconds() - start) / CALLS);
    }
    return best;
}

static void fill_mask(uint32_t *mask, const struct scenario *scenario)
{
    memset(mask, scenario->allows_rest ? 0xff : 0, MASK_WORDS * sizeof *mask);
    for (uint32_t id = 0; scenario->odd_one_in && id < VOCABULARY; id += scenario->odd_one_in)
        mask[id / MASK_WORD_IDS] ^= 1U << id % MASK_WORD_IDS;
}

static void print_table(const struct bench *bench)
{
    const double plain = best_seconds(bench, NULL);
    printf("%s, %d ids\n%-40s %7.1f us\n", bench->backend->description, VOCABULARY, "plain argmax loop",
           plain * 1e6);
    for (size_t i = 0; i < COUNT_OF(scenarios); i++) {
        fill_mask(bench->mask, &scenarios[i]);
        const double seconds = best_seconds(bench, &scenarios[i]);
        printf("%-40s %7.1f us %6.2f x\n", scenarios[i].name, seconds * 1e6, seconds / plain);
    }
}

int main(void)
{
    struct error err;
    struct backend *backend = cpu_backend_create(&(struct cpu_options){.threads = 1}, &err);
    if (!backend ||
        !backend->ops->reserve(backend, &(struct backend_demand){.sample_rows = 1, .vocabulary = VOCABULARY},
                               &err)) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    const struct bench bench = {backend, made_up_logits(), NEW_ARRAY(uint32_t, HISTORY_TOKENS),
                                NEW_ARRAY(uint32_t, REPORT_HEADER_WORDS + VOCABULARY),
                                NEW_ARRAY(uint32_t, MASK_WORDS)};
    for (uint32_t i = 0; i < HISTORY_TOKENS; i++) bench.tokens[i] = i * i % VOCABULARY;
    print_table(&bench);
    free(bench.logits);
    free(bench.tokens);
    free(bench.reports);
    free(bench.mask);
    backend->ops->destroy(backend);
    return 0;
}
