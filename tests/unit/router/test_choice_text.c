#include "common/numbers.h"
#include "router/request/choice_text.h"
#include "tests/sim/random.h"
#include "tests/unit/unit.h"

enum { TEXT_BYTES = 24 };

static struct token_text plain(const char *text)
{
    return (struct token_text){.piece = span_of(text)};
}

static struct span random_word(struct random *random, char *room, uint32_t size)
{
    for (uint32_t i = 0; i < size; i++) room[i] = (char)('a' + random_between(random, 0, 2));
    return (struct span){room, size};
}

/* Where the text ends by the API's words: at the match that ends first, then the longest. */
static size_t naive_end(struct span text, const struct stop_rules *rules, bool *stopped)
{
    for (size_t end = rules->min_tokens + 1; end <= text.size; end++) {
        size_t longest = 0;
        for (uint32_t i = 0; i < rules->string_count; i++) {
            const struct span string = rules->strings[i].text;
            if (string.size <= end && span_starts_with(span_from(text, end - string.size), string))
                longest = MAX(longest, string.size);
        }
        *stopped = longest > 0;
        if (*stopped) return rules->include_match ? end : end - longest;
    }
    return text.size;
}

START_TEST(stop_strings_cut_where_a_naive_search_does)
{
    struct random random = {.seed = 1};
    for (int round = 0; round < 2000; round++) {
        struct arena arena = {0};
        char room[TEXT_BYTES];
        struct stop_string strings[3];
        for (size_t i = 0; i < COUNT_OF(strings); i++)
            strings[i] =
                stop_string_create(random_word(&random, room, random_between(&random, 2, 6)), &arena);
        const struct stop_rules rules = {.max_tokens = TEXT_BYTES,
                                         .min_tokens = random_between(&random, 0, 8),
                                         .strings = strings,
                                         .string_count = COUNT_OF(strings),
                                         .include_match = one_in(&random, 2)};
        const struct span text = random_word(&random, room, TEXT_BYTES);

        struct choice_text choice = {0};
        struct buffer released = {0};
        enum finish_reason reason = FINISH_NONE;
        for (size_t i = 0; reason == FINISH_NONE; i++)
            reason =
                choice_text_add(&choice, &rules, 1, (struct token_text){.piece = {room + i, 1}}, &released);
        bool stopped = false;
        ck_assert(span_equal(buffer_span(&released), (struct span){room, naive_end(text, &rules, &stopped)}));
        ck_assert_int_eq(reason, stopped ? FINISH_STOP_STRING : FINISH_LENGTH);
        buffer_free(&released);
        choice_text_free(&choice);
        arena_free(&arena);
    }
}
END_TEST

/* Searches `tokens`, where S is the special token "<s>", for one string. Returns how many it takes. */
static size_t naive_skipping_search(struct span tokens, const char *string, struct buffer *text)
{
    struct buffer searched = {0};
    size_t text_before[3 * TEXT_BYTES], taken = 0;
    const char *found = NULL;
    while (!found && taken < tokens.size) {
        const char token = tokens.data[taken++];
        const char *bytes = token != 'S' ? (char[]){token, 0} : strstr(string, "<s>") ? "<s>" : "";
        for (size_t i = 0; bytes[i]; i++) text_before[searched.size + i] = text->size;
        buffer_append_string(&searched, bytes);
        if (token != 'S') buffer_append_byte(text, token);
        found = strstr(searched.data, string);
    }
    if (found) buffer_truncate(text, text_before[found - searched.data]);
    buffer_free(&searched);
    return taken;
}

START_TEST(a_string_that_spells_a_skipped_token_matches_it)
{
    static const char *const stops[] = {"<s>",    "a<s>", "<s>a", "a<s><s>a", "<s>a<s>s",
                                        "s>a<s>", "aa",   "s>",   "<"};
    struct random random = {.seed = 1};
    for (size_t round = 0; round < 5000; round++) {
        const char *stop = stops[round % COUNT_OF(stops)];
        char tokens[TEXT_BYTES];
        for (size_t i = 0; i < TEXT_BYTES; i++) tokens[i] = "aaSS<s>"[random_between(&random, 0, 6)];
        struct arena arena = {0};
        const struct stop_string string = stop_string_create(span_of(stop), &arena);
        const struct stop_rules rules = {.max_tokens = TEXT_BYTES, .strings = &string, .string_count = 1};
        struct choice_text choice = {0};
        struct buffer released = {0}, expected = {0};
        for (const char *token = tokens;; token++) {
            const struct token_text text = {*token == 'S' ? span_of("<s>") : (struct span){token, 1},
                                            *token == 'S'};
            if (choice_text_add(&choice, &rules, 1, text, &released) != FINISH_NONE) break;
        }
        ck_assert_uint_eq(choice.token_count,
                          naive_skipping_search((struct span){tokens, TEXT_BYTES}, stop, &expected));
        ck_assert(span_equal(buffer_span(&released), buffer_span(&expected)));
        buffer_free(&released);
        buffer_free(&expected);
        choice_text_free(&choice);
        arena_free(&arena);
    }
}
END_TEST

START_TEST(half_a_character_waits_and_is_replaced_at_the_end)
{
    static const uint32_t eos_id = 9;
    const struct stop_rules rules = {.max_tokens = 3, .eos_ids = {&eos_id, 1}};
    struct choice_text choice = {0};
    struct buffer released = {0};
    ck_assert_int_eq(choice_text_add(&choice, &rules, 1, plain("x\xc3"), &released), FINISH_NONE);
    ck_assert_str_eq(released.data, "x");
    ck_assert_int_eq(choice_text_add(&choice, &rules, 2, plain("\xa9\xe2"), &released), FINISH_NONE);
    ck_assert_int_eq(choice_text_add(&choice, &rules, eos_id, plain("</s>"), &released),
                     FINISH_END_OF_SEQUENCE);
    ck_assert_str_eq(released.data, "x\xc3\xa9\xef\xbf\xbd");
    buffer_free(&released);
    choice_text_free(&choice);
}
END_TEST

/* Pieces that split characters, and stop strings that end in ASCII, in such a character and in a repair. */
START_TEST(every_token_that_ends_a_choice_is_foreseen)
{
    static const uint32_t eos_id = 0;
    static const char *const texts[] = {"", "", "a", "b", "ab", "c", "\xc3", "\xa9", "\xa9z", "b\xe2", "<s>"};
    static const char *const stops[] = {"ab",   "bca", "\xc3\xa9", "\xc3\xa9z", "b\xef\xbf\xbd",
                                        "a<s>", "<s>c"};
    struct token_text pieces[COUNT_OF(texts)];
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        pieces[i] = (struct token_text){span_of(texts[i]), texts[i][0] == '<'};
    struct random random = {.seed = 1};
    for (size_t round = 0; round < 2000; round++) {
        struct arena arena = {0};
        const struct stop_string string = stop_string_create(span_of(stops[round % COUNT_OF(stops)]), &arena);
        const struct stop_rules rules = {
            .max_tokens = TEXT_BYTES, .eos_ids = {&eos_id, 1}, .strings = &string, .string_count = 1};
        struct choice_text choice = {0};
        struct buffer released = {0};
        uint32_t id;
        do id = random_between(&random, 0, COUNT_OF(pieces) - 1);
        while (choice_text_add(&choice, &rules, id, pieces[id], &released) == FINISH_NONE);
        ck_assert(choice_may_end(&rules, choice.token_count, id, pieces));
        buffer_free(&released);
        choice_text_free(&choice);
        arena_free(&arena);
    }
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, stop_strings_cut_where_a_naive_search_does);
    tcase_add_test(tests, a_string_that_spells_a_skipped_token_matches_it);
    tcase_add_test(tests, half_a_character_waits_and_is_replaced_at_the_end);
    tcase_add_test(tests, every_token_that_ends_a_choice_is_foreseen);
}
