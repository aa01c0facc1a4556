#include "router/http/reply_size.h"

#include "common/numbers.h"

/* The shortest spellings that logprobs_json.c has, each with its comma. */
#define BYTES_OF(text) (sizeof(text) - 1)
enum {
    LEAST_ID_BYTES = BYTES_OF("0,"),
    LEAST_COMPLETION_CANDIDATE_BYTES = BYTES_OF("\"a\":0.0,"),
    LEAST_CHAT_CANDIDATE_BYTES = BYTES_OF("{\"token\":\"a\",\"logprob\":0.0,\"bytes\":[0]},"),
    LEAST_ID_CANDIDATE_BYTES = BYTES_OF("{\"token\":\"token_id:0\",\"token_id\":0,\"logprob\":0.0},"),
    LEAST_PROMPT_CANDIDATE_BYTES = BYTES_OF("\"0\":{\"logprob\":0.0,\"rank\":1,\"decoded_token\":\"a\"},"),
    LEAST_NAME_BY_ID_EXCESS_BYTES = BYTES_OF("token_id:0") - BYTES_OF("a"),
};

static uint64_t least_row_bytes(const struct presentation *shown, const struct request *request,
                                struct alternatives wanted, uint64_t candidate_bytes)
{
    if (!wanted.wanted) return 0;
    const uint32_t count = wanted.are_selected ? request->logprobs.shape.selected : wanted.count;
    return MAX(count, 1) * (candidate_bytes + (shown->names_by_id ? LEAST_NAME_BY_ID_EXCESS_BYTES : 0));
}

uint64_t least_prompt_row_bytes(const struct presentation *shown, const struct request *request)
{
    uint64_t row_bytes =
        least_row_bytes(shown, request, shown->prompt_logprobs, LEAST_PROMPT_CANDIDATE_BYTES);
    if (shown->echo)
        row_bytes += least_row_bytes(shown, request, shown->logprobs, LEAST_COMPLETION_CANDIDATE_BYTES);
    return row_bytes * (request->prompt.count - 1);
}

/* Of the tokens from position `first` to before `end`. */
static uint64_t expert_bytes(const struct writer *writer, const struct request *request, uint32_t first,
                             uint32_t end)
{
    first = MAX(first, request->logprobs.routed_start + 1);
    return writer->shown.routed_experts && first < end
               ? experts_json_bytes(&writer->model->sparsity, end - first)
               : 0;
}

uint64_t least_prompt_expert_bytes(const struct writer *writer, const struct request *request)
{
    return expert_bytes(writer, request, 0, request->prompt.count);
}

uint64_t least_output_bytes(const struct writer *writer, const struct request *request)
{
    const struct presentation *shown = &writer->shown;
    const struct stop_rules *stop = &request->stop;
    const bool may_stop = request->ending_ids.count > 0 || stop->string_count > 0;
    const uint64_t candidate_bytes = shown->is_chat     ? LEAST_CHAT_CANDIDATE_BYTES
                                     : shown->is_tokens ? LEAST_ID_CANDIDATE_BYTES
                                                        : LEAST_COMPLETION_CANDIDATE_BYTES;
    const uint64_t row_bytes =
        shown->hides_reasoning ? 0 : least_row_bytes(shown, request, shown->logprobs, candidate_bytes);
    const uint64_t token_bytes = row_bytes + (shows_output_ids(shown) ? LEAST_ID_BYTES : 0);
    const uint32_t tokens = may_stop ? MIN(stop->min_tokens, stop->max_tokens) : stop->max_tokens;
    return token_bytes * tokens +
           expert_bytes(writer, request, request->prompt.count, request->prompt.count + tokens);
}

bool refuse_reply_size(const struct presentation *shown, uint64_t prompt_bytes, struct error *err)
{
    if (shown->stream || prompt_bytes > MAX_HELD_BYTES)
        return error_set(
            err, ERROR_INVALID,
            "the logprobs%s of one prompt would pass the limit of %d MiB; ask for fewer, or use gRPC",
            shown->routed_experts ? " and routed experts" : "", MAX_HELD_BYTES >> 20);
    return error_set(err, ERROR_INVALID,
                     "the reply would pass the limit of %d MiB; stream it, ask for less, or use gRPC",
                     MAX_HELD_BYTES >> 20);
}
