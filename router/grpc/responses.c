#include "router/grpc/responses.h"

#include "common/bounds.h"
#include "common/message.h"
#include "router/request/classify.h"
#include "router/request/validate.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "Rows and experts are sent as they lie in memory");

static ProtobufCBinaryData *pieces_of(const struct served_model *model, const uint32_t *ids, size_t count,
                                      struct arena *arena)
{
    ProtobufCBinaryData *pieces = ARENA_ARRAY(arena, ProtobufCBinaryData, count);
    for (size_t i = 0; i < count; i++) pieces[i] = message_bytes(tokenizer_piece(model->tokenizer, ids[i]));
    return pieces;
}

/* What every token of a chunk needs. */
struct builder {
    const struct served_model *model;
    bool pieces;
    struct arena *arena;
    struct chat_time chat_time;
};

static Lockstep__V1__Candidates *candidates_of(const struct builder *builder, struct ids ids, float *values)
{
    if (ids.count == 0) return NULL;
    Lockstep__V1__Candidates *candidates =
        message_create(&lockstep__v1__candidates__descriptor, builder->arena);
    candidates->n_ids = candidates->n_values = ids.count;
    candidates->ids = (uint32_t *)ids.ids;
    candidates->values = values;
    if (builder->pieces) {
        candidates->n_pieces = ids.count;
        candidates->pieces = pieces_of(builder->model, ids.ids, ids.count, builder->arena);
    }
    return candidates;
}

static Lockstep__V1__Logprobs *logprobs_of(const struct builder *builder, const struct chunk_token *token)
{
    const struct report_row *row = token->row;
    const struct report_shape shape = token->shape;
    Lockstep__V1__Logprobs *logprobs = message_create(&lockstep__v1__logprobs__descriptor, builder->arena);
    logprobs->raw = row->raw;
    logprobs->processed = row->processed;
    logprobs->value = row->value;
    logprobs->rank = row->rank;
    logprobs->entropy = row->entropy;
    logprobs->kept = row->kept;
    logprobs->kept_log_mass = row->kept_log_mass;
    logprobs->allowed_log_mass = row->allowed_log_mass;
    logprobs->top =
        candidates_of(builder, (struct ids){report_top_ids(row), shape.top}, report_top_values(row, shape));
    logprobs->selected = candidates_of(builder, (struct ids){token->selected_ids, shape.selected},
                                       report_selected_values(row, shape));
    logprobs->row = message_bytes(
        (struct span){(const char *)report_whole_values(row, shape), shape.whole * sizeof(float)});
    return logprobs;
}

static Lockstep__V1__Token **tokens_of(const struct builder *builder, const struct chunk *chunk)
{
    static const Lockstep__V1__TokenPart parts[] = {
        [PART_NONE] = LOCKSTEP__V1__TOKEN_PART__TOKEN_PART_UNSPECIFIED,
        [PART_ANSWER] = LOCKSTEP__V1__TOKEN_PART__TOKEN_PART_ANSWER,
        [PART_REASONING] = LOCKSTEP__V1__TOKEN_PART__TOKEN_PART_REASONING,
        [PART_UNDECIDED] = LOCKSTEP__V1__TOKEN_PART__TOKEN_PART_UNDECIDED,
    };
    const struct sparsity *sparsity = &builder->model->sparsity;
    const size_t expert_bytes = sizeof(uint16_t) * sparsity->layers * sparsity->top_k;
    Lockstep__V1__Token **tokens = ARENA_ARRAY(builder->arena, Lockstep__V1__Token *, chunk->token_count);
    for (size_t i = 0; i < chunk->token_count; i++) {
        const struct chunk_token *token = &chunk->tokens[i];
        tokens[i] = message_create(&lockstep__v1__token__descriptor, builder->arena);
        tokens[i]->id = token->id;
        tokens[i]->piece = message_bytes(tokenizer_piece(builder->model->tokenizer, token->id));
        tokens[i]->position = token->position;
        tokens[i]->part = parts[token->part];
        if (token->row) tokens[i]->logprobs = logprobs_of(builder, token);
        if (token->experts)
            tokens[i]->routed_experts =
                message_bytes((struct span){(const char *)token->experts, expert_bytes});
    }
    return tokens;
}

static Lockstep__V1__ToolCall **calls_of(const struct chunk *chunk, struct arena *arena)
{
    Lockstep__V1__ToolCall **calls = ARENA_ARRAY(arena, Lockstep__V1__ToolCall *, chunk->call_count);
    for (size_t i = 0; i < chunk->call_count; i++) {
        calls[i] = message_create(&lockstep__v1__tool_call__descriptor, arena);
        calls[i]->id = message_bytes(chunk->calls[i].id);
        calls[i]->name = message_bytes(chunk->calls[i].name);
        calls[i]->arguments_json = message_bytes(chunk->calls[i].arguments_json);
    }
    return calls;
}

static Lockstep__V1__Usage *usage_of(const struct chunk *chunk, struct arena *arena)
{
    if (!chunk->ends_reply) return NULL;
    Lockstep__V1__Usage *usage = message_create(&lockstep__v1__usage__descriptor, arena);
    usage->prompt_tokens = chunk->usage.prompt_tokens;
    usage->completion_tokens = chunk->usage.completion_tokens;
    usage->reasoning_tokens = chunk->usage.reasoning_tokens;
    usage->cached_prompt_tokens = chunk->usage.cached_prompt_tokens;
    usage->drafted_tokens = chunk->usage.drafted_tokens;
    usage->accepted_draft_tokens = chunk->usage.accepted_draft_tokens;
    return usage;
}

/* The two responses have these fields under the same names. */
#define FILL_SHARED_FIELDS(response, builder, chunk, named)                                                  \
    do {                                                                                                     \
        (response)->index = (chunk)->index;                                                                  \
        (response)->prompt_tokens = (response)->tokens = tokens_of(builder, chunk);                          \
        *((chunk)->of_prompt ? &(response)->n_prompt_tokens : &(response)->n_tokens) = (chunk)->token_count; \
        (response)->usage = usage_of(chunk, (builder)->arena);                                               \
        if ((named) && (builder)->chat_time.is_chat)                                                         \
            SET_OPTIONAL(response, time_unix_seconds, (builder)->chat_time.unix_seconds);                    \
        if (named) (response)->fingerprint = message_bytes(span_of(named));                                  \
    } while (0)

static const ProtobufCMessage *score_response(const struct builder *builder, const struct chunk *chunk,
                                              const char *fingerprint)
{
    Lockstep__V1__ScoreResponse *response =
        message_create(&lockstep__v1__score_response__descriptor, builder->arena);
    FILL_SHARED_FIELDS(response, builder, chunk, fingerprint);
    if (chunk->ends_branch) {
        response->total = message_create(&lockstep__v1__score_total__descriptor, builder->arena);
        response->total->logprob = chunk->total_logprob;
        response->total->greedy = chunk->greedy;
    }
    return &response->base;
}

const ProtobufCMessage *chunk_response(const struct served_model *model, const struct request *request,
                                       const struct chunk *chunk, const char *fingerprint,
                                       struct arena *arena)
{
    static const Lockstep__V1__FinishReason reasons[] = {
        [FINISH_NONE] = LOCKSTEP__V1__FINISH_REASON__FINISH_REASON_UNSPECIFIED,
        [FINISH_LENGTH] = LOCKSTEP__V1__FINISH_REASON__FINISH_REASON_LENGTH,
        [FINISH_END_OF_SEQUENCE] = LOCKSTEP__V1__FINISH_REASON__FINISH_REASON_END_OF_SEQUENCE,
        [FINISH_STOP_TOKEN] = LOCKSTEP__V1__FINISH_REASON__FINISH_REASON_STOP_TOKEN,
        [FINISH_STOP_STRING] = LOCKSTEP__V1__FINISH_REASON__FINISH_REASON_STOP_STRING,
        [FINISH_TOOL_CALLS] = LOCKSTEP__V1__FINISH_REASON__FINISH_REASON_TOOL_CALLS,
    };
    const struct builder builder = {model, request->logprobs.pieces, arena, request->chat_time};
    if (request->scoring) return score_response(&builder, chunk, fingerprint);
    Lockstep__V1__GenerateResponse *response =
        message_create(&lockstep__v1__generate_response__descriptor, arena);
    FILL_SHARED_FIELDS(response, &builder, chunk, fingerprint);
    response->text = message_bytes(buffer_span(&chunk->text));
    response->reasoning = message_bytes(buffer_span(&chunk->reasoning));
    response->tool_calls = calls_of(chunk, arena);
    response->n_tool_calls = chunk->call_count;
    response->finish_reason = reasons[chunk->finish_reason];
    if (fingerprint) response->seed = request->seed;
    return &response->base;
}

const ProtobufCMessage *tokenize_response(const struct served_model *model, const struct tokenized *prompt,
                                          bool pieces, struct arena *arena)
{
    Lockstep__V1__TokenizeResponse *response =
        message_create(&lockstep__v1__tokenize_response__descriptor, arena);
    const struct id_list *tokens = &prompt->ids;
    if (prompt->chat_time.is_chat) SET_OPTIONAL(response, time_unix_seconds, prompt->chat_time.unix_seconds);
    response->n_token_ids = tokens->count;
    response->token_ids = tokens->ids;
    if (pieces) {
        response->n_pieces = tokens->count;
        response->pieces = pieces_of(model, tokens->ids, tokens->count, arena);
    }
    return &response->base;
}

static Lockstep__V1__Limits *limits_of(const struct served_model *model, struct arena *arena)
{
    Lockstep__V1__Limits *limits = message_create(&lockstep__v1__limits__descriptor, arena);
    limits->context_tokens = model->context_tokens;
    limits->top_logprobs = most_top_logprobs(model);
    limits->selected_ids = MAX_SELECTED_IDS;
    limits->choices = MAX_CHOICES;
    limits->score_items = MAX_SCORE_ITEMS;
    limits->request_bytes = MAX_REQUEST_BYTES;
    return limits;
}

static Lockstep__V1__Experts *experts_of(const struct sparsity *sparsity, struct arena *arena)
{
    if (sparsity->layers == 0) return NULL;
    Lockstep__V1__Experts *experts = message_create(&lockstep__v1__experts__descriptor, arena);
    experts->count = sparsity->experts;
    experts->top_k = sparsity->top_k;
    experts->all_layers = sparsity->all_layers;
    experts->layers = ARENA_ARRAY(arena, uint32_t, sparsity->all_layers);
    for (uint32_t layer = 0; layer < sparsity->all_layers; layer++)
        if (sparsity_has_layer(sparsity, layer)) experts->layers[experts->n_layers++] = layer;
    return experts;
}

static void list_adapters(const struct served_model *model, Lockstep__V1__GetModelResponse *response,
                          struct arena *arena)
{
    const struct served_adapter *adapters = served_model_list_adapters(model, arena, &response->n_adapters);
    response->adapters = ARENA_ARRAY(arena, Lockstep__V1__Adapter *, response->n_adapters);
    for (size_t i = 0; i < response->n_adapters; i++) {
        Lockstep__V1__Adapter *adapter = message_create(&lockstep__v1__adapter__descriptor, arena);
        adapter->name = message_bytes(span_of(adapters[i].name));
        adapter->fingerprint = message_bytes(span_of(adapters[i].fingerprint.text));
        adapter->rank = adapters[i].rank;
        response->adapters[i] = adapter;
    }
}

static void list_labels(const struct served_model *model, Lockstep__V1__GetModelResponse *response,
                        struct arena *arena)
{
    response->n_labels = model->classifier.labels;
    response->labels = ARENA_ARRAY(arena, ProtobufCBinaryData, response->n_labels);
    for (uint32_t i = 0; i < response->n_labels; i++)
        response->labels[i] = message_bytes(label_name(model, i, arena));
}

const ProtobufCMessage *model_response(const struct served_model *model, struct span name,
                                       struct arena *arena, struct error *err)
{
    struct fingerprint fingerprint;
    if (!served_model_find(model, name, &fingerprint, err)) return NULL;
    Lockstep__V1__GetModelResponse *response =
        message_create(&lockstep__v1__get_model_response__descriptor, arena);
    response->model = message_bytes(name.size ? name : span_of(model->name));
    response->fingerprint = message_bytes(arena_copy(arena, span_of(fingerprint.text)));
    response->vocabulary_size = model->vocabulary_size;
    if (model->has_bos) {
        response->bos_token_id_presence_case =
            LOCKSTEP__V1__GET_MODEL_RESPONSE__BOS_TOKEN_ID_PRESENCE_BOS_TOKEN_ID;
        response->bos_token_id = model->bos_id;
    }
    response->n_eos_token_ids = model->eos_ids.count;
    response->eos_token_ids = model->eos_ids.ids;
    response->limits = limits_of(model, arena);
    response->device = message_bytes(span_of(model->device));
    response->quantize = message_bytes(span_of(model->quantize));
    response->activations = message_bytes(span_of(model->activations));
    response->stored_codes = message_bytes(span_of(model->stored_codes));
    response->output_format = message_bytes(span_of(output_format_name(model->output_format)));
    response->splits_reasoning = model->splits_reasoning;
    response->tensor_parallel = model->ranks;
    response->draft = message_bytes(span_of(model->draft));
    response->experts = experts_of(&model->sparsity, arena);
    response->dtype = message_bytes(span_of(model->dtype));
    response->kv_cache_type = message_bytes(span_of(model->kv_cache_type));
    response->paused = model->paused;
    const int64_t rounded_values = model->rounded_values;
    if (rounded_values >= 0) SET_OPTIONAL(response, rounded_values, (uint64_t)rounded_values);
    list_adapters(model, response, arena);
    list_labels(model, response, arena);
    return &response->base;
}
