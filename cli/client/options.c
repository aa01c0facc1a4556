#include "cli/client/options.h"

#include <sodium.h>

#include "common/bounds.h"
#include "common/numbers.h"

#define FLAG(spelling, kind, field) \
    .name = (spelling), .type = (kind), .offset = offsetof(struct client_options, field)

enum { GENERATING = FOR_GENERATE | FOR_CHAT, MAX_TOKENS = 1 << 24, MAX_STREAMS = 4096 };

static const struct flag rows[] = {
    {FLAG("server", FLAG_TEXT, server), .value_name = "HOST:PORT", .fallback = "127.0.0.1:50051",
     .help = "The gRPC address that `lockstep serve` printed."},
    {FLAG("url", FLAG_TEXT, bench.url), .value_name = "URL", .audience = FOR_BENCH,
     .help = "Use HTTP instead: the address of any OpenAI-compatible server, such as http://127.0.0.1:8000."},
    {FLAG("model", FLAG_TEXT, model), .value_name = "NAME",
     .help = "The model or LoRA adapter to ask for. Default: the server's first."},
    {FLAG("api-key-file", FLAG_TEXT, api_key_file), .value_name = "FILE",
     .help = "Send the API key in this file."},
    {FLAG("tls", FLAG_SWITCH, tls),
     .help = "Use TLS, and trust the system's authorities. The next three imply TLS."},
    {FLAG("tls-ca", FLAG_TEXT, tls_ca), .value_name = "FILE", .help = "Trust only these PEM certificates."},
    {FLAG("tls-cert", FLAG_TEXT, tls_cert), .value_name = "FILE",
     .help = "Show this PEM certificate to a server that demands one."},
    {FLAG("tls-key", FLAG_TEXT, tls_key), .value_name = "FILE", .help = "That certificate's private key."},

    {FLAG("file", FLAG_TEXT, file), .value_name = "FILE", .audience = GENERATING | FOR_SCORE,
     .help = "Read the input from this file; - is standard input."},
    {FLAG("file", FLAG_TEXT, file), .value_name = "FILE", .audience = FOR_BENCH,
     .help = "Send these prompts, once each, instead of random ones: JSON Lines with \"text\"."},
    {FLAG("format", FLAG_CHOICE, score.format), .value_name = "auto|text|jsonl", .fallback = "auto",
     .audience = FOR_SCORE, .help = "What the file holds; auto goes by its name and its first line."},
    {FLAG("prompt", FLAG_TEXT, score.prompt), .value_name = "TEXT", .audience = FOR_SCORE,
     .help = "Text that comes first and is not scored. A line's own \"prompt\" replaces it."},
    {FLAG("system", FLAG_TEXT, generate.system), .value_name = "TEXT", .audience = FOR_CHAT,
     .help = "A system message."},

    {FLAG("max-tokens", FLAG_COUNT, generate.max_tokens), .value_name = "N", .fallback = "256", .least = 1,
     .most = MAX_TOKENS, .audience = GENERATING, .help = "The most tokens to generate."},
    {0}, /* The flags of the request's other fields go here. */
    {FLAG("seed", FLAG_U64, seed), .value_name = "N", .audience = GENERATING,
     .help = "The same seed gives the same output. Default: a random one."},
    {FLAG("resume-seconds", FLAG_COUNT, resume_seconds), .value_name = "N", .fallback = "60", .most = 86400,
     .help = "How long to wait for a server that is lost or busy. The work goes on with the same bits."},

    {FLAG("streams", FLAG_COUNT, score.streams), .value_name = "N", .fallback = "16", .least = 1,
     .most = MAX_STREAMS, .audience = FOR_SCORE, .help = "Requests in flight."},

    {FLAG("requests", FLAG_COUNT, verify.requests), .value_name = "N", .fallback = "4", .least = 2,
     .most = 256, .audience = FOR_VERIFY,
     .help = "Requests in each row of the table; half greedy, half sampled."},
    {FLAG("tokens", FLAG_COUNT, verify.tokens), .value_name = "N", .fallback = "24", .least = 4, .most = 256,
     .audience = FOR_VERIFY, .help = "Tokens that each request generates."},

    {FLAG("streams", FLAG_COUNT, bench.streams), .value_name = "N", .fallback = "1", .least = 1,
     .most = MAX_STREAMS, .audience = FOR_BENCH, .help = "Requests in flight."},
    {FLAG("requests", FLAG_COUNT, bench.requests), .value_name = "N", .least = 1, .most = 1 << 20,
     .audience = FOR_BENCH, .help = "Requests in all. Default: two for each stream, or all of --file."},
    {FLAG("prompt-tokens", FLAG_COUNT, bench.prompt_tokens), .value_name = "N", .fallback = "128", .least = 1,
     .most = MAX_TOKENS, .audience = FOR_BENCH, .help = "The length of each random prompt."},
    {FLAG("output-tokens", FLAG_COUNT, bench.output_tokens), .value_name = "N", .fallback = "128", .least = 1,
     .most = MAX_TOKENS, .audience = FOR_BENCH, .help = "The length of each output."},
    {FLAG("temperature", FLAG_NUMBER, bench.temperature), .value_name = "X", .fallback = "0",
     .audience = FOR_BENCH, .help = "0 always takes the most likely token."},
    {FLAG("seed", FLAG_U64, seed), .value_name = "N", .audience = FOR_VERIFY | FOR_BENCH,
     .help = "The same seed gives the same requests. Default: a random one."},

    {FLAG("top-logprobs", FLAG_COUNT, top_logprobs), .value_name = "N", .most = MAX_TOP_LOGPROBS,
     .audience = GENERATING | FOR_SCORE,
     .help = "List every token with its logprob and the N most likely ones."},
    {FLAG("top-logprobs", FLAG_COUNT, top_logprobs), .value_name = "N", .most = MAX_TOP_LOGPROBS,
     .audience = FOR_BENCH, .help = "Ask for logprobs with N alternatives. Default: no logprobs."},
    {FLAG("json", FLAG_SWITCH, json), .help = "Print each result as one line of JSON."},
};

struct flag_table client_flags(uint32_t audience)
{
    static struct flag all[FLAGS_MAX_ROWS];
    size_t count = 0;
    for (const struct flag *row = rows; row < rows + COUNT_OF(rows); row++) {
        if (row->name)
            all[count++] = *row;
        else
            count += field_flags_list(all + count, FLAGS_MAX_ROWS - COUNT_OF(rows));
    }
    return (struct flag_table){all, count, audience};
}

bool client_flag_given(const struct invocation *invocation, const char *name)
{
    return flags_given(invocation->table, &invocation->parsed, name);
}

uint64_t client_seed(const struct invocation *invocation)
{
    const struct client_options *options = invocation->options;
    return client_flag_given(invocation, "seed") ? options->seed : randombytes_uniform(1000000000);
}
