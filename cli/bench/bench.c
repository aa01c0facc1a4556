/* `lockstep bench` */
#include <sodium.h>

#include "cli/bench/report.h"
#include "cli/client/input.h"
#include "cli/client/records.h"
#include "cli/terminal/progress.h"
#include "common/clock.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/numbers.h"

enum {
    /* Every vocabulary has these ids, and few keep special tokens among them. */
    FIRST_ID = 64,
    ID_COUNT = 192,
    WARM_UP_TOKENS = 4,
    REQUESTS_PER_STREAM = 2,
    MAX_MEASUREMENTS = 5,
};

struct bench {
    const struct client_options *options;
    struct load load;
    uint64_t seed;
    struct records prompts; /* Empty for random ones. */
    size_t requests;
    struct target *target;
};

/* A function of the seed and the index, so that every server gets the same prompts. */
static uint32_t *random_ids(uint64_t seed, uint64_t index, size_t count)
{
    const uint64_t key[randombytes_SEEDBYTES / sizeof(uint64_t)] = {seed, index};
    uint32_t *ids = NEW_ARRAY(uint32_t, count);
    randombytes_buf_deterministic(ids, count * sizeof *ids, (const uint8_t *)key);
    for (size_t i = 0; i < count; i++) ids[i] = FIRST_ID + ids[i] % ID_COUNT;
    return ids;
}

/* An index past the file's prompts gets a random one. */
static void start_request(const struct bench *bench, uint64_t index, size_t random_tokens,
                          struct timeline *timeline)
{
    struct bench_request request = {.seed =
                                        (bench->seed + index) % INT32_MAX}; /* Some servers take no more. */
    uint32_t *ids = NULL;
    if (index < bench->prompts.count) {
        request.text = bench->prompts.items[index].text;
    } else {
        request.ids = ids = random_ids(bench->seed, index, random_tokens);
        request.id_count = random_tokens;
    }
    timeline->start_seconds = clock_seconds();
    bench->target->start(bench->target, &request, timeline);
    free(ids);
}

/* Keeps connecting, and the server's first touch of its weights, out of the figures. */
static bool warm_up(struct bench *bench, struct error *err)
{
    struct timeline timeline = {0};
    bench->load.output_tokens = WARM_UP_TOKENS;
    start_request(bench, UINT64_MAX, WARM_UP_TOKENS, &timeline);
    bench->load.output_tokens = bench->options->bench.output_tokens;
    const bool ok = bench->target->wait(bench->target, err);
    timeline_free(&timeline);
    return ok;
}

static bool run_requests(const struct bench *bench, struct timeline *timelines, struct error *err)
{
    struct progress progress = progress_start("requests", PROGRESS_ITEMS, 0, bench->requests);
    bool ok = true;
    for (size_t started = 0, ended = 0; ok && ended < bench->requests; ended++) {
        for (; started < MIN(bench->requests, ended + bench->load.streams); started++)
            start_request(bench, started, bench->options->bench.prompt_tokens, &timelines[started]);
        progress_update(&progress, ended);
        ok = bench->target->wait(bench->target, err);
    }
    progress_clear(&progress);
    return ok;
}

static bool await_server(struct bench *bench, struct error *err)
{
    struct patience patience = {.seconds = bench->options->resume_seconds};
    while (!bench->target->reset(bench->target, err) || !warm_up(bench, err))
        if (!patience_wait(&patience, bench->target->reach(bench->target), err)) return false;
    return true;
}

/* Figures that spanned an outage would describe no server, so a lost request begins the measurement again. */
static bool run_unbroken(struct bench *bench, struct timeline *timelines, struct error *err)
{
    for (int measurements = 1; await_server(bench, err); measurements++) {
        if (run_requests(bench, timelines, err)) return true;
        if (err->kind != ERROR_UNAVAILABLE || bench->options->resume_seconds == 0) return false;
        if (measurements == MAX_MEASUREMENTS)
            return error_prefix(err, "%d measurements broke off", measurements);
        log_warning("%s; measuring again from the start", err->message);
        for (size_t i = 0; i < bench->requests; i++) timeline_free(&timelines[i]);
    }
    return false;
}

static bool measure(struct bench *bench, struct error *err)
{
    const struct client_options *options = bench->options;
    bench->target = options->bench.url ? http_target_create(options, &bench->load, err)
                                       : grpc_target_create(options, &bench->load, err);
    if (!bench->target) return false;
    struct timeline *timelines = NEW_ARRAY(struct timeline, bench->requests);
    const bool ok = run_unbroken(bench, timelines, err);
    bench->target->destroy(bench->target);
    if (ok) {
        const struct figures figures = timelines_summarise(timelines, bench->requests);
        report_figures(&figures, &bench->load, bench->requests, options->json);
    }
    for (size_t i = 0; i < bench->requests; i++) timeline_free(&timelines[i]);
    free(timelines);
    return ok;
}

static bool read_prompts(struct bench *bench, const char *path, struct error *err)
{
    struct buffer content = {0};
    const bool ok =
        input_read_file(path, &content, err) && (records_parse(&bench->prompts, buffer_span(&content), err) ||
                                                 error_prefix(err, "%s", input_name(path)));
    buffer_free(&content);
    for (size_t i = 0; ok && i < bench->prompts.count; i++)
        if (bench->prompts.items[i].prompt.size)
            return error_set(err, ERROR_INVALID, "%s: line %zu: give the whole prompt as \"text\"",
                             input_name(path), bench->prompts.items[i].line);
    return ok;
}

static bool count_requests(struct bench *bench, struct error *err)
{
    const size_t given = bench->options->bench.requests, in_file = bench->prompts.count;
    if (in_file && given > in_file)
        return error_set(err, ERROR_INVALID, "--requests: the file has only %zu prompts", in_file);
    bench->requests = in_file ? in_file : REQUESTS_PER_STREAM * bench->load.streams;
    if (given) bench->requests = given;
    bench->load.streams = (uint32_t)MIN(bench->load.streams, bench->requests);
    return true;
}

static bool check_flags(const struct invocation *invocation, struct error *err)
{
    const struct client_options *options = invocation->options;
    if (options->bench.url && client_flag_given(invocation, "server"))
        return error_set(err, ERROR_INVALID, "--url: give it or --server, not both");
    if (options->file && client_flag_given(invocation, "prompt-tokens"))
        return error_set(err, ERROR_INVALID, "--prompt-tokens: give it or --file, not both");
    return true;
}

static bool run_bench(const struct invocation *invocation, struct error *err)
{
    const struct client_options *options = invocation->options;
    struct bench bench = {.options = options,
                          .load = {.temperature = options->bench.temperature,
                                   .logprobs = client_flag_given(invocation, "top-logprobs"),
                                   .top_logprobs = options->top_logprobs,
                                   .streams = options->bench.streams},
                          .seed = client_seed(invocation)};
    const bool ok = check_flags(invocation, err) &&
                    (!options->file || read_prompts(&bench, options->file, err)) &&
                    count_requests(&bench, err) && measure(&bench, err);
    records_free(&bench.prompts);
    return ok;
}

const struct command bench_command = {
    .name = "bench",
    .summary = "Measure Lockstep, or any OpenAI-compatible server",
    .details =
        "Keeps a number of streams busy, and reports throughput and latency. Each prompt is a fresh list of\n"
        "random token ids, so that no cache helps. To measure speculation, give real prompts with --file.",
    .examples = "  lockstep bench --streams 16 --top-logprobs 20\n"
                "  lockstep bench --prompt-tokens 512 --output-tokens 1 --json\n"
                "  lockstep bench --url http://127.0.0.1:8080 --streams 16 --top-logprobs 20\n",
    CLIENT_FLAGS(FOR_BENCH),
    .run = run_bench,
};
