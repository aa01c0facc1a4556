#include "cli/verify/classifier.h"

#include "cli/verify/compare.h"
#include "common/numbers.h"

/* A request has one salt, so every probe is cached under the first one's. */
static const ApiClassifyResponse *classify(struct connection *connection, const struct probe *probes,
                                           uint32_t count, ProtobufCBinaryData salt, struct arena *arena,
                                           struct error *err)
{
    Lockstep__V1__ClassifyRequest *request = API_NEW(arena, classify_request);
    request->model = probes->request->model;
    request->fingerprint = probes->request->fingerprint;
    request->cache_salt = salt;
    request->prompts = ARENA_ARRAY(arena, ApiPrompt *, count);
    for (uint32_t i = 0; i < count; i++) request->prompts[request->n_prompts++] = probes[i].request->prompt;
    const ApiClassifyResponse *response =
        connection_ask(connection, METHOD_CLASSIFY, &request->base, arena, err);
    if (!response || response->n_results == count) return response;
    error_set(err, ERROR_INTERNAL, "the server sent %zu results, not %u", response->n_results, count);
    return NULL;
}

const ApiClassifyResponse **classifier_run_first(struct connection *connection, const struct probe *probes,
                                                 uint32_t count, struct arena *arena, struct error *err)
{
    const ApiClassifyResponse **alone = ARENA_ARRAY(arena, const ApiClassifyResponse *, count);
    for (uint32_t i = 0; i < count; i++) {
        alone[i] = classify(connection, &probes[i], 1, probes->request->cache_salt, arena, err);
        if (!alone[i]) return NULL;
    }
    return alone;
}

static uint32_t group_size(const struct way *way, const struct probe *probes, uint32_t most)
{
    const struct span model = message_span(probes->request->model);
    uint32_t count = 1;
    while (way->together && count < most && span_equal(message_span(probes[count].request->model), model))
        count++;
    return count;
}

static void judge(struct trial *trial, const ApiClassifyResponse *response, const struct probe *probes,
                  const ApiClassifyResponse *const *alone, uint32_t first)
{
    trial->most_at_once = MAX(trial->most_at_once, (uint32_t)response->n_results);
    trial->cached_tokens += response->usage ? response->usage->cached_prompt_tokens : 0;
    for (uint32_t i = 0; i < response->n_results; i++) {
        struct error difference;
        trial->tokens += response->results[i]->prompt_tokens;
        if (!compare_classifications(alone[first + i]->results[0], response->results[i], &trial->numbers,
                                     &difference))
            trial_note_difference(trial, &probes[first + i], first + i, "classified", difference);
    }
}

bool classifier_run(struct trial *trial, struct connection *connection, const struct probe *probes,
                    const ApiClassifyResponse *const *alone, uint32_t count, struct error *err)
{
    struct arena arena = {0};
    bool ok = true;
    for (uint32_t first = 0, size = 0; ok && first < count; first += size) {
        size = group_size(trial->way, &probes[first], count - first);
        const ProtobufCBinaryData salt =
            trial->way->cached ? probes->request->cache_salt : fresh_salt(&arena);
        const ApiClassifyResponse *response = classify(connection, &probes[first], size, salt, &arena, err);
        ok = response || error_prefix(err, "%s", trial->way->name);
        if (response) judge(trial, response, probes, alone, first);
    }
    arena_free(&arena);
    return ok;
}
