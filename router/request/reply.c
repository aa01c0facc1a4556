#include "router/request/reply.h"

#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "common/prefetch.h"
#include "router/request/parsed_choice.h"

/* A chunk becomes one message, which must stay under gRPC's 4 MiB. Only its last token can pass this. */
enum { FULL_CHUNK_WIRE_BYTES = 512 << 10 };

/* What a step reports at most, with default flags. */
enum { USUAL_STEP_ROWS = 2048, USUAL_STEP_BYTES = 10 << 20 };

struct branch_reply {
    uint32_t token_count;
    uint32_t unsettled_count; /* The last of those tokens, which are in no chunk yet. */
    const uint32_t *unsettled_rows;
    double total_logprob;
    bool all_greedy;
    struct choice_text *text; /* Of a choice that has begun. */
    struct chunk_queue held;  /* With best_of, until all choices have ended. */
};

struct reply {
    const struct request *request;
    const struct served_model *model;
    struct branch_reply *branches;
    struct parsed_choice **parsed; /* NULL, or one for each branch. */
    uint32_t open_branches, unsettled_branches, prompt_position;
    enum finish_reason finished_at_start;
    struct chunk_queue ready;
    struct usage usage;
    bool ended;
};

static bool holds_choices_back(const struct request *request)
{
    return request->returned_count < request->branch_count;
}

/* Of the widest row: a scored item may select other ids for each token. */
static uint64_t token_bytes(const struct request *request)
{
    struct report_shape shape = request->logprobs.shape;
    for (uint32_t i = 0; i < request->branch_count; i++) {
        const struct branch *branch = &request->branches[i];
        for (uint32_t j = 0; branch->selected_ids && j < branch->known.count; j++)
            shape.selected = MAX(shape.selected, branch->selected_ids[j].count);
    }
    return sizeof(struct chunk_token) + report_words(shape) * sizeof(uint32_t);
}

uint64_t reply_bytes_bound(const struct request *request)
{
    const struct logprob_options *options = &request->logprobs;
    uint64_t tokens = request->prompt.count - options->numbers_from;
    for (uint32_t i = 0; i < request->branch_count; i++)
        tokens += request->scoring ? request->branches[i].known.count : request->stop.max_tokens;
    const uint64_t expert_bytes = sizeof(struct chunk_token) + options->shape.routed * sizeof(uint32_t);
    return tokens * token_bytes(request) + (options->numbers_from - options->prompt_from) * expert_bytes;
}

size_t reply_memory_bound(const struct request *request)
{
    /* A full stream, and two steps: the next is under way by the time that the stream is found full. */
    const uint64_t step_bytes = USUAL_STEP_ROWS * token_bytes(request);
    const uint64_t waiting = FULL_STREAM_BYTES + 2 * MIN(step_bytes, USUAL_STEP_BYTES);
    const uint64_t whole = reply_bytes_bound(request);
    return request_bytes(request) + (holds_choices_back(request) ? whole : MIN(whole, waiting));
}

/* The queue's last chunk if it can take another token of this prompt or branch, or else a new one. */
static struct chunk *open_chunk(struct chunk_queue *queue, bool of_prompt, uint32_t index)
{
    struct chunk *chunk = queue->last;
    if (chunk && chunk->of_prompt == of_prompt && chunk->index == index &&
        chunk->wire_bytes < FULL_CHUNK_WIRE_BYTES)
        return chunk;
    chunk = NEW(struct chunk);
    chunk->of_prompt = of_prompt;
    chunk->index = index;
    chunk_queue_push(queue, chunk);
    return chunk;
}

static struct chunk_token *add_token(struct reply *reply, struct chunk *chunk, uint32_t id, uint32_t position)
{
    RESERVE(chunk->tokens, chunk->token_capacity, chunk->token_count + 1);
    struct chunk_token *token = &chunk->tokens[chunk->token_count++];
    *token = (struct chunk_token){.id = id, .position = position};
    /* The piece, and its text, in which one byte can become three. */
    chunk->wire_bytes += 32 + 4 * reply->model->longest_piece_bytes;
    return token;
}

static const void *keep_words(struct chunk *chunk, const void *words, uint32_t count)
{
    const size_t bytes = count * sizeof(uint32_t);
    chunk->wire_bytes += bytes;
    return memcpy(arena_allocate(&chunk->arena, bytes, 1), words, bytes);
}

static void attach_row(struct reply *reply, struct chunk *chunk, struct chunk_token *token, uint32_t number,
                       const struct report_row *row)
{
    const struct logprob_options *options = &reply->request->logprobs;
    if (!options->wanted && !options->shape.routed) return;
    const struct ids selected = request_selected_ids(reply->request, number, token->position);
    const bool has_numbers = token->position >= options->numbers_from;
    struct report_shape shape = {0};
    if (has_numbers)
        shape = (struct report_shape){options->shape.top, selected.count, options->shape.whole, .routed = 0};
    if (options->shape.routed && token->position > options->routed_start)
        token->experts = keep_words(chunk, report_routed_experts(row, shape), options->shape.routed);
    if (!options->wanted || !has_numbers) return;
    token->shape = shape;
    token->selected_ids = selected.ids;
    token->row = keep_words(chunk, row, report_words(shape));
    const size_t candidate_bytes = 8 + (options->pieces ? reply->model->longest_piece_bytes : 0);
    chunk->wire_bytes += 2 * sizeof *row + (shape.top + selected.count) * candidate_bytes;
}

/* Adds what a choice's token releases to the chunk. */
static enum finish_reason add_text(struct reply *reply, uint32_t number, struct chunk_token *token,
                                   struct chunk *chunk)
{
    struct choice_text *text = reply->branches[number].text;
    token->text_offset = text->characters;
    if (reply->parsed) return parsed_choice_add(reply->parsed[number], text, token, chunk);
    return choice_text_add(text, &reply->request->stop, token->id, reply->model->token_texts[token->id],
                           &chunk->text);
}

/* Takes the tokens of an earlier stream, and drops what they released there. */
static enum finish_reason resume_choice(struct reply *reply, uint32_t number)
{
    const struct ids known = reply->request->branches[number].known;
    enum finish_reason reason = reply->request->stop.max_tokens == 0 ? FINISH_LENGTH : FINISH_NONE;
    struct chunk *sent = known.count > 0 ? NEW(struct chunk) : NULL;
    for (uint32_t i = 0; i < known.count; i++)
        reason = add_text(reply, number, &(struct chunk_token){.id = known.ids[i]}, sent);
    chunk_destroy(sent);
    return reason;
}

struct reply *reply_create(const struct request *request, const struct served_model *model)
{
    struct reply *reply = NEW(struct reply);
    *reply = (struct reply){
        .request = request,
        .model = model,
        .branches = NEW_ARRAY(struct branch_reply, request->branch_count),
        .open_branches = request->branch_count,
        .prompt_position = request->logprobs.prompt_from,
        .usage.prompt_tokens = request->prompt.count,
    };
    if (request->parses_output) {
        reply->parsed = NEW_ARRAY(struct parsed_choice *, request->branch_count);
        parsed_choices_create(request, model, reply->parsed);
    }
    for (uint32_t i = 0; i < request->branch_count; i++) {
        struct branch_reply *branch = &reply->branches[i];
        branch->all_greedy = true;
        if (request->scoring) continue;
        branch->text = NEW(struct choice_text);
        reply->finished_at_start = resume_choice(reply, i);
        branch->token_count = branch->text->token_count;
        reply->usage.completion_tokens += branch->token_count;
    }
    if (reply->prompt_position == 0) /* Nothing predicts it, so no row will come. */
        add_token(reply, open_chunk(&reply->ready, true, 0), request->prompt.ids[0],
                  reply->prompt_position++);
    return reply;
}

void reply_destroy(struct reply *reply)
{
    for (uint32_t i = 0; i < reply->request->branch_count; i++) {
        struct branch_reply *branch = &reply->branches[i];
        if (branch->text) choice_text_free(branch->text);
        free(branch->text);
        if (reply->parsed) parsed_choice_destroy(reply->parsed[i]);
        chunk_queue_clear(&branch->held);
    }
    chunk_queue_clear(&reply->ready);
    free(reply->parsed);
    free(reply->branches);
    free(reply);
}

void reply_prefetch(const struct reply *reply, uint32_t number)
{
    const struct request *request = reply->request;
    prefetch(reply, sizeof *reply);
    if (number >= request->branch_count) return;
    prefetch(&reply->branches[number], sizeof *reply->branches);
    prefetch(&request->branches[number], sizeof *request->branches);
    prefetch(request->stop.eos_ids.ids, request->stop.eos_ids.count * sizeof(uint32_t));
}

bool reply_needs_output(const struct reply *reply)
{
    return reply->request->branch_count > 0 && reply->finished_at_start == FINISH_NONE;
}

uint32_t reply_prompt_position(const struct reply *reply)
{
    return reply->prompt_position;
}

uint32_t reply_output_count(const struct reply *reply, uint32_t number)
{
    return reply->branches[number].token_count;
}

void reply_add_prompt_row(struct reply *reply, const struct report_row *row)
{
    CHECK(reply->prompt_position < reply->request->prompt.count);
    struct chunk *chunk = open_chunk(&reply->ready, true, 0);
    const uint32_t position = reply->prompt_position++;
    attach_row(reply, chunk, add_token(reply, chunk, reply->request->prompt.ids[position], position), 0, row);
}

/* The held choice with the highest mean raw logprob; the first of equals. */
static struct branch_reply *best_held_choice(struct reply *reply)
{
    struct branch_reply *best = NULL;
    for (uint32_t i = 0; i < reply->request->branch_count; i++) {
        struct branch_reply *branch = &reply->branches[i];
        if (!branch->held.first) continue;
        if (!best || branch->total_logprob / branch->token_count > best->total_logprob / best->token_count)
            best = branch;
    }
    CHECK(best != NULL);
    return best;
}

static void release_best_choices(struct reply *reply)
{
    for (uint32_t i = 0; i < reply->request->returned_count; i++) {
        struct chunk_queue *held = &best_held_choice(reply)->held;
        while (held->first) chunk_queue_push(&reply->ready, chunk_queue_pop(held));
    }
}

static void end_reply(struct reply *reply)
{
    struct chunk *last = reply->ready.last ? reply->ready.last : open_chunk(&reply->ready, true, 0);
    for (uint32_t i = 0; reply->parsed && i < reply->request->branch_count; i++)
        reply->usage.reasoning_tokens += parsed_choice_reasoning_tokens(reply->parsed[i]);
    last->ends_reply = true;
    last->usage = reply->usage;
    reply->ended = true;
}

static void end_branch(struct reply *reply, const struct branch_reply *branch, struct chunk *chunk)
{
    chunk->ends_branch = true;
    chunk->total_logprob = branch->total_logprob;
    chunk->greedy = branch->all_greedy;
    if (--reply->open_branches > 0) return;
    if (holds_choices_back(reply->request)) release_best_choices(reply);
    end_reply(reply);
}

/* Puts the branch's token at `offset` into a chunk. Returns whether that ends the branch. */
static bool settle_row(struct reply *reply, uint32_t number, uint32_t offset, const struct report_row *row)
{
    const struct request *request = reply->request;
    struct branch_reply *branch = &reply->branches[number];
    struct chunk_queue *queue = holds_choices_back(request) ? &branch->held : &reply->ready;
    struct chunk *chunk = open_chunk(queue, false, request->branches[number].index);
    struct chunk_token *token = add_token(reply, chunk, row->token, request->prompt.count + offset);
    attach_row(reply, chunk, token, number, row);
    if (request->logprobs.mode != REPORT_TOKEN_ONLY) {
        branch->total_logprob += row->raw;
        branch->all_greedy &= row->rank == 1;
    }

    bool ends = offset + 1 == request->branches[number].known.count;
    if (!request->scoring) {
        chunk->finish_reason = add_text(reply, number, token, chunk);
        ends = chunk->finish_reason != FINISH_NONE;
    }
    token->released = (struct released){(uint32_t)chunk->text.size, (uint32_t)chunk->reasoning.size,
                                        (uint32_t)chunk->call_count};
    if (ends) end_branch(reply, branch, chunk);
    return ends;
}

/* Only the last row can end the branch, and only the rows of a choice, which have one size, come in runs. */
static bool settle_branch(struct reply *reply, uint32_t number)
{
    struct branch_reply *branch = &reply->branches[number];
    bool ends = false;
    for (const uint32_t *row = branch->unsettled_rows; branch->unsettled_count > 0;
         branch->unsettled_count--) {
        CHECK(!ends);
        ends = settle_row(reply, number, branch->token_count - branch->unsettled_count,
                          (const struct report_row *)row);
        if (branch->unsettled_count > 1) row += report_words(reply->request->logprobs.shape);
    }
    reply->unsettled_branches--;
    return ends;
}

bool reply_add_row(struct reply *reply, uint32_t number, const struct report_row *row)
{
    const struct request *request = reply->request;
    struct branch_reply *branch = &reply->branches[number];
    if (branch->unsettled_count++ == 0) {
        branch->unsettled_rows = (const uint32_t *)row;
        reply->unsettled_branches++;
    }
    branch->token_count++;
    reply->usage.completion_tokens++;
    const bool may_end = request->scoring || choice_may_end(&request->stop, branch->token_count, row->token,
                                                            reply->model->token_texts);
    return may_end && settle_branch(reply, number);
}

void reply_settle(struct reply *reply)
{
    for (uint32_t number = 0; reply->unsettled_branches > 0; number++)
        if (reply->branches[number].unsettled_count > 0) CHECK(!settle_branch(reply, number));
}

void reply_end_without_output(struct reply *reply)
{
    for (uint32_t i = 0; i < reply->request->returned_count; i++) {
        struct chunk *chunk = open_chunk(&reply->ready, false, reply->request->branches[i].index);
        chunk->ends_branch = true;
        chunk->finish_reason = reply->finished_at_start;
    }
    end_reply(reply);
}

bool reply_ended(const struct reply *reply)
{
    return reply->ended;
}

struct usage *reply_usage(struct reply *reply)
{
    return &reply->usage;
}

struct chunk_queue reply_take(struct reply *reply)
{
    CHECK(reply->unsettled_branches == 0);
    const struct chunk_queue ready = reply->ready;
    reply->ready = (struct chunk_queue){0};
    return ready;
}
