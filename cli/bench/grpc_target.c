/* Load for Lockstep, as Generate calls. */
#include "cli/bench/target.h"
#include "cli/client/reply.h"
#include "common/clock.h"
#include "common/memory.h"

struct stream {
    struct reply reply;        /* Its owner is this stream. */
    struct timeline *timeline; /* NULL while the stream is free. */
    size_t seen_tokens;
};

struct grpc_target {
    struct target base;
    const struct load *load;
    struct connection *connection;
    struct stream *streams;
};

static void start(struct target *base, const struct bench_request *given, struct timeline *timeline)
{
    const struct grpc_target *target = (struct grpc_target *)base;
    struct stream *stream = target->streams;
    while (stream->timeline) stream++;
    *stream = (struct stream){.reply.owner = stream, .timeline = timeline};

    struct arena *arena = &stream->reply.arena;
    ApiGenerateRequest *request =
        api_generate_request(arena, given->ids ? api_id_prompt(arena, given->ids, given->id_count)
                                               : api_text_prompt(arena, given->text));
    if (target->load->logprobs) request->logprobs = api_logprob_options(arena, target->load->top_logprobs);
    API_SET(request, seed, given->seed);
    API_SET(request->sampling, temperature, target->load->temperature);
    API_SET(request->stopping, max_tokens, target->load->output_tokens);
    request->stopping->ignore_eos = true;
    reply_start_generate(&stream->reply, target->connection, request);
}

static void finish(struct stream *stream)
{
    const ApiUsage *usage = &stream->reply.usage;
    stream->timeline->end_seconds = clock_seconds();
    stream->timeline->prompt_tokens = usage->prompt_tokens;
    stream->timeline->output_tokens = usage->completion_tokens;
    stream->timeline->cached_tokens = usage->cached_prompt_tokens;
    stream->timeline = NULL;
    reply_free(&stream->reply);
}

static bool wait_for_one(struct target *base, struct error *err)
{
    const struct grpc_target *target = (struct grpc_target *)base;
    for (struct reply *reply; reply_advance(target->connection, &reply, err);) {
        struct stream *stream = reply->owner;
        if (reply->token_count > stream->seen_tokens) timeline_add_arrival(stream->timeline, clock_seconds());
        stream->seen_tokens = reply->token_count;
        if (!reply->ended) continue;
        finish(stream);
        return true;
    }
    return false;
}

static bool reset(struct target *base, struct error *err)
{
    (void)err;
    const struct grpc_target *target = (struct grpc_target *)base;
    connection_cancel_calls(target->connection);
    for (uint32_t i = 0; i < target->load->streams; i++) {
        reply_free(&target->streams[i].reply);
        target->streams[i].timeline = NULL;
    }
    return true;
}

static enum reach reach(const struct target *base)
{
    return connection_reach(((const struct grpc_target *)base)->connection);
}

static void destroy(struct target *base)
{
    struct grpc_target *target = (struct grpc_target *)base;
    connection_close(target->connection);
    for (uint32_t i = 0; i < target->load->streams; i++) reply_free(&target->streams[i].reply);
    free(target->streams);
    free(target);
}

struct target *grpc_target_create(const struct client_options *options, const struct load *load,
                                  struct error *err)
{
    struct connection *connection = connection_open(options, err);
    if (!connection) return NULL;
    struct grpc_target *target = NEW(struct grpc_target);
    *target = (struct grpc_target){.base = {start, wait_for_one, reset, reach, destroy},
                                   .load = load,
                                   .connection = connection,
                                   .streams = NEW_ARRAY(struct stream, load->streams)};
    if (connection_pin_current(connection, err)) return &target->base;
    destroy(&target->base);
    return NULL;
}
