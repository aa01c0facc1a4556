#include "cli/verify/compare.h"

static bool same_count(const char *field, size_t expected, size_t actual, struct error *err)
{
    return expected == actual ||
           error_set(err, ERROR_INTERNAL, "%s is %zu, not %zu", field, actual, expected);
}

/* The arrays need not be aligned. */
static bool same_floats(const char *field, const void *expected, const void *actual, size_t count,
                        uint64_t *numbers, struct error *err)
{
    for (size_t i = 0; i < count; i++, ++*numbers) {
        union {
            float value;
            uint32_t bits;
        } wanted, got;
        memcpy(&wanted, (const char *)expected + i * sizeof(float), sizeof(float));
        memcpy(&got, (const char *)actual + i * sizeof(float), sizeof(float));
        if (wanted.bits == got.bits) continue;
        error_set(err, ERROR_INTERNAL, "%.9g (0x%08x), not %.9g (0x%08x)", got.value, got.bits, wanted.value,
                  wanted.bits);
        if (count > 1) return error_set(err, ERROR_INTERNAL, "%s[%zu] is %s", field, i, err->message);
        return error_set(err, ERROR_INTERNAL, "%s is %s", field, err->message);
    }
    return true;
}

static bool same_candidates(const char *field, const ApiCandidates *expected, const ApiCandidates *actual,
                            uint64_t *numbers, struct error *err)
{
    if (!expected || !actual)
        return expected == actual || error_set(err, ERROR_INTERNAL, "%s is in one reply only", field);
    bool same = same_count("the number of ids", expected->n_ids, actual->n_ids, err) &&
                same_count("the number of values", expected->n_values, actual->n_values, err);
    for (size_t i = 0; same && i < expected->n_ids; i++)
        same = same_count("an id", expected->ids[i], actual->ids[i], err);
    return (same &&
            same_floats("values", expected->values, actual->values, expected->n_values, numbers, err)) ||
           error_prefix(err, "%s", field);
}

static bool same_logprobs(const ApiLogprobs *expected, const ApiLogprobs *actual, uint64_t *numbers,
                          struct error *err)
{
    return same_floats("raw", &expected->raw, &actual->raw, 1, numbers, err) &&
           same_floats("processed", &expected->processed, &actual->processed, 1, numbers, err) &&
           same_floats("value", &expected->value, &actual->value, 1, numbers, err) &&
           same_floats("entropy", &expected->entropy, &actual->entropy, 1, numbers, err) &&
           same_floats("kept_log_mass", &expected->kept_log_mass, &actual->kept_log_mass, 1, numbers, err) &&
           same_floats("allowed_log_mass", &expected->allowed_log_mass, &actual->allowed_log_mass, 1, numbers,
                       err) &&
           same_count("rank", expected->rank, actual->rank, err) &&
           same_count("kept", expected->kept, actual->kept, err) &&
           same_candidates("top", expected->top, actual->top, numbers, err) &&
           same_candidates("selected", expected->selected, actual->selected, numbers, err) &&
           same_count("the size of row", expected->row.len, actual->row.len, err) &&
           same_floats("row", expected->row.data, actual->row.data, expected->row.len / sizeof(float),
                       numbers, err);
}

bool compare_tokens(const ApiToken *expected, const ApiToken *actual, uint64_t *numbers, struct error *err)
{
    if (!same_count("id", expected->id, actual->id, err) ||
        !same_count("position", expected->position, actual->position, err))
        return false;
    if (!span_equal(message_span(expected->piece), message_span(actual->piece)))
        return error_set(err, ERROR_INTERNAL, "piece differs");
    if (!expected->logprobs || !actual->logprobs)
        return error_set(err, ERROR_INTERNAL, "logprobs are missing");
    return same_logprobs(expected->logprobs, actual->logprobs, numbers, err);
}

bool compare_experts(const ApiToken *expected, const ApiToken *actual, uint64_t *numbers, struct error *err)
{
    if (!same_count("position", expected->position, actual->position, err) ||
        !same_count("the size of routed_experts", expected->routed_experts.len, actual->routed_experts.len,
                    err))
        return false;
    for (size_t i = 0; i < api_expert_count(expected); i++, ++*numbers)
        if (api_expert(expected, i) != api_expert(actual, i))
            return error_set(err, ERROR_INTERNAL, "routed_experts[%zu] is %u, not %u", i,
                             api_expert(actual, i), api_expert(expected, i));
    return true;
}

bool compare_classifications(const ApiClassification *expected, const ApiClassification *actual,
                             uint64_t *numbers, struct error *err)
{
    return same_count("the number of logits", expected->n_logits, actual->n_logits, err) &&
           same_count("the number of probabilities", expected->n_probabilities, actual->n_probabilities,
                      err) &&
           same_floats("logits", expected->logits, actual->logits, expected->n_logits, numbers, err) &&
           same_floats("probabilities", expected->probabilities, actual->probabilities,
                       expected->n_probabilities, numbers, err);
}
