/* Lets the Python tests try grammars without a server. Every line of input is a JSON request whose "do" names
 * one of the commands at the end of this file, and gets one line back: {"result"}, or else {"error"}.
 * tests/support/grammar_driver.py describes them. */
#include <semaphore.h>
#include <stdio.h>

#include "common/check.h"
#include "common/json.h"
#include "common/memory.h"
#include "common/sampling.h"
#include "router/grammar/matcher.h"
#include "router/grammar/schema.h"
#include "router/request/task_pool.h"

struct driver {
    struct tokenizer *tokenizer;
    uint32_t vocabulary_size, *mask;
    struct grammars *grammars;
    struct grammar *grammar;
    struct matcher *matcher;
    struct id_list ending_ids;

    struct json_object *request;
    struct buffer result;
    struct error err;
};

static uint32_t number(const struct driver *driver, const char *name)
{
    return (uint32_t)json_object_get_int64(json_member(driver->request, name));
}

static struct span string(const struct driver *driver, const char *name)
{
    return json_span(json_member(driver->request, name));
}

static uint32_t id_at(const struct json_object *ids, size_t index)
{
    return (uint32_t)json_object_get_int64(json_object_array_get_idx(ids, index));
}

static bool reply_with_number(struct driver *driver, size_t value)
{
    buffer_printf(&driver->result, "%zu", value);
    return true;
}

/* Frees the list. */
static bool reply_with_ids(struct driver *driver, struct id_list *list)
{
    json_write_ids(&driver->result, list->ids, list->count);
    id_list_free(list);
    return true;
}

static void drop_grammar(struct driver *driver)
{
    matcher_destroy(driver->matcher);
    grammar_release(driver->grammar);
    id_list_free(&driver->ending_ids);
    driver->matcher = NULL;
    driver->grammar = NULL;
}

static void unload(struct driver *driver)
{
    drop_grammar(driver);
    grammars_destroy(driver->grammars);
    tokenizer_destroy(driver->tokenizer);
    free(driver->mask);
}

static bool load(struct driver *driver)
{
    struct tokenizer *tokenizer = tokenizer_load(string(driver, "folder").data, &driver->err);
    if (!tokenizer) return false;
    unload(driver);
    const uint32_t size = number(driver, "vocabulary_size");
    driver->tokenizer = tokenizer;
    driver->vocabulary_size = size ? size : tokenizer_size(tokenizer);
    driver->mask = NEW_ARRAY(uint32_t, (driver->vocabulary_size + MASK_WORD_IDS - 1) / MASK_WORD_IDS);
    driver->grammars = grammars_create(tokenizer, driver->vocabulary_size);
    return reply_with_number(driver, driver->vocabulary_size);
}

static bool encode(struct driver *driver)
{
    const struct encode_options options = {.parse_special_tokens = number(driver, "parse_special_tokens")};
    struct id_list ids = {0};
    return tokenizer_encode(driver->tokenizer, string(driver, "text"), options, &ids, &driver->err) &&
           reply_with_ids(driver, &ids);
}

static bool spell(struct driver *driver)
{
    const struct json_object *ids = json_member(driver->request, "ids");
    buffer_append_byte(&driver->result, '"');
    for (size_t i = 0; i < json_object_array_length(ids); i++) {
        const struct span piece = tokenizer_piece(driver->tokenizer, id_at(ids, i));
        for (size_t j = 0; j < piece.size; j++)
            buffer_printf(&driver->result, "%02x", (uint8_t)piece.data[j]);
    }
    buffer_append_byte(&driver->result, '"');
    return true;
}

static bool restart(struct driver *driver)
{
    matcher_destroy(driver->matcher);
    driver->matcher =
        matcher_create(driver->grammar, driver->ending_ids.ids, (uint32_t)driver->ending_ids.count);
    return reply_with_number(driver, 0);
}

static bool compile(struct driver *driver)
{
    const struct json_object *ids = json_member(driver->request, "ending_ids");
    drop_grammar(driver);
    for (size_t i = 0; i < json_object_array_length(ids); i++)
        id_list_push(&driver->ending_ids, id_at(ids, i));
    driver->grammar = grammars_compile(driver->grammars, string(driver, "format"), &driver->err);
    return driver->grammar && restart(driver);
}

static uint32_t accept_ids(struct driver *driver, const struct json_object *ids)
{
    uint32_t count = 0;
    while (count < json_object_array_length(ids) && matcher_accept(driver->matcher, id_at(ids, count)))
        count++;
    return count;
}

static bool accept(struct driver *driver)
{
    return reply_with_number(driver, accept_ids(driver, json_member(driver->request, "ids")));
}

static bool roll_back(struct driver *driver)
{
    matcher_roll_back(driver->matcher, number(driver, "count"));
    return reply_with_number(driver, 0);
}

static bool list_allowed(struct driver *driver, struct id_list *allowed)
{
    if (!matcher_fill_mask(driver->matcher, driver->mask, &driver->err)) return false;
    /* To the end of the last word, so that a stray bit there shows. */
    for (uint32_t id = 0; id < driver->vocabulary_size || id % MASK_WORD_IDS; id++)
        if (mask_allows(driver->mask, UINT32_MAX, id)) id_list_push(allowed, id);
    return true;
}

static bool mask(struct driver *driver)
{
    struct id_list allowed = {0};
    return list_allowed(driver, &allowed) && reply_with_ids(driver, &allowed);
}

static bool acceptable(struct driver *driver)
{
    struct id_list ids = {0};
    for (uint32_t id = 0; id <= driver->vocabulary_size; id++) {
        if (!matcher_accept(driver->matcher, id)) continue;
        matcher_roll_back(driver->matcher, 1);
        id_list_push(&ids, id);
    }
    return reply_with_ids(driver, &ids);
}

static bool forced(struct driver *driver)
{
    struct id_list list = {.ids = NEW_ARRAY(uint32_t, number(driver, "most"))};
    list.count = matcher_forced_tokens(driver->matcher, list.ids, number(driver, "most"));
    return reply_with_ids(driver, &list);
}

/* ---- Schemas and regular expressions */

/* Releases the format. */
static bool reply_with_format(struct driver *driver, struct json_object *format)
{
    if (!format) return false;
    buffer_append_string(&driver->result, json_object_to_json_string(format));
    json_object_put(format);
    return true;
}

static bool schema(struct driver *driver)
{
    const struct json_object *pairs = json_member(driver->request, "tokens");
    struct schema_token *tokens = NEW_ARRAY(struct schema_token, json_object_array_length(pairs));
    const struct schema_options options = {.style =
                                               json_object_get_string(json_member(driver->request, "style")),
                                           .tokens = tokens,
                                           .token_count = json_object_array_length(pairs),
                                           .fixed_whitespace = number(driver, "fixed_whitespace"),
                                           .is_object = number(driver, "is_object")};
    for (size_t i = 0; i < options.token_count; i++) {
        const struct json_object *pair = json_object_array_get_idx(pairs, i);
        tokens[i] = (struct schema_token){json_span(json_object_array_get_idx(pair, 0)), id_at(pair, 1)};
    }
    struct json_object *format = schema_format(string(driver, "text"), options, &driver->err);
    free(tokens);
    return reply_with_format(driver, format);
}

static bool regex(struct driver *driver)
{
    return reply_with_format(driver, regex_format(string(driver, "text"), &driver->err));
}

/* ---- Random walks */

static uint32_t draw(uint64_t *state, size_t bound)
{
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)((*state >> 32) * bound >> 32);
}

/* Takes the first of the closers, from `first` on, that the grammar allows whole. */
static bool take_closer(struct driver *driver, size_t first, struct id_list *walked)
{
    const struct json_object *closers = json_member(driver->request, "closers");
    for (size_t i = 0, count = json_object_array_length(closers); i < count; i++) {
        const struct json_object *ids = json_object_array_get_idx(closers, (first + i) % count);
        const uint32_t taken = accept_ids(driver, ids);
        if (taken == json_object_array_length(ids)) {
            for (uint32_t j = 0; j < taken; j++) id_list_push(walked, id_at(ids, j));
            return true;
        }
        matcher_roll_back(driver->matcher, taken);
    }
    return false;
}

static bool take_any(struct driver *driver, uint64_t *state, struct id_list *walked)
{
    struct id_list allowed = {0};
    if (!list_allowed(driver, &allowed)) return false;
    CHECK(allowed.count > 0);
    const uint32_t id = allowed.ids[draw(state, allowed.count)];
    id_list_free(&allowed);
    id_list_push(walked, id);
    return matcher_accept(driver->matcher, id) ||
           error_set(&driver->err, ERROR_INTERNAL, "the mask allows %u, which is then refused", id);
}

static bool has_ended(const struct driver *driver, const struct id_list *walked)
{
    for (size_t i = 0; walked->count > 0 && i < driver->ending_ids.count; i++)
        if (walked->ids[walked->count - 1] == driver->ending_ids.ids[i]) return true;
    return false;
}

static bool walk(struct driver *driver)
{
    const size_t closer_count = json_object_array_length(json_member(driver->request, "closers"));
    uint64_t state = number(driver, "seed") * 0x9E3779B97F4A7C15U;
    struct id_list walked = {0};
    bool ok = true;
    while (ok && !has_ended(driver, &walked) && walked.count < number(driver, "most")) {
        const bool hurries = walked.count >= number(driver, "leisure");
        const bool closes = draw(&state, 8) < (hurries ? 6 : 1);
        const size_t first = hurries && draw(&state, 2) ? 0 : draw(&state, closer_count);
        ok = (closes && take_closer(driver, first, &walked)) || take_any(driver, &state, &walked);
    }
    if (ok) matcher_roll_back(driver->matcher, (uint32_t)walked.count);
    return reply_with_ids(driver, &walked) && ok;
}

/* ---- Several compiles at once, in one lane of a task pool */

struct racer {
    struct task task;
    struct grammars *grammars;
    struct span format;
    struct grammar *grammar;
    struct error err;
    sem_t finished;
};

static void run_racer(void *context)
{
    struct racer *racer = context;
    racer->grammar = grammars_compile(racer->grammars, racer->format, &racer->err);
    sem_post(&racer->finished);
}

static void write_outcome(const struct racer *racers, size_t index, struct buffer *out)
{
    size_t first = 0;
    while (racers[first].grammar != racers[index].grammar) first++;
    buffer_append_byte(out, index ? ',' : '[');
    if (racers[index].grammar)
        buffer_printf(out, "%zu", first);
    else
        json_write_string(out, span_of(racers[index].err.message));
}

static bool race(struct driver *driver)
{
    const struct json_object *formats = json_member(driver->request, "formats");
    const size_t count = json_object_array_length(formats), cancelled_count = number(driver, "cancel");
    struct racer *racers = NEW_ARRAY(struct racer, count);
    struct task_pool *pool = task_pool_create();
    for (size_t i = 0; i < count; i++) {
        racers[i].task = (struct task){.run = run_racer, .context = &racers[i]};
        racers[i].grammars = driver->grammars;
        racers[i].format = json_span(json_object_array_get_idx(formats, i));
        sem_init(&racers[i].finished, 0, 0);
        task_pool_run(pool, &racers[i].task, LANE_SMALL_REQUESTS);
    }
    for (size_t i = cancelled_count; i < count; i++) sem_wait(&racers[i].finished);
    for (size_t i = 0; i < cancelled_count; i++) task_pool_cancel(pool, &racers[i].task);
    task_pool_destroy(pool);
    for (size_t i = 0; i < count; i++) write_outcome(racers, i, &driver->result);
    buffer_append_byte(&driver->result, ']');
    for (size_t i = 0; i < count; i++) grammar_release(racers[i].grammar);
    free(racers);
    return true;
}

static const struct {
    const char *name;
    bool (*run)(struct driver *);
} commands[] = {
    {"load", load},           {"encode", encode},   {"spell", spell},
    {"compile", compile},     {"restart", restart}, {"accept", accept},
    {"roll_back", roll_back}, {"mask", mask},       {"acceptable", acceptable},
    {"forced", forced},       {"walk", walk},       {"race", race},
    {"schema", schema},       {"regex", regex},
};

static bool answer(struct driver *driver)
{
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++)
        if (span_is(string(driver, "do"), commands[i].name)) return commands[i].run(driver);
    UNREACHABLE();
}

int main(int argc, char **argv)
{
    grammars_serve_if_compiler(argc, argv);
    struct driver driver = {0};
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        driver.request = json_parse_object((struct span){line, (size_t)size}, &driver.err);
        const bool ok = driver.request && answer(&driver);
        if (!ok) {
            buffer_truncate(&driver.result, 0);
            json_write_string(&driver.result, span_of(driver.err.message));
        }
        printf("{\"%s\": %s}\n", ok ? "result" : "error", driver.result.data);
        fflush(stdout);
        json_object_put(driver.request);
        buffer_free(&driver.result);
    }
    unload(&driver);
    free(line);
    return 0;
}
