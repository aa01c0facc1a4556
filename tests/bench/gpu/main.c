/* Times the CUDA back end beside the card's limits and beside cuBLASLt. The GPU kit runs it. The
 * conformance suite is in the same program, so that the kit holds the kernels' machine code once less. */
#include <stdlib.h>
#include <string.h>

#include "common/flags.h"
#include "tests/bench/gpu/bench.h"
#include "tests/cuda/gpu_conformance.h"
#include "tests/unit/worker/llama_spec.h"

static const struct llama_sizes llama_8b = {
    .vocabulary = 128256,
    .hidden = 4096,
    .intermediate = 14336,
    .layers = 32,
    .positions = 131072,
    .heads = {32, 8, 128},
};

static const struct llama_sizes tiny_model = {
    .vocabulary = 256,
    .hidden = 64,
    .intermediate = 96,
    .layers = 1,
    .positions = 1024,
    .heads = {2, 1, 128},
};

static const struct bench_size sizes[] = {
    {.model = &llama_8b,
     .uncached_bytes = 1 << 29,
     .multiply_rounds = 20000,
     .row_counts = {1, 4, 8, 16, 32, 33, 48, 64, 65, 96, 127, 128, 256, 512, 1024, 2048},
     .prompt_tokens = 2048,
     .output_tokens = 64,
     .streams = 32,
     .recurrent_shapes = {{16, 16, 128, 128}, {16, 32, 128, 128}, {16, 64, 128, 128}}, /* Of Qwen3.5. */
     .trials = 5},
    {.model = &tiny_model,
     .uncached_bytes = 1 << 15,
     .multiply_rounds = 1,
     .row_counts = {1, 48},
     .prompt_tokens = 48,
     .output_tokens = 4,
     .streams = 2,
     .recurrent_shapes = {{1, 2, 32, 32}},
     .trials = 1},
};

enum part {
    PART_ALL,
    PART_LIMITS,
    PART_MATMULS,
    PART_FORMATS,
    PART_ADAPTERS,
    PART_ATTENTION,
    PART_RECURRENT,
    PART_SAMPLER,
    PART_MODEL
};

struct options {
    uint32_t size, part;
    struct flag_texts loads;
    const char *cublaslt;
};

static const struct flag flags[] = {
    {"size", FLAG_CHOICE, offsetof(struct options, size), "full|tiny", "full",
     .help =
         "Full is Llama-3.1-8B's shape, which needs about 20 GB. Tiny only shows that the benchmark runs."},
    {"part", FLAG_CHOICE, offsetof(struct options, part),
     "all|limits|matmuls|formats|adapters|attention|recurrent|sampler|model", "all",
     .help = "What to time. Each part measures the card's limits first."},
    {"load", FLAG_TEXTS, offsetof(struct options, loads), "SEQUENCESxROWSxKEYS[+...]",
     .help = "A batch for attention, such as 128x1x256+1x1x32768. Repeatable."},
    {"cublaslt", FLAG_TEXT, offsetof(struct options, cublaslt), "FILE",
     .help = "The library to compare with. Default: the system's."},
};

static bool wants(const struct options *options, enum part part)
{
    return options->part == PART_ALL || options->part == part;
}

/* Destroys the back end. */
static bool run_parts(struct bench *bench, const struct options *options)
{
    bench->limits = measure_limits(bench);
    printf("{\"check\": \"limits\", \"note\": \"%s\", \"read_bytes_per_second\": %.4g, \"flops_per_second\": "
           "%.4g, \"fmas_per_second\": %.4g}\n",
           bench->backend->description, bench->limits.bytes_per_second, bench->limits.flops_per_second,
           bench->limits.fmas_per_second);
    bool right = !wants(options, PART_MATMULS) || bench_matmuls(bench);
    if (wants(options, PART_FORMATS)) bench_formats(bench);
    if (wants(options, PART_ADAPTERS)) bench_adapters(bench);
    for (uint32_t i = 0; i < options->loads.count && wants(options, PART_ATTENTION); i++) {
        struct error err;
        if (bench_attention(bench, options->loads.items[i], &err)) continue;
        fprintf(stderr, "%s\n", err.message);
        right = false;
    }
    if (wants(options, PART_RECURRENT)) bench_recurrent(bench);
    if (wants(options, PART_SAMPLER)) bench_sampler(bench);
    if (wants(options, PART_MODEL)) return bench_model(bench) && right;
    bench->backend->ops->destroy(bench->backend);
    return right;
}

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "conformance") == 0) return gpu_conformance_main(argc - 1, argv + 1);
    const struct flag_table table = {.rows = flags, .count = COUNT_OF(flags)};
    struct options options = {0};
    struct parsed_flags parsed;
    struct error err;
    const bool understood = flags_parse(table, argc, argv, &options, &parsed, &err);
    if (understood && parsed.help) {
        puts("With `conformance` as its first argument, it runs that suite instead.");
        flags_print_help(table, stdout);
        return EXIT_SUCCESS;
    }
    struct bench bench = {.size = &sizes[options.size], .cublaslt = options.cublaslt};
    if (!understood || !(bench.backend = cuda_backend_create(&(struct cuda_options){.graphs = true}, &err))) {
        fprintf(stderr, "%s\n", err.message);
        return EXIT_FAILURE;
    }
    setvbuf(stdout, NULL, _IOLBF, 0); /* A run that is cut short still shows what it measured. */
    return run_parts(&bench, &options) ? EXIT_SUCCESS : EXIT_FAILURE;
}
