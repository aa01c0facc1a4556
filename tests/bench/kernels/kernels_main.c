/* lockstep-bench-kernels: times the CPU's matmul, attention, experts and recurrences beside the machine's
 * limits. */
#include "common/flags.h"
#include "common/numbers.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/pool.h"
#include "tests/bench/kernels/experts.h"
#include "tests/bench/kernels/limits.h"
#include "tests/bench/kernels/recurrent.h"
#include "tests/bench/kernels/workload.h"

enum { WEIGHTS_INT8 = NUMBER_F16 + 1, WEIGHTS_INT4 };
enum { ALL_KERNELS, ONLY_MATMUL, ONLY_ATTENTION, ONLY_EXPERTS, ONLY_RECURRENT };

struct options {
    struct cpu_options cpu;
    uint32_t weights; /* enum number_type, or one of those above. */
    uint32_t only;
};

static const struct flag flags[] = {
    {"threads", FLAG_COUNT, offsetof(struct options, cpu.threads), .value_name = "N", .least = 1,
     .most = POOL_MAX_THREADS, .help = "Default: the cores that the container may use."},
    {"cpu-kernels", FLAG_TEXT, offsetof(struct options, cpu.kernels), .value_name = "NAME",
     .fallback = "auto", .help = "The instruction set. The limits are always those of the best one."},
    {"weights", FLAG_CHOICE, offsetof(struct options, weights), .value_name = "f32|bf16|f16|int8|int4",
     .fallback = "bf16", .help = "How the matrices are kept."},
    {"activations", FLAG_CHOICE, offsetof(struct options, cpu.activations), .value_name = "f32|bf16|int8",
     .fallback = "f32", .help = "Narrower ones may pass the FMA limit, which is that of f32."},
    {"kv-16-bit", FLAG_SWITCH, offsetof(struct options, cpu.kv_16_bit),
     .help = "Keep keys and values in 16 bits."},
    {"only", FLAG_CHOICE, offsetof(struct options, only),
     .value_name = "all|matmul|attention|experts|recurrent", .fallback = "all",
     .help = "The kernels to time."},
};

static const uint32_t matmul_rows[] = {1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 64, WORKLOAD_MAX_ROWS};
static const uint32_t expert_rows[] = {1, 2, 4, 8, 16, 32, 64, 128, WORKLOAD_MAX_ROWS};
static const struct attention_load attention_loads[] = {{1, 1, 256},  {1, 1, 4096},  {1, 4, 4096},
                                                        {16, 1, 256}, {1, 512, 512}, {1, 64, 4096}};
static const struct recurrent_load recurrent_loads[] = {
    {1, 1, 0}, {1, 4, 3}, {RECURRENT_MAX_SEQUENCES, 1, 0}, {1, 64, 0}, {1, WORKLOAD_MAX_ROWS, 0}};

enum { LEAST_TRIALS = 2, MOST_TRIALS = 12 };

static const double trial_budget_seconds = 0.25;

struct trials {
    struct measurement best;
    uint32_t count;
    double seconds;
};

/* Returns whether another trial is wanted. */
static bool record(struct trials *trials, struct measurement trial)
{
    if (trials->count++ == 0 || trial.seconds < trials->best.seconds) trials->best = trial;
    trials->seconds += trial.seconds;
    return trials->count < LEAST_TRIALS ||
           (trials->count < MOST_TRIALS && trials->seconds < trial_budget_seconds);
}

static void print_shares(struct measurement best, const struct limits *limits)
{
    printf(" %9.2f %8.0f%% %6.0f%%\n", best.seconds * 1e3,
           100 * best.bytes / best.seconds / limits->read_bytes_per_second,
           100 * best.flops / best.seconds / limits->flops_per_second);
}

static void time_matmul(struct workload *workload, const struct limits *limits)
{
    printf("\n%-28s %9s %9s %7s\n", "matmul: rows", "ms", "of memory", "of FMA");
    for (size_t i = 0; i < COUNT_OF(matmul_rows); i++) {
        struct trials trials = {0};
        while (record(&trials, workload_multiply(workload, matmul_rows[i]))) continue;
        printf("%12u%16s", matmul_rows[i], "");
        print_shares(trials.best, limits);
    }
}

static void time_attention(struct workload *workload, const struct limits *limits)
{
    printf("\n%-28s %9s %9s %7s\n", "attention: seqs rows context", "ms", "of memory", "of FMA");
    for (size_t i = 0; i < COUNT_OF(attention_loads); i++) {
        const struct attention_load load = attention_loads[i];
        struct trials trials = {0};
        while (record(&trials, workload_attend(workload, load))) continue;
        printf("%15u %4u %7u", load.sequences, load.rows, load.context);
        print_shares(trials.best, limits);
    }
}

static enum number_type type_of(const struct options *options)
{
    return options->weights >= WEIGHTS_INT8 ? NUMBER_BF16 : options->weights;
}

static enum matrix_format format_of(const struct options *options)
{
    if (options->weights < WEIGHTS_INT8) return MATRIX_PLAIN;
    return options->weights == WEIGHTS_INT8 ? MATRIX_INT8 : MATRIX_INT4;
}

static void time_dense_layers(struct backend *backend, const struct options *options,
                              const struct limits *limits)
{
    struct measurement filling;
    struct workload *workload = workload_create(backend, type_of(options), format_of(options), &filling);
    printf("packing takes %.2f s for each GB\n", filling.seconds / filling.bytes * 1e9);
    if (options->only != ONLY_ATTENTION) time_matmul(workload, limits);
    if (options->only != ONLY_MATMUL) time_attention(workload, limits);
    workload_destroy(workload);
}

static struct experts_measurement best_of_experts(struct experts_workload *workload, uint32_t rows)
{
    struct trials trials = {0};
    struct experts_measurement best = {0};
    for (bool again = true; again;) {
        const struct experts_measurement trial = experts_run(workload, rows);
        again = record(&trials, trial.all);
        if (trial.all.seconds <= trials.best.seconds) best = trial;
    }
    return best;
}

static void time_experts(struct backend *backend, const struct options *options, const struct limits *limits)
{
    struct experts_workload *workload = experts_create(backend, type_of(options), format_of(options));
    printf("\nexperts: rows %8s %8s %8s %8s %9s %9s %7s\n", "route", "gate, up", "down", "combine", "all, ms",
           "of memory", "of FMA");
    for (size_t i = 0; i < COUNT_OF(expert_rows); i++) {
        const struct experts_measurement best = best_of_experts(workload, expert_rows[i]);
        printf("%13u", expert_rows[i]);
        for (size_t stage = 0; stage < EXPERT_STAGES; stage++)
            printf(" %8.2f", best.stage_seconds[stage] * 1e3);
        print_shares(best.all, limits);
    }
    experts_destroy(workload);
}

static void time_recurrent_layers(struct backend *backend, const struct limits *limits)
{
    struct recurrent_workload *workload = recurrent_create(backend);
    printf("\nrecurrent: seqs rows drafts %9s %9s %9s %7s\n", "convolve", "all, ms", "of memory", "of FMA");
    for (size_t i = 0; i < COUNT_OF(recurrent_loads); i++) {
        const struct recurrent_load load = recurrent_loads[i];
        struct trials trials = {0};
        double convolve_seconds = 0;
        for (bool again = true; again;) {
            const struct recurrent_measurement trial = recurrent_run(workload, load);
            again = record(&trials, trial.all);
            if (trial.all.seconds <= trials.best.seconds) convolve_seconds = trial.convolve_seconds;
        }
        printf("%15u %4u %6u %9.2f", load.sequences, load.rows, load.drafts, convolve_seconds * 1e3);
        print_shares(trials.best, limits);
    }
    recurrent_destroy(workload);
}

static bool run(const struct options *options, struct error *err)
{
    struct limits limits;
    if (!limits_measure(options->cpu.threads, &limits, err)) return false;
    struct backend *backend = cpu_backend_create(&options->cpu, err);
    if (!backend) return false;
    printf("%s; limits %.1f GB/s and %.0f GFLOP/s\n", backend->description,
           limits.read_bytes_per_second / 1e9, limits.flops_per_second / 1e9);
    if (options->only < ONLY_EXPERTS) time_dense_layers(backend, options, &limits);
    if (options->only == ALL_KERNELS || options->only == ONLY_EXPERTS)
        time_experts(backend, options, &limits);
    if (options->only == ALL_KERNELS || options->only == ONLY_RECURRENT)
        time_recurrent_layers(backend, &limits);
    backend->ops->destroy(backend);
    return true;
}

static bool print_help(struct flag_table table)
{
    puts("Times layers of SmolLM2-360M's shape, experts of granite-3.1-1b-a400m's,\n"
         "and recurrent layers of Qwen3.5-0.8B's. Each figure is the best of a few trials.\n");
    flags_print_help(table, stdout);
    return true;
}

int main(int argc, char **argv)
{
    const struct flag_table table = {.rows = flags, .count = COUNT_OF(flags)};
    struct options options = {0};
    struct parsed_flags parsed;
    struct error err;
    if (flags_parse(table, argc, argv, &options, &parsed, &err) &&
        (parsed.help ? print_help(table) : run(&options, &err)))
        return 0;
    fprintf(stderr, "lockstep-bench-kernels: %s\n", err.message);
    return 1;
}
