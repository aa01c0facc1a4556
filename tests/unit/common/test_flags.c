#include <stdlib.h>

#include "common/address.h"
#include "common/numbers.h"
#include "common/settings.h"
#include "common/span.h"
#include "tests/unit/unit.h"

static bool parse(enum settings_audience audience, const char *const *arguments, struct settings *settings,
                  struct error *err)
{
    char *argv[8] = {"program"};
    int argc = 1;
    for (; arguments[argc - 1]; argc++) argv[argc] = (char *)arguments[argc - 1];
    struct parsed_flags parsed;
    *settings = (struct settings){0};
    return flags_parse(settings_flags(audience), argc, argv, settings, &parsed, err);
}

START_TEST(both_spellings_and_defaults_are_read)
{
    struct settings settings;
    struct error err;
    ck_assert(parse(FOR_SERVE, (const char *[]){"--device", "cuda", "--threads=3", "--no-prefix-cache", NULL},
                    &settings, &err));
    ck_assert(settings.device == DEVICE_CUDA && settings.threads == 3 && settings.no_prefix_cache);
    ck_assert_str_eq(settings.draft, "auto");
    ck_assert_uint_eq(settings.max_context, 0);
}
END_TEST

static const struct {
    const char *arguments[3], *message;
} refusals[] = {
    {{"--thread", "1"}, "--thread: no such flag"},
    {{"--rank", "1"}, "--rank: no such flag"},
    {{"--threads"}, "--threads: needs a value"},
    {{"--threads", "0"}, "--threads: \"0\" is not a whole number from 1"},
    {{"--threads", "-1"}, "--threads: \"-1\" is not"},
    {{"--threads=4294967297"}, "--threads: \"4294967297\" is not"},
    {{"--device", "cp"}, "--device: \"cp\" is not one of auto|cpu|cuda"},
    {{"--no-prefix-cache=no"}, "--no-prefix-cache: takes no value"},
};

START_TEST(a_bad_flag_is_refused_by_name)
{
    struct settings settings;
    struct error err;
    ck_assert(!parse(FOR_SERVE, refusals[_i].arguments, &settings, &err));
    ck_assert_msg(span_starts_with(span_of(err.message), span_of(refusals[_i].message)), "%s", err.message);
}
END_TEST

START_TEST(every_spelled_flag_reads_back_as_its_value)
{
    struct settings settings, again;
    struct error err;
    ck_assert(parse(FOR_SERVE,
                    (const char *[]){"--model=a=b", "--logprobs-mode=raw_logits", "--no-cuda-graphs", NULL},
                    &settings, &err));
    const struct flag_table table = settings_flags(FOR_SERVE);
    for (const struct flag *flag = table.rows; flag < table.rows + table.count; flag++) {
        char *spelled = flag_is_for(flag, FOR_SERVE) ? flag_spell(flag, &settings, 0) : NULL;
        if (!spelled) continue;
        ck_assert(parse(FOR_SERVE, (const char *[]){spelled, NULL}, &again, &err));
        char *respelled = flag_spell(flag, &again, 0);
        ck_assert_str_eq(respelled, spelled);
        free(respelled);
        free(spelled);
    }
}
END_TEST

START_TEST(addresses_need_a_host_and_a_port)
{
    struct address address;
    struct error err;
    ck_assert(address_parse("[::1]:65535", &address, &err) && address.port == 65535);
    ck_assert_str_eq(address.host, "::1");
    static const char *const bad[] = {
        "", "8000", ":8000", "host:", "host:65536", "host:-1", "::1:80", "http://host:80"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        ck_assert_msg(!address_parse(bad[i], &address, &err), "%s", bad[i]);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, both_spellings_and_defaults_are_read);
    tcase_add_loop_test(tests, a_bad_flag_is_refused_by_name, 0, COUNT_OF(refusals));
    tcase_add_test(tests, every_spelled_flag_reads_back_as_its_value);
    tcase_add_test(tests, addresses_need_a_host_and_a_port);
}
