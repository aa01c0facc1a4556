#include "cli/bench/completions.h"
#include "common/numbers.h"
#include "tests/unit/unit.h"

static const char stream[] =
    ": a comment\n\n"
    "data: {\"choices\":[{\"text\":\"a\",\"finish_reason\":null}]}\r\n\r\n"
    "data:{\"choices\":[{\"text\":\"\",\"logprobs\":{\"top_logprobs\":[{\"\\u0000\":-1}]}}]}\n\n"
    "data: {\"choices\":[{\"text\":\"\xf0\x9f\"}],\"usage\":null}\n\n"
    "data: {\"choices\":[{\"text\":\"\",\"finish_reason\":\"length\"}]}\n\n"
    "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":7,\"completion_tokens\":4,"
    "\"prompt_tokens_details\":{\"cached_tokens\":2}}}\n\n"
    "data: [DONE]\n\n";

START_TEST(events_are_read_however_the_bytes_are_cut)
{
    for (size_t step = 1; step < sizeof stream; step++) {
        struct buffer pending = {0}, fingerprint = {0};
        struct timeline timeline = {0};
        struct error err;
        for (struct span rest = span_of(stream); rest.size; rest = span_from(rest, step)) {
            buffer_append(&pending, (struct span){rest.data, MIN(step, rest.size)});
            ck_assert_msg(completions_read_events(&pending, 0, &timeline, &fingerprint, &err), "%s",
                          err.message);
        }
        ck_assert_uint_eq(timeline.arrival_count, 3);
        ck_assert(timeline.prompt_tokens == 7 && timeline.output_tokens == 4 && timeline.cached_tokens == 2);
        timeline_free(&timeline);
        buffer_free(&pending);
        buffer_free(&fingerprint);
    }
}
END_TEST

START_TEST(an_error_in_the_stream_is_a_failure)
{
    struct buffer pending = {0}, fingerprint = {0};
    struct error err;
    buffer_append_string(&pending, "data: {\"error\":{\"message\":\"out of memory\"}}\n\n");
    ck_assert(!completions_read_events(&pending, 0, &(struct timeline){0}, &fingerprint, &err));
    ck_assert_ptr_nonnull(strstr(err.message, "out of memory"));
    buffer_free(&pending);
    buffer_free(&fingerprint);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, events_are_read_however_the_bytes_are_cut);
    tcase_add_test(tests, an_error_in_the_stream_is_a_failure);
}
