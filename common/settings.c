#include "common/settings.h"

#include "common/bounds.h"
#include "common/log.h"
#include "common/numbers.h"
#include "common/span.h"

#define FLAG(spelling, kind, field) \
    .name = (spelling), .type = (kind), .offset = offsetof(struct settings, field)

enum { ROUTER = FOR_SERVE | FOR_ROUTER, WORKER = FOR_SERVE | FOR_WORKER };

_Static_assert((int)FLAG_MAX_TEXTS >= (int)MAX_LORAS, "--lora-modules can name as many as may be loaded");

static const struct flag rows[] = {
    {FLAG("model", FLAG_TEXT, model), .value_name = "NAME|DIR",
     .fallback = "HuggingFaceTB/SmolLM2-135M-Instruct",
     .help = "A model on the Hugging Face hub, or its folder. A LoRA adapter is served on its base."},
    {FLAG("revision", FLAG_TEXT, revision), .value_name = "NAME", .audience = FOR_SERVE,
     .help = "The branch, tag or commit of --model on the hub. Default: main."},
    {FLAG("model-name", FLAG_TEXT, model_name), .value_name = "NAME", .audience = ROUTER,
     .help = "What clients call the model. Default: as given to --model."},
    {FLAG("draft", FLAG_TEXT, draft), .value_name = "auto|none|ngram|self|NAME|DIR", .fallback = "auto",
     .help = "What guesses tokens ahead: look-up in the text so far, a 4-bit copy of the model, or a draft "
             "model or EAGLE head. It changes speed and nothing else."},
    {FLAG("draft-name", FLAG_TEXT, draft_name), .value_name = "NAME", .audience = FOR_ROUTER,
     .help = "How GetModel names the drafter. Default: as given to --draft."},
    {FLAG("draft-tokens", FLAG_COUNT, draft_tokens), .value_name = "N", .least = 1, .most = MAX_DRAFT_TOKENS,
     .help = "Guess this many tokens in every step. Default: adapt to what pays."},
    {FLAG("draft-low-bit", FLAG_SWITCH, draft_low_bit), .audience = WORKER,
     .help = "Keep the draft model's weights in 4 bits."},

    {FLAG("lora-modules", FLAG_TEXTS, lora_modules), .value_name = "NAME=PATH...", .takes_several = true,
     .help = "Serve LoRA adapters, from folders or the hub, to requests that name them. May be repeated."},
    {FLAG("adapter", FLAG_TEXT, adapter), .value_name = "DIR", .audience = FOR_ROUTER | FOR_WORKER,
     .help = "Serve this LoRA adapter under the model's name, in place of the model itself."},
    {FLAG("max-loras", FLAG_COUNT, max_loras), .value_name = "N", .fallback = "32", .least = 1,
     .most = MAX_LORAS, .help = "The most adapters that are loaded at once."},
    {FLAG("max-lora-rank", FLAG_COUNT, max_lora_rank), .value_name = "N", .fallback = "512", .least = 1,
     .most = MAX_LORA_RANK, .help = "The highest rank of an adapter."},
    {FLAG("lora-memory-mib", FLAG_COUNT, lora_memory_mib), .value_name = "N", .least = 1, .most = 1 << 20,
     .audience = WORKER,
     .help = "Each worker's memory for adapters. Default: from the device's free memory."},

    {FLAG("dtype", FLAG_CHOICE, dtype), .value_name = "auto|bf16|bfloat16|f16|float16|half|f32|float32|float",
     .fallback = "auto", .audience = WORKER,
     .help = "Cast the model's weights to this type, as torch would. auto keeps the stored types. A GPU has "
             "only auto and bf16."},
    {FLAG("quantize", FLAG_CHOICE, quantize), .value_name = "none|int8|int4", .fallback = "none",
     .audience = WORKER,
     .help =
         "Round the model's weights to integers as they are loaded. Each choice has its own fingerprint."},
    {FLAG("activations", FLAG_CHOICE, activations), .value_name = "auto|f32|bf16|int8", .fallback = "auto",
     .audience = WORKER,
     .help =
         "What a matmul rounds its inputs to. Each choice has its own fingerprint, and int8 needs integer "
         "weights. auto is f32 on a CPU. A GPU has only bf16."},
    {FLAG("longrope", FLAG_CHOICE, longrope), .value_name = "short|long", .fallback = "short",
     .audience = WORKER,
     .help = "Which of a longrope model's two sets of factors turns every position. short keeps the model's "
             "original context, and long gives its whole one."},
    {FLAG("device", FLAG_CHOICE, device), .value_name = "auto|cpu|cuda", .fallback = "auto",
     .audience = WORKER, .help = "Where the model runs."},
    {FLAG("tensor-parallel", FLAG_COUNT, tensor_parallel), .value_name = "N", .fallback = "1", .least = 1,
     .most = MAX_RANKS,
     .help = "Split the model among this many workers, each with its own GPU or share of the cores."},
    {FLAG("threads", FLAG_COUNT, threads), .value_name = "N", .least = 1, .most = 1024, .audience = WORKER,
     .help = "CPU threads for each worker. Default: the cores that the container may use."},
    {FLAG("cpu-kernels", FLAG_TEXT, cpu_kernels), .value_name = "NAME", .fallback = "auto",
     .audience = WORKER,
     .help = "The instruction set: portable, avx2, avx512, avx512-vnni, avx512-bf16, neon or neon-dot. All "
             "give the same bits."},
    {FLAG("no-cuda-graphs", FLAG_SWITCH, no_cuda_graphs), .audience = WORKER,
     .help = "Launch every CUDA kernel by itself."},

    {FLAG("grpc-listen", FLAG_TEXT, grpc_listen), .value_name = "HOST:PORT", .fallback = "127.0.0.1:50051",
     .audience = ROUTER, .help = "The gRPC address. Port 0 takes any free one."},
    {FLAG("grpc-once-ready", FLAG_SWITCH, grpc_once_ready), .audience = ROUTER,
     .help = "Hang up on gRPC clients until the model has loaded, so that they try their next address."},
    {FLAG("http-listen", FLAG_TEXT, http_listen), .value_name = "HOST:PORT", .fallback = "127.0.0.1:8000",
     .audience = ROUTER, .help = "The address of the OpenAI-compatible API."},
    {FLAG("api-key-file", FLAG_TEXT, api_key_file), .value_name = "FILE", .audience = ROUTER,
     .help = "Demand one of these keys of every call but those for health and metrics. A line is KEY, or KEY "
             "caller=NAME."},
    {FLAG("callers-file", FLAG_TEXT, callers_file), .value_name = "FILE", .audience = ROUTER,
     .help = "Each caller's weight and limits, in JSON. Default: equal weights, and no limits of their own."},
    {FLAG("caller-header", FLAG_TEXT, caller_header), .value_name = "NAME", .audience = ROUTER,
     .help = "Take the caller from this header. Only for one that a trusted proxy sets on every request."},
    {FLAG("tls-cert", FLAG_TEXT, tls_cert), .value_name = "FILE", .audience = ROUTER,
     .help = "Speak only TLS on both ports, with this PEM certificate and its chain."},
    {FLAG("tls-key", FLAG_TEXT, tls_key), .value_name = "FILE", .audience = ROUTER,
     .help = "The certificate's private key."},
    {FLAG("tls-client-ca", FLAG_TEXT, tls_client_ca), .value_name = "FILE", .audience = ROUTER,
     .help = "Demand of every client a certificate that one of these authorities has signed."},
    {FLAG("max-connections", FLAG_COUNT, max_connections), .value_name = "N", .least = 1, .most = 1 << 18,
     .audience = ROUTER,
     .help = "The most connections to each port. Default: 8192, or what the limit on open files allows."},
    {FLAG("max-connection-seconds", FLAG_COUNT, max_connection_seconds), .value_name = "N", .fallback = "300",
     .most = 86400, .audience = ROUTER,
     .help = "After about this long, ask a client to connect anew, so that new replicas get traffic. Open "
             "requests go on. 0: never."},
    {FLAG("max-arriving-mib", FLAG_COUNT, max_arriving_mib), .value_name = "N", .fallback = "512",
     .least = 80, .most = 1 << 20, .audience = ROUTER,
     .help = "The memory, for each port, of large requests that are arriving or wait to be parsed."},
    {FLAG("max-open-mib", FLAG_COUNT, max_open_mib), .value_name = "N", .fallback = "4096", .least = 16,
     .most = 1 << 20, .audience = ROUTER,
     .help = "The memory of all open requests, and of replies that have not been read."},
    {FLAG("receive-seconds", FLAG_COUNT, receive_seconds), .value_name = "N", .fallback = "120", .least = 1,
     .most = 86400, .audience = ROUTER,
     .help = "How long a request may take to arrive, a connection may idle, and a reply may lie unread."},
    {FLAG("drain-seconds", FLAG_COUNT, drain_seconds), .value_name = "N", .fallback = "120", .most = 86400,
     .audience = ROUTER, .help = "How long open requests may go on after SIGTERM."},
    {FLAG("drain-delay-seconds", FLAG_COUNT, drain_delay_seconds), .value_name = "N", .fallback = "0",
     .most = 3600, .audience = ROUTER,
     .help = "After SIGTERM, fail readiness but take requests for this long, until balancers have noticed."},
    {FLAG("frozen-seconds", FLAG_COUNT, frozen_seconds), .value_name = "N", .fallback = "10", .least = 2,
     .most = 86400, .audience = WORKER,
     .help = "Replace a worker that makes no progress for this long. A step may take longer."},
    {FLAG("weights-dir", FLAG_TEXT, weights_dir), .value_name = "DIR",
     .help = "Allow the calls that load new weights and adapters, from this folder or one below it."},
    {FLAG("spool-dir", FLAG_TEXT, spool_dir), .value_name = "DIR",
     .help = "Allow the call that uploads weights and adapters, and keep them here for restarted workers."},
    {FLAG("max-spool-mib", FLAG_COUNT, max_spool_mib), .value_name = "N", .least = 1, .most = 1 << 24,
     .audience = ROUTER,
     .help = "The most that uploads may take of --spool-dir. Default: nine tenths of its free room."},
    {FLAG("admin-key-file", FLAG_TEXT, admin_key_file), .value_name = "FILE", .audience = ROUTER,
     .help = "Demand one of these keys of the calls that load weights or adapters, or pause."},
    {FLAG("log-format", FLAG_CHOICE, log_format), .value_name = "text|json", .fallback = "text",
     .help = "How the log is written on standard error."},
    {FLAG("logprobs-mode", FLAG_CHOICE, logprobs_mode),
     .value_name = "raw_logprobs|processed_logprobs|raw_logits|processed_logits", .fallback = "raw_logprobs",
     .audience = ROUTER, .help = "What an HTTP request gets if it names no logprobs_mode."},
    {FLAG("enable-return-routed-experts", FLAG_SWITCH, enable_return_routed_experts), .audience = ROUTER,
     .help = "As in vLLM: if the model has experts, HTTP requests get routed_experts without asking."},
    {FLAG("output-format", FLAG_TEXT, output_format), .value_name = "auto|none|NAME|FILE", .fallback = "auto",
     .audience = ROUTER,
     .help = "How the model writes tool calls and reasoning: a built-in format, such as hermes, or a "
             "response_template in JSON. auto goes by the model's folder."},
    {FLAG("split-reasoning", FLAG_SWITCH, split_reasoning), .audience = ROUTER,
     .help =
         "Give every chat's reasoning apart from its text, also for Llama, Mistral, Qwen2 and dense Qwen3."},

    {FLAG("max-context", FLAG_COUNT, max_context), .value_name = "N", .least = 1, .most = 1 << 24,
     .audience = WORKER,
     .help = "The most tokens in a prompt and its output. Default: the model's, if the KV cache holds them."},
    {FLAG("max-sequences", FLAG_COUNT, max_sequences), .value_name = "N", .fallback = "256", .least = 1,
     .most = 4096, .audience = WORKER, .help = "The most sequences that run at once; others wait."},
    {FLAG("max-batch-tokens", FLAG_COUNT, max_batch_tokens), .value_name = "N", .least = 1, .most = 1 << 16,
     .audience = WORKER,
     .help =
         "The most tokens in one step; a longer prompt takes several. Default: 512 on a CPU, 2048 on a GPU."},
    {FLAG("kv-cache-tokens", FLAG_COUNT, kv_cache_tokens), .value_name = "N", .least = 1, .most = 1 << 28,
     .audience = WORKER, .help = "The size of the KV cache. Default: from the device's free memory."},
    {FLAG("kv-cache-type", FLAG_CHOICE, kv_cache_type), .value_name = "auto|f32|f16", .fallback = "auto",
     .audience = WORKER,
     .help = "On a CPU, f16 halves the cache and has its own fingerprint; auto is f32. A GPU has only auto, "
             "which is bf16."},
    {FLAG("state-memory-mib", FLAG_COUNT, state_memory_mib), .value_name = "N", .least = 1, .most = 1 << 20,
     .audience = WORKER,
     .help = "Each worker's memory for the states of recurrent layers, those of the prefix cache included. "
             "Other models ignore it. Default: from the device's free memory."},
    {FLAG("no-prefix-cache", FLAG_SWITCH, no_prefix_cache), .audience = ROUTER,
     .help = "Share no computed prefix between requests."},
    {FLAG("kv-events-endpoint", FLAG_TEXT, kv_events_endpoint), .value_name = "tcp://HOST:PORT",
     .audience = ROUTER,
     .help =
         "Publish what the prefix cache holds, for llm-d. The events reveal prompts. The host * listens."},
    {FLAG("kv-events-replay-endpoint", FLAG_TEXT, kv_events_replay_endpoint), .value_name = "tcp://HOST:PORT",
     .audience = ROUTER, .help = "Listen here for subscribers that have missed events."},
    {FLAG("kv-events-topic", FLAG_TEXT, kv_events_topic), .value_name = "TEXT", .audience = ROUTER,
     .help = "The topic of those events, such as kv@POD_IP:8000@MODEL."},
    {FLAG("plan-ahead", FLAG_CHOICE, plan_ahead), .value_name = "never|auto|always", .fallback = "auto",
     .audience = ROUTER,
     .help = "Send a step without drafts while the last one runs, so that the device does not wait for the "
             "router, but new requests wait a step longer. auto: for short steps of many sequences."},

    {FLAG("part", FLAG_CHOICE, part), .value_name = "both|router|workers", .fallback = "both",
     .audience = FOR_SERVE,
     .help = "Run one part of the server, as in one container of a pod. Give both parts the same flags."},
    {FLAG("link-dir", FLAG_TEXT, link_dir), .value_name = "DIR",
     .help = "A private folder for the sockets between the router and its workers. Required unless one "
             "`lockstep serve` runs both."},
    {FLAG("hosts", FLAG_COUNT, hosts), .value_name = "N", .fallback = "1", .least = 1, .most = MAX_RANKS,
     .help = "Spread the ranks of --tensor-parallel over this many hosts. Give all of them the same flags."},
    {FLAG("host-index", FLAG_COUNT, host_index), .value_name = "N", .fallback = "0", .most = MAX_RANKS - 1,
     .help = "This host's place among --hosts. Host 0 runs the router."},
    {FLAG("leader", FLAG_TEXT, leader), .value_name = "HOST:PORT",
     .help = "Where the other hosts reach host 0."},
    {FLAG("link-key-file", FLAG_TEXT, link_key_file), .value_name = "FILE",
     .help = "The secret that the hosts share, which authenticates and encrypts their link."},
    {FLAG("leader-seconds", FLAG_COUNT, leader_seconds), .value_name = "N", .fallback = "360", .most = 86400,
     .audience = WORKER,
     .help = "How long another host waits for a host 0 that it has lost, before it ends. 0: for ever."},
    {FLAG("rank", FLAG_COUNT, rank), .value_name = "N", .fallback = "0", .most = MAX_RANKS - 1,
     .audience = FOR_WORKER, .help = "This worker's place in the group."},
};

struct flag_table settings_flags(enum settings_audience audience)
{
    return (struct flag_table){rows, COUNT_OF(rows), audience};
}

bool settings_draft_is_model(const struct settings *settings)
{
    const struct span draft = span_of(settings->draft);
    return !span_is(draft, "auto") && !span_is(draft, "none") && !span_is(draft, "ngram") &&
           !span_is(draft, "self");
}

bool settings_takes_new_weights(const struct settings *settings)
{
    return settings->weights_dir || settings->spool_dir;
}

uint32_t settings_adapter_places(const struct settings *settings)
{
    if (settings_takes_new_weights(settings)) return 2 * settings->max_loras;
    return settings->lora_modules.count + (settings->adapter != NULL);
}

const char *settings_dtype(const struct settings *settings)
{
    /* In the order of the flag's choices. */
    static const char *const types[] = {NULL, "bf16", "bf16", "f16", "f16", "f16", "f32", "f32", "f32"};
    return types[settings->dtype];
}

bool settings_parse(enum settings_audience audience, int argc, char **argv, struct settings *settings,
                    struct error *err)
{
    *settings = (struct settings){0};
    struct parsed_flags parsed;
    if (!flags_parse(settings_flags(audience), argc, argv, settings, &parsed, err)) return false;
    if (parsed.help) {
        printf("Usage: %s [FLAGS]\n\n`lockstep serve` starts this program for you. Here, models are "
               "folders.\n\n",
               argv[0]);
        flags_print_help(settings_flags(audience), stdout);
        *err = (struct error){.kind = ERROR_NONE};
        return false;
    }
    log_set_format(settings->log_format);
    if (parsed.operands.count)
        return error_set(err, ERROR_INVALID, "%s: not a flag; see --help", parsed.operands.items[0]);
    if (!settings->link_dir) return error_set(err, ERROR_INVALID, "--link-dir: required");
    if (settings->rank >= settings->tensor_parallel)
        return error_set(err, ERROR_INVALID, "--rank: must be below --tensor-parallel");
    return true;
}
