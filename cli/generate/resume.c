#include "cli/generate/resume.h"

static bool run_call(const struct resumable *stream, struct reply *reply, struct error *err)
{
    ApiGenerateRequest request = stream->request;
    if (reply->fingerprint.size) {
        request.fingerprint = message_bytes(reply->fingerprint);
        API_SET(&request, seed, reply->seed);
        request.resume_token_ids = reply_ids(reply);
        request.n_resume_token_ids = reply->token_count;
    }
    reply_start_generate(reply, stream->connection, &request);
    while (!reply->ended) {
        /* With the finish reason in hand, only the usage is lost. */
        if (!reply_advance(stream->connection, &reply, err)) return reply->finish_reason != 0;
        stream->on_growth(stream->context, reply);
    }
    return true;
}

bool resumable_generate(const struct resumable *stream, struct reply *reply, struct error *err)
{
    struct patience patience = {.seconds = stream->patience_seconds};
    for (size_t tokens_before = 0; !run_call(stream, reply, err); tokens_before = reply->token_count) {
        if (reply->token_count > tokens_before) patience.waiting = false;
        if (patience_wait(&patience, connection_reach(stream->connection), err)) continue;
        const bool broke_off =
            reply->fingerprint.size && (err->kind == ERROR_PRECONDITION || err->kind == ERROR_UNAVAILABLE);
        return broke_off ? error_prefix(err, "cannot resume the stream after %zu tokens", reply->token_count)
                         : false;
    }
    return true;
}
