/* What an output_parser holds. parser.c finds the markers, and regions.c deals with the text between them.
 * All places are offsets in the transcript. */
#pragma once

#include "router/output/release.h"
#include "router/output/signatures.h"

#define NOWHERE SIZE_MAX

struct region {
    const struct field *field; /* NULL for text that no field takes. */
    bool is_explicit;          /* A marker opened it, and only its own closing marker counts. */
    bool has_words;
    size_t start, text_start; /* Its opening marker lies between them. */
    /* A closing marker inside a string is passed over, but counts after all if the region is malformed. */
    struct string_scan strings;
    size_t first_passed;
    bool ignores_strings;
};

struct output_parser {
    const struct response_template *template;
    struct signatures *signatures; /* NULL if only the prompt is read. */
    struct output_options options;
    bool takes_calls;
    bool has_turn; /* The prompt is a chat. */

    struct transcript transcript;
    size_t output_start; /* What comes before is the prompt's. */
    size_t output_end;   /* What comes after spells the id that ended the output. */
    enum text_end text_end;

    size_t at;           /* No marker that has yet to be taken begins before this. */
    size_t routed;       /* The text before this has been dealt with. */
    size_t empty_marker; /* Where one of no size last counted; a second there could repeat for ever. */
    struct region region;
    bool is_verbatim; /* Within a constrained answer. */
    uint32_t rewinds;
    size_t reasoning_end, answer_end; /* Of the last bytes that are known to belong to each. */

    struct release release;
    struct regex_run run;
    struct buffer scratch;
};

static inline struct span parser_text(const struct output_parser *parser)
{
    return buffer_span(&parser->transcript.text);
}

static inline bool region_is(const struct region *region, enum field_kind kind)
{
    return region->field && region->field->kind == kind;
}

/* As marker_match. The output's end may be the place before the id that ended it, or the one after. */
enum match_result parser_match(struct output_parser *parser, const struct marker *marker, size_t at,
                               size_t *end);

/* Whether its text waits for its end. */
bool region_is_held(const struct output_parser *parser);

/* In these, the sink is NULL while the prompt is read. */

/* Deals with the text up to `at`, as far as its region allows that yet. */
void region_take_text(struct output_parser *parser, const struct output_sink *sink);

/* Opens the field's region, whose marker reaches from `at` to `end`. With no field, that is only passed over,
 * and the implicit region follows. */
void region_open(struct output_parser *parser, const struct field *field, size_t end,
                 const struct output_sink *sink);

/* Whether the closing marker at `at` is text, because it stands in a string. */
bool region_passes_marker(struct output_parser *parser);

/* Ends the region at `at`. `marker_end` is NOWHERE unless its closing marker begins there. Returns false if
 * the region has instead gone back to a marker that it passed. */
bool region_close(struct output_parser *parser, size_t marker_end, const struct output_sink *sink);

/* Releases the text from `start` to `end` as content, with every token's spelling. */
void region_spell_out(struct output_parser *parser, size_t start, size_t end, const struct output_sink *sink);
