#include "router/request/parsed_choice.h"

#include <sodium.h>

#include "common/memory.h"
#include "common/numbers.h"
#include "router/grammar/matcher.h"

/* Mistral's templates take no other form. */
enum { CALL_ID_CHARACTERS = 9 };

/* A special or a control token, where it lies in the choice's text. One that the text skips has no bytes. */
struct placed_token {
    uint32_t id;
    size_t start, end;
};

struct parsed_choice {
    const struct request *request;
    const struct served_model *model;
    struct output_parser *parser;
    struct matcher *calls; /* Of the request's call_grammar, while the output fits that. */
    uint8_t id_key[crypto_generichash_KEYBYTES]; /* Of the prompt and the seed. */
    uint32_t index, call_count;
    uint32_t reasoning_tokens, undecided_tokens;

    /* A stop string holds text back, and tokens with it. */
    struct buffer released; /* What the parser has not been given. */
    size_t given_bytes;
    struct placed_token *placed;
    size_t placed_count, placed_capacity;

    struct chunk *chunk; /* While a token is added. */
};

void parsed_choices_create(const struct request *request, const struct served_model *model,
                           struct parsed_choice **choices)
{
    struct parsed_choice first = {.request = request, .model = model};
    const struct output_options options = {.shows_special_tokens = request->stop.shows_special_tokens,
                                           .constrains_answer = request->constraint.kind != NULL};
    first.parser = output_parser_create(output_format_template(model->output_format), request->prompt.ids,
                                        request->prompt.count, &request->tools, options);
    /* A greedy request has the same output under every seed. */
    const uint64_t seed[2] = {request->sampling.top_k == 1 ? 0 : request->seed};
    crypto_generichash(first.id_key, sizeof first.id_key, (const uint8_t *)request->prompt.ids,
                       request->prompt.count * sizeof(uint32_t), (const uint8_t *)seed, sizeof seed);
    for (uint32_t i = 0; i < request->branch_count; i++) {
        choices[i] = memory_duplicate(&first, sizeof first);
        choices[i]->index = request->branches[i].index;
        if (i > 0) choices[i]->parser = output_parser_copy(first.parser);
        if (request->call_grammar)
            choices[i]->calls =
                matcher_create(request->call_grammar, request->ending_ids.ids, request->ending_ids.count);
    }
}

void parsed_choice_destroy(struct parsed_choice *choice)
{
    if (!choice) return;
    output_parser_destroy(choice->parser);
    matcher_destroy(choice->calls);
    buffer_free(&choice->released);
    free(choice->placed);
    free(choice);
}

/* ---- What the parser releases */

static void take_content(void *context, struct span text)
{
    struct chunk *chunk = ((struct parsed_choice *)context)->chunk;
    buffer_append(&chunk->text, text);
}

static void take_reasoning(void *context, struct span text)
{
    struct chunk *chunk = ((struct parsed_choice *)context)->chunk;
    buffer_append(&chunk->reasoning, text);
}

/* A template may print it, so a replayed episode needs the same one. */
static struct span next_call_id(struct parsed_choice *choice, struct arena *arena)
{
    static const char alphabet[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    const uint32_t place[] = {choice->index, choice->call_count++};
    uint8_t hash[crypto_generichash_BYTES_MIN];
    crypto_generichash(hash, sizeof hash, (const uint8_t *)place, sizeof place, choice->id_key,
                       sizeof choice->id_key);
    char id[CALL_ID_CHARACTERS];
    for (size_t i = 0; i < sizeof id; i++) id[i] = alphabet[hash[i] % (sizeof alphabet - 1)];
    return arena_copy(arena, (struct span){id, sizeof id});
}

static void take_call(void *context, struct span name, struct span arguments_json)
{
    struct parsed_choice *choice = context;
    struct chunk *chunk = choice->chunk;
    RESERVE(chunk->calls, chunk->call_capacity, chunk->call_count + 1);
    chunk->calls[chunk->call_count++] =
        (struct tool_call){next_call_id(choice, &chunk->arena), arena_copy(&chunk->arena, name),
                           arena_copy(&chunk->arena, arguments_json)};
}

/* ---- What it is given */

/* An output that only the answer's constraint admits is an answer, however much it looks like a call. */
static void follow_calls(struct parsed_choice *choice, uint32_t id)
{
    if (!choice->calls || matcher_accept(choice->calls, id)) return;
    matcher_destroy(choice->calls);
    choice->calls = NULL;
    output_parser_rule_out_calls(choice->parser);
}

static void place_token(struct parsed_choice *choice, uint32_t id, size_t text_end)
{
    const struct token_text text = choice->model->token_texts[id];
    const struct response_template *template = output_format_template(choice->model->output_format);
    if (!text.is_special && !response_template_is_control(template, id)) return;
    const bool is_skipped = text.is_special && !choice->request->stop.shows_special_tokens;
    RESERVE(choice->placed, choice->placed_capacity, choice->placed_count + 1);
    choice->placed[choice->placed_count++] =
        (struct placed_token){id, text_end - (is_skipped ? 0 : MIN(text.piece.size, text_end)), text_end};
}

/* Gives the parser the text before `end`. `part` becomes that of the last piece. */
static void give_text(struct parsed_choice *choice, size_t end, const struct output_sink *sink,
                      enum token_part *part)
{
    if (end <= choice->given_bytes) return;
    const size_t size = end - choice->given_bytes;
    *part = output_parser_add_text(choice->parser, (struct span){choice->released.data, size}, sink);
    buffer_drop_front(&choice->released, size);
    choice->given_bytes = end;
}

/* A token of which a stop string holds a part waits, and is text if that has cut it. */
static enum token_part give_released(struct parsed_choice *choice, bool is_last,
                                     const struct output_sink *sink)
{
    const size_t end = choice->given_bytes + choice->released.size;
    enum token_part part = PART_UNDECIDED;
    size_t taken = 0;
    for (; taken < choice->placed_count && choice->placed[taken].end <= end; taken++) {
        const struct placed_token token = choice->placed[taken];
        give_text(choice, token.start, sink, &part);
        buffer_drop_front(&choice->released, token.end - choice->given_bytes);
        choice->given_bytes = token.end;
        part = output_parser_add_token(choice->parser, token.id, sink);
    }
    choice->placed_count -= taken;
    if (taken > 0)
        memmove(choice->placed, choice->placed + taken, choice->placed_count * sizeof *choice->placed);
    give_text(choice, choice->placed_count > 0 && !is_last ? MIN(choice->placed[0].start, end) : end, sink,
              &part);
    return part;
}

static void count_part(struct parsed_choice *choice, enum token_part part)
{
    choice->undecided_tokens++;
    if (part == PART_REASONING) choice->reasoning_tokens += choice->undecided_tokens;
    if (part != PART_UNDECIDED) choice->undecided_tokens = 0;
}

/* A stop string ends an output wherever its grammar stands. */
static bool was_cut(const struct parsed_choice *choice, enum finish_reason reason)
{
    return reason == FINISH_LENGTH || (reason == FINISH_STOP_STRING && choice->request->grammar &&
                                       output_parser_may_lack_arguments(choice->parser));
}

static size_t released_bytes(const struct chunk *chunk)
{
    return chunk->text.size + chunk->reasoning.size + chunk->arena.used_bytes;
}

enum finish_reason parsed_choice_add(struct parsed_choice *choice, struct choice_text *text,
                                     struct chunk_token *token, struct chunk *chunk)
{
    const struct stop_rules *rules = &choice->request->stop;
    const struct output_sink sink = {take_content, take_reasoning, take_call, choice};
    const size_t bytes_before = released_bytes(chunk);
    choice->chunk = chunk;
    follow_calls(choice, token->id);
    const enum finish_reason reason =
        choice_text_add(text, rules, token->id, choice->model->token_texts[token->id], &choice->released);
    const bool ends_unseen = (reason == FINISH_END_OF_SEQUENCE || reason == FINISH_STOP_TOKEN) &&
                             !(rules->include_match && rules->shows_special_tokens);
    if (!ends_unseen) place_token(choice, token->id, text->bytes);

    token->part = give_released(choice, reason != FINISH_NONE, &sink);
    if (reason != FINISH_NONE) {
        const enum token_part last = output_parser_end(choice->parser, ends_unseen ? &token->id : NULL,
                                                       was_cut(choice, reason), &sink);
        if (ends_unseen || token->part == PART_UNDECIDED) token->part = last;
    }
    count_part(choice, token->part);
    chunk->wire_bytes += released_bytes(chunk) - bytes_before;
    return reason != FINISH_NONE && reason != FINISH_LENGTH && choice->call_count > 0 ? FINISH_TOOL_CALLS
                                                                                      : reason;
}

uint32_t parsed_choice_reasoning_tokens(const struct parsed_choice *choice)
{
    return choice->reasoning_tokens;
}
