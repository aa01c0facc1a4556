#include "cli/verify/trial.h"

#include "cli/verify/compare.h"
#include "common/memory.h"
#include "common/numbers.h"

struct run {
    struct reply reply;
    size_t skipped_tokens;
    bool streaming;
};

static bool run_alone(struct connection *connection, struct probe *probe, struct error *err)
{
    struct reply *reply = &probe->alone;
    reply_free(reply);
    reply_start_generate(reply, connection, probe->request);
    while (!reply->ended)
        if (!reply_advance(connection, &reply, err)) return false;
    return true;
}

static bool check_routed_count(const struct reply *reply, size_t wanted, struct error *err)
{
    return reply->routed_count == wanted ||
           error_set(err, ERROR_INTERNAL, "the server sent the experts of %zu positions, not %zu",
                     reply->routed_count, wanted);
}

static size_t routed_positions(const struct probe *probe)
{
    const ApiGenerateRequest *request = probe->request;
    if (!request->return_routed_experts) return 0;
    return request->prompt->token_ids->n_ids + probe->alone.token_count - 1 -
           request->routed_experts_prompt_start;
}

bool trial_run_first(struct connection *connection, struct probe *probes, uint32_t count,
                     uint32_t patience_seconds, struct error *err)
{
    for (uint32_t i = 0; i < count; i++) {
        struct patience patience = {.seconds = patience_seconds};
        while (!run_alone(connection, &probes[i], err))
            if (!patience_wait(&patience, connection_reach(connection), err)) return false;
        const struct reply *reply = &probes[i].alone;
        const uint32_t wanted = probes[i].request->stopping->max_tokens;
        const bool may_end = !probes[i].request->stopping->ignore_eos;
        if (may_end ? reply->token_count > wanted : reply->token_count != wanted)
            return error_set(err, ERROR_INTERNAL, "the server sent %zu tokens, not %u", reply->token_count,
                             wanted);
        if (!check_routed_count(reply, routed_positions(&probes[i]), err)) return false;
    }
    return true;
}

static size_t masked_tokens(const struct reply *reply)
{
    size_t count = 0;
    for (size_t i = 0; i < reply->token_count; i++)
        count += reply->tokens[i]->logprobs && reply->tokens[i]->logprobs->allowed_log_mass < 0;
    return count;
}

bool trial_run_constrained(struct connection *connection, struct probe probes[CONSTRAINED_PROBES],
                           uint32_t patience_seconds, bool *applied, struct error *err)
{
    *applied = trial_run_first(connection, probes, CONSTRAINED_PROBES, patience_seconds, err);
    if (!*applied) return err->kind == ERROR_UNSUPPORTED;
    for (size_t i = 0; i < CONSTRAINED_PROBES; i++) /* One token would leave none to resume from. */
        *applied &= masked_tokens(&probes[i].alone) > 0 && probes[i].alone.token_count > 1;
    return true;
}

static bool compare_text(const struct reply *expected, const struct reply *reply, size_t skipped_tokens,
                         struct error *err)
{
    struct span text = buffer_span(&expected->text);
    if (skipped_tokens) text = span_from(text, text.size - MIN(text.size, reply->text.size));
    if (!span_equal(text, buffer_span(&reply->text)))
        return error_set(err, ERROR_INTERNAL, "the text differs");
    return expected->finish_reason == reply->finish_reason ||
           error_set(err, ERROR_INTERNAL, "the finish reason differs");
}

/* A resumed run has only those of its own tokens. */
static bool compare_routing(struct trial *trial, const struct reply *expected, const struct reply *reply,
                            size_t skipped_tokens, struct error *err)
{
    if (expected->routed_count == 0) return true;
    const size_t wanted = skipped_tokens ? reply->token_count : expected->routed_count;
    if (!check_routed_count(reply, wanted, err)) return false;
    const ApiToken *const *tokens = expected->routed + expected->routed_count - wanted;
    for (size_t i = 0; i < wanted; i++)
        if (!compare_experts(tokens[i], reply->routed[i], &trial->numbers, err))
            return error_prefix(err, "position %u", tokens[i]->position - 1);
    return true;
}

static bool compare_run(struct trial *trial, const struct reply *expected, const struct reply *reply,
                        size_t skipped_tokens, struct error *err)
{
    const size_t wanted = expected->token_count - skipped_tokens;
    if (reply->token_count != wanted)
        return error_set(err, ERROR_INTERNAL, "%zu tokens, not %zu", reply->token_count, wanted);
    for (size_t i = 0; i < wanted; i++, trial->tokens++)
        if (!compare_tokens(expected->tokens[skipped_tokens + i], reply->tokens[i], &trial->numbers, err))
            return error_prefix(err, "token %zu", skipped_tokens + i + 1);
    return compare_routing(trial, expected, reply, skipped_tokens, err) &&
           (trial->way->scored || compare_text(expected, reply, skipped_tokens, err));
}

void trial_note_difference(struct trial *trial, const struct probe *probe, uint32_t index, const char *kind,
                           struct error difference)
{
    if (trial->difference.kind != ERROR_NONE) return;
    const struct span model = message_span(probe->request->model);
    error_prefix(&difference, "request %u (%s%s%s%.*s)", index + 1, kind,
                 probe->request->constraint ? ", constrained" : "", model.size ? ", of " : "",
                 SPAN_EXCERPT(model));
    trial->difference = difference;
}

void trial_judge(struct trial *trial, const struct probe *probe, uint32_t index, const struct reply *reply,
                 size_t skipped_tokens)
{
    trial->cached_tokens += reply->usage.cached_prompt_tokens;
    trial->drafted_tokens += reply->usage.drafted_tokens;
    trial->accepted_tokens += reply->usage.accepted_draft_tokens;
    trial->masked_tokens += masked_tokens(reply);
    struct error difference;
    if (!compare_run(trial, &probe->alone, reply, skipped_tokens, &difference))
        trial_note_difference(trial, probe, index,
                              probe->request->sampling->temperature > 0 ? "sampled" : "greedy", difference);
}

static bool wait_for_runs(struct trial *trial, struct connection *connection, uint32_t count,
                          struct error *err)
{
    for (uint32_t at_once = 0; count > 0;) {
        struct reply *reply;
        if (!reply_advance(connection, &reply, err)) return false;
        struct run *run = reply->owner;
        const bool streaming = reply->token_count > 0 && !reply->complete;
        at_once += streaming - run->streaming;
        run->streaming = streaming;
        trial->most_at_once = MAX(trial->most_at_once, at_once);
        count -= reply->ended;
    }
    return true;
}

/* Sends `count` probes at once, from `first` on. */
static bool run_group(struct trial *trial, struct connection *connection, struct probe *probes,
                      uint32_t first, uint32_t count, struct error *err)
{
    struct run *runs = NEW_ARRAY(struct run, count);
    for (uint32_t i = 0; i < count; i++) {
        runs[i].reply.owner = &runs[i];
        probe_start(&probes[first + i], trial->way, connection, &runs[i].reply, &runs[i].skipped_tokens);
    }
    trial->most_at_once = 0;
    const bool ok = wait_for_runs(trial, connection, count, err);
    connection_cancel_calls(connection);
    for (uint32_t i = 0; i < count; i++) {
        if (ok) trial_judge(trial, &probes[first + i], first + i, &runs[i].reply, runs[i].skipped_tokens);
        reply_free(&runs[i].reply);
    }
    free(runs);
    return ok;
}

bool trial_run(struct trial *trial, struct connection *connection, struct probe *probes, uint32_t count,
               uint32_t patience_seconds, struct error *err)
{
    const uint32_t group = trial->way->together ? count : 1;
    for (uint32_t first = 0; first < count; first += group) {
        struct patience patience = {.seconds = patience_seconds};
        while (!run_group(trial, connection, probes, first, group, err))
            if (!patience_wait(&patience, connection_reach(connection), err))
                return error_prefix(err, "%s", trial->way->name);
    }
    return true;
}

static bool drafted_as_meant(const struct trial *trial)
{
    switch (trial->way->drafting) {
    case DRAFT_NOTHING: break;
    case DRAFT_BY_SERVER: return trial->drafted_tokens > 0;
    case DRAFT_RIGHT: return trial->accepted_tokens > 0;
    case DRAFT_PARTLY_WRONG:
        return trial->accepted_tokens > 0 && trial->accepted_tokens < trial->drafted_tokens;
    }
    return true;
}

bool trial_was_exercised(const struct trial *trial)
{
    const struct way *way = trial->way;
    return (!way->together || trial->most_at_once > 1) &&
           (!way->cached || trial->cached_tokens > trial->shallow_hit_tokens) &&
           (way->prelude != PRELUDE_NEIGHBOUR || trial->prompt_chunks > 1) && drafted_as_meant(trial);
}
