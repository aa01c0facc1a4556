/* Splits one output into content, reasoning and tool calls, as a response_template says. What it releases in
 * all does not depend on how the text was cut into pieces, and its cost grows no faster than the text. One
 * thread at a time. */
#pragma once

#include "router/output/template.h"
#include "router/output/tools.h"

/* As the API's TokenPart. */
enum token_part { PART_NONE, PART_ANSWER, PART_REASONING, PART_UNDECIDED };

/* Each is told of what is new. Text is in whole characters, and lasts only for the call. */
struct output_sink {
    void (*content)(void *context, struct span text);
    void (*reasoning)(void *context, struct span text);
    /* Only of a whole call that is well formed. Any other comes as content. */
    void (*call)(void *context, struct span name, struct span arguments_json);
    void *context;
};

struct output_parser;

struct output_options {
    bool shows_special_tokens; /* Otherwise those outside markers and calls are dropped. */
    /* A grammar has constrained the answer. From its first byte that is no marker it is then content, neither
     * stripped nor searched, up to a closing marker of the content that begins with a control token. White
     * space before an opening marker is not the answer's. Nor, if the template strips the content, are two
     * newlines that follow the output's reasoning. */
    bool constrains_answer;
};

/* Reads the prompt's last turn, of which it releases nothing; a prompt without a start anchor has none.
 * Without tools that may be called, calls are content. It takes time in proportion to that turn and to the
 * tools, so any thread may call it. `template` and `tools` must outlive the result, which the caller owns. */
struct output_parser *output_parser_create(const struct response_template *template, const uint32_t *prompt,
                                           uint32_t prompt_count, const struct tools *tools,
                                           struct output_options options);

/* One in the same state, for another choice. They share what the tools cost, and may end in any order. */
struct output_parser *output_parser_copy(const struct output_parser *parser);
void output_parser_destroy(struct output_parser *parser); /* NULL is ignored. */

/* From now on calls are content, and so is one that has opened and not closed. */
void output_parser_rule_out_calls(struct output_parser *parser);

/* Whether a call is open whose arguments, unlike JSON, would be well formed without their last ones. */
bool output_parser_may_lack_arguments(const struct output_parser *parser);

/* These return the part that the piece belongs to; see the API's TokenPart. */

/* Whole characters from tokens that are neither special nor control tokens. */
enum token_part output_parser_add_text(struct output_parser *parser, struct span text,
                                       const struct output_sink *sink);

/* A special or a control token. */
enum token_part output_parser_add_token(struct output_parser *parser, uint32_t id,
                                        const struct output_sink *sink);

/* Releases all that is left. `ending_id` is NULL, or the id that ended the output: it may complete a marker,
 * but is no text. If the output `was_cut`, as by its length, a call whose closing marker has not come is
 * content. Never returns PART_UNDECIDED. */
enum token_part output_parser_end(struct output_parser *parser, const uint32_t *ending_id, bool was_cut,
                                  const struct output_sink *sink);
