/* The first byte chooses a regular expression or a schema's options, and the rest is the text. */
#include "common/numbers.h"
#include "router/grammar/schema.h"
#include "tests/fuzz/fuzz.h"

void fuzz_one(struct span input)
{
    static const char *const styles[] = {NULL,       NULL,      NULL,           NULL,
                                         "qwen_xml", "glm_xml", "deepseek_xml", "gemma"};
    static const struct schema_token tokens[] = {{{"</arg_value>", 12}, 1}, {{"<|\"|>", 5}, 2}};
    if (input.size == 0) return;
    const struct span text = span_from(input, 1);
    const unsigned choice = (uint8_t)input.data[0] % COUNT_OF(styles);
    const struct schema_options options = {.style = styles[choice],
                                           .tokens = tokens,
                                           .token_count = COUNT_OF(tokens),
                                           .fixed_whitespace = choice == 2,
                                           .is_object = choice >= 3};
    struct error err = {0};
    struct json_object *format = choice == 0 ? regex_format(text, &err) : schema_format(text, options, &err);
    if (!format) fuzz_check_refusal(&err);
    const struct span rules = json_span(json_member(format, "grammar"));
    CHECK(!memmem(rules.data, rules.size, " ::=\n", 5)); /* xgrammar refuses an empty rule. */
    json_object_put(format);
}
