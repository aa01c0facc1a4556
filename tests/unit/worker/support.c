#include "tests/unit/worker/support.h"

#include <check.h>
#include <stdio.h>

#include "common/check.h"
#include "common/numbers.h"
#include "kernels/cpu/cpu.h"
#include "worker/draft/model_drafter.h"
#include "worker/draft/self_drafter.h"
#include "worker/model/config/hybrid.h"

struct model_spec tiny_spec;
static struct model_spec hybrid_spec;

__attribute__((constructor)) static void make_tiny_spec(void)
{
    tiny_spec = llama_spec((struct llama_sizes){TINY_VOCABULARY, .hidden = 64, .intermediate = 96,
                                                .layers = 2, .positions = TINY_CONTEXT, .heads = {4, 2, 16}});
    hybrid_spec = tiny_spec;
    name_hybrid_tensors(&hybrid_spec.names);
    hybrid_spec.layer_count = 3;
    hybrid_spec.layers[0].attention = (struct attention_spec){0};
    hybrid_spec.layers[0].delta_net = (struct delta_net_spec){{1, 2, 16, 32}, .taps = 4};
    hybrid_spec.layers[2] = hybrid_spec.layers[0];
}

uint64_t random_next(uint64_t *state)
{
    uint64_t bits = *state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

uint32_t random_below(uint64_t *state, uint32_t limit)
{
    return (uint32_t)(random_next(state) % limit);
}

/* Check's assertions need its runner, which a fuzz target lacks. */
static void require(bool ok, const struct error *err)
{
    if (!ok) fprintf(stderr, "%s\n", err->message);
    CHECK(ok);
}

/* ---- The model */

struct random_source {
    struct tensor_source source;
    uint64_t state;
};

/* So that a wrong state is not forgotten before a test looks. */
static float slow_log_rate = -5;

static bool find_tensor(struct tensor_source *source, const char *name, struct tensor *tensor,
                        struct error *err)
{
    (void)source, (void)err;
    tensor->handle = strstr(name, "A_log") ? &slow_log_rate : NULL;
    tensor->type = NUMBER_F32;
    return true;
}

static bool read_tensor(struct tensor_source *source, const struct tensor *tensor, size_t offset_bytes,
                        size_t bytes, void *to, struct error *err)
{
    (void)offset_bytes, (void)err;
    uint64_t *state = &((struct random_source *)source)->state;
    float middle = tensor->shape.columns || tensor->taps ? 0 : 1; /* The other vectors are norms' weights. */
    if (tensor->handle) middle = *(const float *)tensor->handle;
    for (size_t i = 0; i < bytes / sizeof(float); i++)
        ((float *)to)[i] = middle + ((float)random_below(state, 2001) - 1000) / 3000;
    return true;
}

/* The same weights every time. */
static const struct model *tiny_model_load(struct device *device, bool hybrid, struct model_options options)
{
    struct random_source random = {.source = {.find = find_tensor, .read = read_tensor}};
    struct error err;
    const struct model *model =
        model_load(device, hybrid ? &hybrid_spec : &tiny_spec, &random.source, options, &err);
    require(model, &err);
    return model;
}

/* ---- A GPU's manners */

uint32_t tiny_finishes, tiny_recordings, tiny_replays;

static const struct backend_ops *cpu_ops;
static struct backend_ops gpu_like_ops;
static struct recording {
    const struct backend *backend; /* The fuzz target keeps several workers. */
    uint64_t key, arguments;
} recordings[8192];
static uint64_t arguments; /* A hash of those that a recording would have kept. */

static void note(uint64_t value)
{
    arguments += value;
    arguments = random_next(&arguments);
}

static void noting_attention(struct backend *backend, const struct attention_args *args)
{
    note((uintptr_t)args->out), note((uintptr_t)args->batch.rows), note((uintptr_t)args->batch.runs);
    note(args->batch.row_count), note(args->batch.run_count), note(args->batch.position_limit);
    cpu_ops->attention(backend, args);
}

static void noting_delta_rule(struct backend *backend, const struct delta_rule_args *args)
{
    note((uintptr_t)args->batch.spans), note((uintptr_t)args->batch.snapshots);
    note(args->batch.span_count), note(args->batch.row_count);
    cpu_ops->delta_rule(backend, args);
}

static void noting_sample(struct backend *backend, const struct sample_args *args)
{
    note((uintptr_t)args->rows), note(args->row_count);
    cpu_ops->sample(backend, args);
}

static void noting_accept(struct backend *backend, const struct accept_args *args)
{
    note((uintptr_t)args->spans), note(args->span_count);
    cpu_ops->accept(backend, args);
}

static void noting_lora(struct backend *backend, const struct lora_args *args)
{
    note((uintptr_t)args->places), note(args->rows), note(args->first_term);
    cpu_ops->lora(backend, args);
}

static void checking_replay(struct backend *backend, uint64_t key, void (*work)(void *), void *context)
{
    tiny_replays++;
    arguments = 0;
    work(context);
    for (uint32_t i = 0; i < tiny_recordings; i++) {
        if (recordings[i].backend != backend || recordings[i].key != key) continue;
        CHECK(recordings[i].arguments == arguments);
        return;
    }
    CHECK(tiny_recordings < COUNT_OF(recordings));
    recordings[tiny_recordings++] = (struct recording){backend, key, arguments};
}

static bool counting_finish(struct backend *backend, struct error *err)
{
    tiny_finishes++;
    return cpu_ops->finish(backend, err);
}

static void make_like_a_gpu(struct backend *backend)
{
    cpu_ops = backend->ops;
    gpu_like_ops = *cpu_ops;
    gpu_like_ops.attention = noting_attention;
    gpu_like_ops.delta_rule = noting_delta_rule;
    gpu_like_ops.sample = noting_sample;
    gpu_like_ops.accept = noting_accept;
    gpu_like_ops.lora = noting_lora;
    gpu_like_ops.replay = checking_replay;
    gpu_like_ops.finish = counting_finish;
    backend->ops = &gpu_like_ops;
    backend->shares_host_memory = false;
    tiny_recordings = 0;
}

/* ---- The worker */

static struct drafter *create_drafter(struct tiny_worker worker, struct tiny_options options)
{
    const struct step_limits *limits = model_runner_limits(worker.runner);
    if (options.drafter == TINY_NO_DRAFTER) return NULL;
    if (options.drafter == TINY_SELF_DRAFTER)
        return self_drafter_create(model_runner_decoder(worker.runner), limits);
    const uint32_t context = options.twin_context ? options.twin_context : TINY_CONTEXT;
    const struct model *twin =
        tiny_model_load(worker.device, options.hybrid, (struct model_options){context, .exact = true});
    struct error err;
    struct drafter *drafter = model_drafter_create(worker.device, twin, PRECISION_EXACT, limits, &err);
    require(drafter, &err);
    return drafter;
}

struct tiny_worker tiny_worker_create(struct tiny_options options)
{
    struct error err;
    struct backend *backend = cpu_backend_create(&(struct cpu_options){.threads = 1}, &err);
    require(backend, &err);
    if (options.like_a_gpu) make_like_a_gpu(backend);
    struct tiny_worker worker = {.device = device_create(backend, NULL)};
    const struct model_options loading = {TINY_CONTEXT, .exact = true,
                                          .low_bit = options.drafter == TINY_SELF_DRAFTER};
    worker.runner =
        model_runner_create(worker.device, tiny_model_load(worker.device, options.hybrid, loading),
                            TINY_SLOTS, options.batch_rows, &err);
    require(worker.runner, &err);
    model_runner_set_drafter(worker.runner, create_drafter(worker, options));
    const struct lora_pool_size pool = {TINY_POOL_BYTES, TINY_ADAPTER_PLACES, TINY_ADAPTER_RANK};
    if (options.has_adapter_pool) require(model_runner_open_adapters(worker.runner, pool, &err), &err);
    const struct state_counts counts = {TINY_STATES, TINY_SLOTS};
    if (options.hybrid) require(model_runner_open_states(worker.runner, counts, &err), &err);
    require(model_runner_open_cache(worker.runner, TINY_BLOCKS, &err), &err);
    return worker;
}

struct sequence_settings plain_settings(uint32_t prompt_tokens)
{
    return (struct sequence_settings){.prompt_tokens = prompt_tokens,
                                      .sampling = {.repetition_penalty = 1, .temperature = 1, .top_p = 1},
                                      .mode = REPORT_RAW_LOGPROBS};
}

void assert_error(const struct error *err, const char *words)
{
    ck_assert_msg(strstr(err->message, words), "\"%s\" lacks \"%s\"", err->message, words);
}
