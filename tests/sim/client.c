#include "tests/sim/client.h"

#include <check.h>

#include "common/message.h"
#include "common/numbers.h"
#include "router/request/validate.h"

const struct served_model *fake_model(void)
{
    static const char letters[FAKE_VOCABULARY] = "?abcdefghijklmnopqrstuvw";
    static struct token_text texts[FAKE_VOCABULARY];
    static uint32_t eos_id = FAKE_EOS_ID;
    static struct served_model model = {
        .name = "fake",
        .token_texts = texts,
        .longest_piece_bytes = 1,
        .vocabulary_size = FAKE_VOCABULARY,
        .context_tokens = FAKE_CONTEXT,
        .eos_ids = {&eos_id, 1},
    };
    for (size_t id = 1; id < FAKE_VOCABULARY; id++) texts[id].piece = (struct span){letters + id, 1};
    if (!model.output_format)
        model.output_format = output_format_load("none", NULL, NULL, NULL, &(struct error){0});
    return &model;
}

#define CREATE(type, arena) message_create(&lockstep__v1__##type##__descriptor, arena)

/* The first `shared` ids come from text number `text`, and the others are random. None ends an output. */
static Lockstep__V1__TokenIds *make_ids(struct random *random, uint32_t count, uint32_t text, uint32_t shared,
                                        struct arena *arena)
{
    Lockstep__V1__TokenIds *list = CREATE(token_ids, arena);
    list->n_ids = count;
    list->ids = ARENA_ARRAY(arena, uint32_t, count);
    for (uint32_t i = 0; i < count; i++)
        list->ids[i] = i < shared ? (uint32_t)(mix(text, i) % 5) + 1 : random_between(random, 1, 5);
    return list;
}

static Lockstep__V1__Prompt *make_prompt(Lockstep__V1__TokenIds *ids, struct arena *arena)
{
    Lockstep__V1__Prompt *prompt = CREATE(prompt, arena);
    prompt->kind_case = LOCKSTEP__V1__PROMPT__KIND_TOKEN_IDS;
    prompt->token_ids = ids;
    return prompt;
}

static Lockstep__V1__Continuation *random_continuation(struct random *random, uint32_t most,
                                                       struct arena *arena)
{
    Lockstep__V1__Continuation *continuation = CREATE(continuation, arena);
    continuation->kind_case = LOCKSTEP__V1__CONTINUATION__KIND_TOKEN_IDS;
    continuation->token_ids = make_ids(random, random_between(random, 1, most), 0, 0, arena);
    return continuation;
}

static Lockstep__V1__LogprobOptions *random_logprobs(struct random *random, uint32_t prompt_tokens,
                                                     struct arena *arena)
{
    Lockstep__V1__LogprobOptions *options = CREATE(logprob_options, arena);
    options->top = random_between(random, 0, 3);
    options->n_selected_ids = random_between(random, 0, 2);
    options->selected_ids = make_ids(random, 2, 0, 0, arena)->ids;
    if (one_in(random, 3)) SET_OPTIONAL(options, prompt_from, random_between(random, 0, prompt_tokens));
    return options;
}

static Lockstep__V1__ScoreItem *random_item(struct random *random, uint32_t room, struct arena *arena)
{
    Lockstep__V1__ScoreItem *item = CREATE(score_item, arena);
    item->continuation = random_continuation(random, MIN(room, 30), arena);
    item->n_selected_ids = one_in(random, 3) ? item->continuation->token_ids->n_ids : 0;
    item->selected_ids = ARENA_ARRAY(arena, Lockstep__V1__TokenIds *, item->n_selected_ids);
    for (size_t i = 0; i < item->n_selected_ids; i++)
        item->selected_ids[i] = make_ids(random, random_between(random, 0, 4), 0, 0, arena);
    return item;
}

static struct request *random_score(struct random *random, Lockstep__V1__Prompt *prompt, struct arena *arena,
                                    struct error *err)
{
    const uint32_t prompt_tokens = (uint32_t)prompt->token_ids->n_ids;
    Lockstep__V1__ScoreRequest *message = CREATE(score_request, arena);
    message->prompt = prompt;
    message->logprobs = random_logprobs(random, prompt_tokens, arena);
    message->logprobs->row = one_in(random, 4);
    message->n_items = random_between(random, !message->logprobs->prompt_from_presence_case, MOST_BRANCHES);
    message->items = ARENA_ARRAY(arena, Lockstep__V1__ScoreItem *, message->n_items);
    for (size_t i = 0; i < message->n_items; i++)
        message->items[i] = random_item(random, FAKE_CONTEXT - prompt_tokens, arena);
    return validate_score(fake_model(), message, err);
}

static Lockstep__V1__GenerateRequest *generate_message(Lockstep__V1__Prompt *prompt, uint64_t seed,
                                                       uint32_t max_tokens, struct arena *arena)
{
    Lockstep__V1__GenerateRequest *message = CREATE(generate_request, arena);
    message->prompt = prompt;
    message->stopping = CREATE(stopping, arena);
    SET_OPTIONAL(message, seed, seed);
    SET_OPTIONAL(message->stopping, max_tokens, max_tokens);
    return message;
}

static struct request *random_generate(struct random *random, Lockstep__V1__Prompt *prompt,
                                       struct arena *arena, struct error *err)
{
    static ProtobufCBinaryData stop_string = {3, (uint8_t *)"cda"};
    const uint32_t prompt_tokens = (uint32_t)prompt->token_ids->n_ids;
    Lockstep__V1__GenerateRequest *message =
        generate_message(prompt, random_between(random, 1, 4), random_between(random, 0, 60), arena);
    message->stopping->ignore_eos = one_in(random, 2);
    message->stopping->strings = &stop_string;
    message->stopping->n_strings = one_in(random, 2);
    if (!one_in(random, 4)) message->logprobs = random_logprobs(random, prompt_tokens, arena);
    if (one_in(random, 3)) message->n = random_between(random, 1, MOST_BRANCHES);
    if (one_in(random, 6)) message->best_of = MOST_BRANCHES;
    if (one_in(random, 3)) SET_OPTIONAL(message, max_draft_tokens, random_between(random, 0, 4));
    if (one_in(random, 4)) message->prediction = random_continuation(random, 40, arena);
    if (one_in(random, 4)) message->cache_salt = message_bytes(span_of("salt"));
    if (message->n + message->best_of == 0 && message->stopping->max_tokens > 0 && one_in(random, 4)) {
        message->n_resume_token_ids = 1;
        message->resume_token_ids = make_ids(random, 1, 0, 0, arena)->ids;
    }
    message->sampling = CREATE(sampling, arena);
    message->sampling->allowed_token_ids = make_ids(random, 3, 0, 0, arena)->ids;
    message->sampling->n_allowed_token_ids = one_in(random, 5) ? 3 : 0;
    return validate_generate(fake_model(), message, err);
}

static void ask_for_routed_experts(struct request *request, struct random *random)
{
    struct logprob_options *options = &request->logprobs;
    options->shape.routed = FAKE_ROUTED_WORDS;
    const bool resumes = !request->scoring && request->branches[0].known.count > 0;
    if (resumes || options->prompt_from == 0) return;
    options->numbers_from = options->prompt_from;
    options->prompt_from = random_between(random, 1, options->prompt_from);
}

struct request *random_request(struct random *random)
{
    struct arena arena = {0};
    struct error err;
    const uint32_t count = random_between(random, 1, FAKE_CONTEXT - 1), text = random_between(random, 0, 1);
    Lockstep__V1__Prompt *prompt =
        make_prompt(make_ids(random, count, text, random_between(random, 0, 2 * count), &arena), &arena);
    struct request *request =
        (one_in(random, 3) ? random_score : random_generate)(random, prompt, &arena, &err);
    if (!request) ck_abort_msg("%s", err.message);
    if (request->logprobs.wanted && one_in(random, 5)) ask_for_routed_experts(request, random);
    request->chat_time.is_chat = one_in(random, 2);
    request->generation_prompt_tokens = random_between(random, 0, 20);
    arena_free(&arena);
    return request;
}

struct request *request_on_text(uint64_t seed, uint32_t shared_tokens, uint32_t prompt_tokens,
                                uint32_t max_tokens, uint32_t choices)
{
    struct arena arena = {0};
    struct error err;
    Lockstep__V1__Prompt *prompt = make_prompt(
        make_ids(&(struct random){.seed = seed}, prompt_tokens, 0, shared_tokens, &arena), &arena);
    Lockstep__V1__GenerateRequest *message = generate_message(prompt, seed, max_tokens, &arena);
    message->stopping->ignore_eos = true;
    message->n = choices;
    struct request *request = validate_generate(fake_model(), message, &err);
    if (!request) ck_abort_msg("%s", err.message);
    arena_free(&arena);
    return request;
}

struct request *plain_request(uint64_t seed, uint32_t prompt_tokens, uint32_t max_tokens, uint32_t choices)
{
    return request_on_text(seed, prompt_tokens, prompt_tokens, max_tokens, choices);
}

struct request *forking_request(uint64_t seed, uint32_t shared_tokens, uint32_t prompt_tokens,
                                uint32_t max_tokens)
{
    return request_on_text(seed, shared_tokens, prompt_tokens, max_tokens, 1);
}

struct request *scoring_request(uint64_t seed, uint32_t prompt_tokens)
{
    struct arena arena = {0};
    struct error err;
    Lockstep__V1__ScoreRequest *message = CREATE(score_request, &arena);
    message->prompt =
        make_prompt(make_ids(&(struct random){.seed = seed}, prompt_tokens, 0, 0, &arena), &arena);
    message->logprobs = CREATE(logprob_options, &arena);
    message->logprobs->row = true;
    SET_OPTIONAL(message->logprobs, prompt_from, 0);
    struct request *request = validate_score(fake_model(), message, &err);
    if (!request) ck_abort_msg("%s", err.message);
    arena_free(&arena);
    return request;
}

struct request *from_caller(struct request *request, uint64_t caller, uint32_t weight)
{
    request_set_origin(request, &(struct origin){.arrived_seconds = request->origin.arrived_seconds,
                                                 .caller = {.id = caller, .weight = weight}});
    return request;
}

static void fit_to_grammar(const struct request *request, struct ids known, struct random *random)
{
    uint32_t *ids = (uint32_t *)known.ids, state = 0;
    for (uint32_t i = 0; i < known.count && state != STATE_OUTSIDE; i++) {
        const uint32_t mask = fake_grammar_mask(request->grammar, state);
        const bool strays = request->scoring && one_in(random, 20);
        do ids[i] = random_between(random, !request->scoring, FAKE_VOCABULARY - 1);
        while (mask && !strays && !(mask >> ids[i] & 1));
        state = fake_grammar_next(request->grammar, state, ids[i]);
    }
}

struct request *constrained(struct request *request, uint32_t grammar, struct random *random)
{
    request->grammar = fake_grammar(grammar);
    request->allowed_mask = (struct ids){0};
    request->ending_ids = request->stop.eos_ids = (struct ids){fake_model()->eos_ids.ids, 1};
    for (uint32_t i = 0; i < request->branch_count; i++)
        fit_to_grammar(request, request->branches[i].known, random);
    return request;
}

static void create_job(struct client *client, struct request *request, bool look_up)
{
    static double last_arrival_seconds;
    *client = (struct client){.request = request, .job = job_create(request, fake_model(), look_up)};
    if (request->origin.arrived_seconds == 0) client->job->arrived_seconds = --last_arrival_seconds;
    client->job->owner = client;
    const struct ids resumed =
        request->grammar && !request->scoring ? request->branches[0].known : (struct ids){0};
    for (uint32_t i = 0; i < resumed.count; i++)
        client->states[0] = fake_grammar_next(request->grammar, client->states[0], resumed.ids[i]);
}

void client_start(struct client *client, struct request *request, struct scheduler *scheduler, bool look_up)
{
    create_job(client, request, look_up);
    scheduler_add(scheduler, client->job);
}

void client_start_at_gate(struct client *client, struct request *request, struct gate *gate, bool look_up)
{
    create_job(client, request, look_up);
    client->gate = gate;
    gate_add_job(gate, client->job);
}

void client_cancel(struct client *client, struct scheduler *scheduler)
{
    if (!client->job) return;
    if (client->gate)
        gate_remove_job(client->gate, client->job);
    else
        scheduler_remove(scheduler, client->job);
    job_destroy(client->job);
    client->job = NULL;
}

static uint64_t digest_token(uint64_t digest, const struct chunk_token *token)
{
    digest = mix(mix(mix(digest, token->id), token->position), token->text_offset);
    for (uint32_t i = 0; token->row && i < report_words(token->shape); i++)
        digest = mix(digest, ((const uint32_t *)token->row)[i]);
    return digest;
}

static void check_masks(struct client *client, const struct chunk *chunk)
{
    const struct grammar *grammar = chunk->of_prompt ? NULL : client->request->grammar;
    uint32_t *state = &client->states[chunk->index];
    for (const struct chunk_token *token = chunk->tokens; token < chunk->tokens + chunk->token_count;
         token++) {
        const uint32_t mask = grammar && *state != STATE_OUTSIDE ? fake_grammar_mask(grammar, *state) : 0;
        if (token->row && token->row->allowed_log_mass != (float)mask)
            ck_abort_msg("a row had the wrong mask");
        if (!grammar) continue;
        if (!client->request->scoring && !(mask >> token->id & 1)) ck_abort_msg("a token breaks its grammar");
        if (*state != STATE_OUTSIDE && mask == 0) ck_abort_msg("a row outlived its matcher's failure");
        *state = fake_grammar_next(grammar, *state, token->id);
    }
}

static void receive_chunk(struct client *client, const struct chunk *chunk)
{
    struct transcript *transcript = &client->transcript;
    if (client->complete) ck_abort_msg("a chunk followed the last");
    if (chunk->of_prompt && transcript->any_branch) ck_abort_msg("prompt tokens followed a branch's");
    if (chunk->token_count > 0) check_masks(client, chunk);
    transcript->any_branch |= !chunk->of_prompt;
    uint64_t *digest = chunk->of_prompt ? &transcript->prompt : &transcript->branches[chunk->index];
    for (size_t i = 0; i < chunk->token_count; i++) *digest = digest_token(*digest, &chunk->tokens[i]);
    for (size_t i = 0; chunk->of_prompt && i < chunk->token_count; i++)
        if (chunk->tokens[i].id != client->request->prompt.ids[chunk->tokens[i].position])
            ck_abort_msg("a prompt's row has another token");
    for (size_t i = 0; !chunk->of_prompt && chunk->index == 0 && i < chunk->token_count; i++)
        client->output[client->output_count++] = chunk->tokens[i].id;
    for (size_t i = 0; i < chunk->text.size; i++)
        transcript->texts[chunk->index] = mix(transcript->texts[chunk->index], (uint8_t)chunk->text.data[i]);
    if (chunk->ends_branch)
        *digest = mix(mix(*digest, chunk->finish_reason), (uint64_t)(-256 * chunk->total_logprob));
    transcript->ended_branches += chunk->ends_branch;
    client->complete = chunk->ends_reply;
    client->usage = chunk->usage;
    transcript->completion_tokens = chunk->usage.completion_tokens;
}

void clients_receive(struct scheduler *scheduler)
{
    for (struct job *job; (job = scheduler_next_changed(scheduler));) {
        struct client *client = job->owner;
        struct chunk_queue chunks = reply_take(job->reply);
        for (const struct chunk *chunk = chunks.first; chunk; chunk = chunk->next)
            receive_chunk(client, chunk);
        chunk_queue_clear(&chunks);
        client->fingerprint = job->fingerprint;
        client->failure = job->error.kind;
        if (job_ended(job)) client_cancel(client, scheduler);
    }
}

bool transcripts_equal(const struct transcript *a, const struct transcript *b)
{
    return a->prompt == b->prompt && memcmp(a->branches, b->branches, sizeof a->branches) == 0 &&
           memcmp(a->texts, b->texts, sizeof a->texts) == 0 && a->ended_branches == b->ended_branches &&
           a->completion_tokens == b->completion_tokens;
}
