/* How a model writes its reasoning and its tool calls: the response_template that reads them, and the grammar
 * that enforces them. Once loaded it does not change, and any thread may use it. */
#pragma once

#include "router/output/template.h"
#include "router/output/tools.h"

struct output_format;

/* The built-in formats, with commas between them. */
const char *output_format_names(void);

/* `chosen` is --output-format: "auto", "none", one of those, or the path of a response_template. With "auto"
 * it takes the folder's response_template, and recognises the rest from the chat template. A model of no
 * known format loads as "none". The last two must outlive the result, which the caller owns. */
struct output_format *output_format_load(const char *chosen, const char *folder,
                                         const struct tokenizer *tokenizer, const struct chat_template *chat,
                                         struct error *err);
void output_format_destroy(struct output_format *format); /* NULL is ignored. */

/* For a response_template of the model's or the user's: the format whose grammar it has, or else "custom". */
const char *output_format_name(const struct output_format *format);

/* NULL for "none". */
const struct response_template *output_format_template(const struct output_format *format);

/* What shapes its grammars and does not follow from the chat template, for a fingerprint. Empty with "auto".
 */
struct span output_format_identity(const struct output_format *format);

/* The folder's response_template if it is used, and else empty. How the file spells it makes no difference.
 */
struct span output_format_folder_template(const struct output_format *format);

/* False unless a control token opens the reasoning. A grammar's text must not match it, or one output could
 * be both reasoning and an answer. */
bool output_format_reasoning_token(const struct output_format *format, uint32_t *id);

/* Whether no JSON text begins as a call does. */
bool output_format_tells_calls_from_json(const struct output_format *format);

struct turn_rules {
    const uint32_t *prompt;
    uint32_t prompt_count;
    const struct tools *tools;
    struct json_object *answer; /* NULL, or the format that the text must have, as for grammars_compile. */
    const uint32_t *ending_ids; /* One of them follows the grammar, which therefore leaves them out. */
    uint32_t ending_count;
    bool only_calls; /* Leaves out the outputs that have an answer in place of calls. */
};

/* Appends the format of the whole output, for grammars_compile, or nothing if the rules leave the output
 * free. Errors begin with the path of a field of the API's request, such as
 * "tools.functions[2].parameters_json: ". */
bool output_format_grammar(const struct output_format *format, const struct turn_rules *rules,
                           struct buffer *out, struct error *err);
