#include "router/grammar/schema/style.h"

#include "common/numbers.h"
#include "router/grammar/schema/text.h"

static const struct style styles[] = {
    {"qwen_xml",
     "<parameter=",
     ">\n",
     "",
     "",
     "\n</parameter>\n",
     false,
     {"</parameter>", "</tool_call>"},
     true},
    {"glm_xml",
     "<arg_key>",
     "</arg_key>",
     "<arg_value>",
     "<arg_value>",
     "</arg_value>",
     true,
     {"</arg_value>", "</tool_call>"},
     false},
    {"deepseek_xml",
     "<｜DSML｜parameter name=\"",
     "\" string=\"",
     "true\">",
     "false\">",
     "</｜DSML｜parameter>\n",
     false,
     {"</｜DSML｜"},
     false},
    {"gemma", NULL, NULL, "<|\"|>", NULL, "<|\"|>", false, {"<|\"|>", "<tool_call|>"}, false},
};

const struct style *style_named(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(styles); i++)
        if (strcmp(name, styles[i].name) == 0) return &styles[i];
    return NULL;
}

bool style_is_untyped(const struct style *style)
{
    return style->key_start && strcmp(style->string_start, style->value_start) == 0;
}

static const struct schema_token *longest_token(const struct schema_options *options, struct span text)
{
    const struct schema_token *longest = NULL;
    for (size_t i = 0; i < options->token_count; i++) {
        const struct schema_token *token = &options->tokens[i];
        if (token->text.size > (longest ? longest->text.size : 0) && span_starts_with(text, token->text))
            longest = token;
    }
    return longest;
}

void style_write_marker(struct buffer *out, const struct schema_options *options, const char *marker)
{
    struct span rest = span_of(marker);
    for (size_t at = 0; at < rest.size;) {
        const struct schema_token *token = longest_token(options, span_from(rest, at));
        if (token && at > 0) text_write_literal(out, (struct span){rest.data, at});
        if (token) {
            buffer_printf(out, " Token(%u)", token->id);
            rest = span_from(rest, at + token->text.size);
        }
        at = token ? 0 : at + 1;
    }
    if (rest.size > 0) text_write_literal(out, rest);
}
