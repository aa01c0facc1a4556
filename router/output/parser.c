/* The parser tries each place of the text in turn for a marker, and waits there while the answer depends on
 * what follows. So no decision depends on how the text arrived. */
#include "router/output/parser_state.h"

#include "common/memory.h"
#include "common/numbers.h"

/* What begins at one place. */
struct finding {
    bool is_found;
    const struct field *opened; /* NULL if it is the region's closing marker, or the start anchor. */
    bool is_anchor;
    size_t end;
    size_t pending_count, pending_calls, pending_reasoning;
};

enum match_result parser_match(struct output_parser *parser, const struct marker *marker, size_t at,
                               size_t *end)
{
    const struct span text = parser_text(parser);
    const enum match_result result = marker_match(marker, &parser->run, text, at, parser->text_end, end);
    if (result != MATCH_NONE || parser->output_end >= text.size || at > parser->output_end) return result;
    return marker_match(marker, &parser->run, text_between(text, 0, parser->output_end), at, parser->text_end,
                        end);
}

/* An answer may speak of <think>. But a special token is never mere text, and a field that repeats is meant
 * to alternate with others. */
static bool reasoning_may_open(const struct output_parser *parser, const struct field *field, size_t at)
{
    /* Outside a chat, a grammar leaves no room for reasoning. */
    if (parser->options.constrains_answer && !parser->has_turn) return false;
    const bool answer_is_due = parser->options.constrains_answer && parser->reasoning_end > 0;
    return (!parser->region.has_words && !answer_is_due) || field->repeats ||
           (at < parser->transcript.sources.size &&
            parser->transcript.sources.data[at] == FROM_SPECIAL_TOKEN);
}

static bool may_open(const struct output_parser *parser, const struct field *field, size_t at)
{
    if (!marker_exists(&field->open)) return false;
    if (field->kind == FIELD_REASONING) return reasoning_may_open(parser, field, at);
    return field->kind != FIELD_CALLS || parser->takes_calls;
}

/* The longest marker wins, and of equals the first to be tried. */
static void try_marker(struct output_parser *parser, const struct marker *marker, const struct field *opened,
                       struct finding *finding)
{
    size_t end;
    const enum match_result result = parser_match(parser, marker, parser->at, &end);
    if (result == MATCH_PENDING) {
        finding->pending_count++;
        finding->pending_calls += opened && opened->kind == FIELD_CALLS;
        finding->pending_reasoning += opened && opened->kind == FIELD_REASONING;
    }
    if (result != MATCH_FOUND || (finding->is_found && end <= finding->end)) return;
    if (!parser->region.is_explicit && end == parser->at && parser->empty_marker == end) return;
    finding->is_found = true;
    finding->opened = opened;
    finding->is_anchor = marker == &parser->template->start;
    finding->end = end;
}

static struct finding find_marker(struct output_parser *parser)
{
    const struct response_template *template = parser->template;
    const struct region *region = &parser->region;
    const struct buffer *sources = &parser->transcript.sources;
    struct finding finding = {0};
    if (parser->is_verbatim) {
        if (parser->at < sources->size && sources->data[parser->at] != FROM_TEXT)
            try_marker(parser, &template->content->close, NULL, &finding);
        return finding;
    }
    for (size_t i = 0; !region->is_explicit && i < template->field_count; i++)
        if (may_open(parser, &template->fields[i], parser->at))
            try_marker(parser, &template->fields[i].open, &template->fields[i], &finding);
    /* Where no field takes the text between regions, it may hold the header of the model's next message. */
    try_marker(parser, region->field ? &region->field->close : &template->start, NULL, &finding);
    return finding;
}

/* False if the marker is only text. */
static bool take_marker(struct output_parser *parser, const struct finding *finding,
                        const struct output_sink *sink)
{
    const bool closes = !finding->opened && !finding->is_anchor;
    if (closes && region_passes_marker(parser)) return false;
    if (!parser->region.is_explicit && finding->end == parser->at) parser->empty_marker = parser->at;
    if (!region_close(parser, closes ? finding->end : NOWHERE, sink)) return true;
    if (!closes) region_open(parser, finding->opened, finding->end, sink);
    return true;
}

/* Without their special tokens, the words of a marker that the limit has cut short would pass for an answer.
 * Such a marker is left out, unless it can only be a call's. Returns whether there is one. */
static bool take_cut_marker(struct output_parser *parser, const struct output_sink *sink)
{
    const size_t size = parser_text(parser).size;
    if (parser->text_end != TEXT_IS_CUT || parser->region.is_explicit || region_is_held(parser) ||
        parser->options.shows_special_tokens ||
        parser->transcript.sources.data[parser->at] != FROM_SPECIAL_TOKEN)
        return false;
    parser->text_end = TEXT_GOES_ON;
    const struct finding finding = find_marker(parser);
    parser->text_end = TEXT_IS_CUT;
    if (finding.pending_count == 0) return false;
    if (finding.pending_calls == finding.pending_count) region_spell_out(parser, parser->at, size, sink);
    if (finding.pending_reasoning == finding.pending_count) parser->reasoning_end = size;
    parser->at = parser->routed = size;
    return true;
}

static void scan(struct output_parser *parser, const struct output_sink *sink)
{
    const struct span text = parser_text(parser);
    for (;;) {
        const struct region *region = &parser->region;
        const bool *first_bytes = region->is_explicit && !parser->is_verbatim
                                      ? region->field->close.first_bytes
                                      : parser->template->first_bytes;
        while (parser->at < text.size && !first_bytes[(uint8_t)text.data[parser->at]]) parser->at++;
        region_take_text(parser, sink); /* It decides which markers count. */
        if (parser->at == text.size) return;
        const struct finding finding = find_marker(parser);
        if (finding.pending_count > 0) return;
        if (!(finding.is_found ? take_marker(parser, &finding, sink) : take_cut_marker(parser, sink)))
            parser->at++;
    }
}

static struct output_parser *begin(const struct response_template *template, const uint32_t *prompt,
                                   uint32_t count, bool takes_calls)
{
    struct output_parser *parser = NEW(struct output_parser);
    parser->template = template;
    parser->takes_calls = takes_calls;
    parser->transcript.controls = &template->controls;
    parser->has_turn = template_read_last_turn(template, prompt, count, &parser->transcript);
    parser->output_start = parser_text(parser).size;
    parser->output_end = parser->empty_marker = NOWHERE;
    region_open(parser, NULL, 0, NULL);
    return parser;
}

static bool is_reasoning_at_end(struct output_parser *parser)
{
    if (parser->region.is_explicit) return region_is(&parser->region, FIELD_REASONING);
    const struct finding finding = find_marker(parser);
    if (finding.opened) return finding.opened->kind == FIELD_REASONING;
    return region_is(&parser->region, FIELD_REASONING) && parser->region.start == 0;
}

enum turn_opening response_template_opening(const struct response_template *template, const uint32_t *prompt,
                                            uint32_t count)
{
    struct output_parser *parser = begin(template, prompt, count, true);
    const bool has_turn = parser->has_turn;
    parser->text_end = TEXT_ENDS;
    scan(parser, NULL);
    const bool is_blank = text_strip_left(parser_text(parser)).size == 0;
    const bool is_reasoning = is_reasoning_at_end(parser);
    output_parser_destroy(parser);
    if (!has_turn) return OPENS_NO_TURN;
    return is_reasoning ? OPENS_IN_REASONING : is_blank ? OPENS_TURN : OPENS_IN_ANSWER;
}

struct output_parser *output_parser_create(const struct response_template *template, const uint32_t *prompt,
                                           uint32_t prompt_count, const struct tools *tools,
                                           struct output_options options)
{
    struct output_parser *parser = begin(template, prompt, prompt_count, tools_may_be_called(tools));
    if (parser->takes_calls) parser->signatures = signatures_create(tools);
    parser->options = options;
    scan(parser, NULL);
    return parser;
}

struct output_parser *output_parser_copy(const struct output_parser *parser)
{
    struct output_parser *copy = memory_duplicate(parser, sizeof *parser);
    if (copy->signatures) signatures_share(copy->signatures);
    copy->transcript = transcript_copy(&parser->transcript);
    copy->release = release_copy(&parser->release);
    copy->run = (struct regex_run){0};
    copy->scratch = (struct buffer){0};
    return copy;
}

void output_parser_destroy(struct output_parser *parser)
{
    if (!parser) return;
    if (parser->signatures) signatures_release(parser->signatures);
    transcript_free(&parser->transcript);
    release_free(&parser->release);
    regex_run_free(&parser->run);
    buffer_free(&parser->scratch);
    free(parser);
}

void output_parser_rule_out_calls(struct output_parser *parser)
{
    parser->takes_calls = false;
    if (region_is(&parser->region, FIELD_CALLS)) region_open(parser, NULL, parser->region.start, NULL);
}

bool output_parser_may_lack_arguments(const struct output_parser *parser)
{
    return region_is(&parser->region, FIELD_CALLS) && !reader_is_typed(parser->region.field->reader);
}

static bool may_begin_with_several_bytes(const struct marker *marker)
{
    for (size_t byte = 0xc0; byte < COUNT_OF(marker->first_bytes); byte++)
        if (marker->first_bytes[byte]) return true;
    return false;
}

/* An empty piece stands for part of a character. */
static bool may_become_reasoning(struct output_parser *parser, const struct field *field, bool is_empty)
{
    const size_t size = parser_text(parser).size;
    if (field->kind != FIELD_REASONING) return false;
    for (size_t at = parser->at, end; at < size; at++)
        if (may_open(parser, field, at) && parser_match(parser, &field->open, at, &end) != MATCH_NONE)
            return true;
    return is_empty && may_open(parser, field, size) && may_begin_with_several_bytes(&field->open);
}

static enum token_part part_in_reasoning(const struct output_parser *parser, bool is_empty)
{
    const struct region *region = &parser->region;
    const struct regex *close = region->field->close.pattern;
    const bool may_be_answer = !region->is_explicit || (close && (is_empty || regex_looks_ahead(close)));
    return parser->at < parser_text(parser).size && may_be_answer ? PART_UNDECIDED : PART_REASONING;
}

/* Of the piece from `start` to the end. One that has words of the answer after the reasoning is the answer's.
 */
static enum token_part part_from(struct output_parser *parser, size_t start)
{
    const bool is_empty = start == parser_text(parser).size;
    if (parser->is_verbatim) return PART_ANSWER;
    if (region_is(&parser->region, FIELD_REASONING)) return part_in_reasoning(parser, is_empty);
    if (parser->region.is_explicit || parser->answer_end > MAX(start, parser->reasoning_end))
        return PART_ANSWER;
    if (parser->reasoning_end > start) return PART_REASONING;
    for (size_t i = 0; i < parser->template->field_count; i++)
        if (may_become_reasoning(parser, &parser->template->fields[i], is_empty)) return PART_UNDECIDED;
    return PART_ANSWER;
}

static enum token_part take_piece(struct output_parser *parser, size_t start, const struct output_sink *sink)
{
    scan(parser, sink);
    release_deliver(&parser->release, sink);
    return part_from(parser, start);
}

enum token_part output_parser_add_text(struct output_parser *parser, struct span text,
                                       const struct output_sink *sink)
{
    const size_t start = parser_text(parser).size;
    transcript_add_text(&parser->transcript, text);
    return take_piece(parser, start, sink);
}

enum token_part output_parser_add_token(struct output_parser *parser, uint32_t id,
                                        const struct output_sink *sink)
{
    const size_t start = parser_text(parser).size;
    transcript_add_tokens(&parser->transcript, &id, 1);
    return take_piece(parser, start, sink);
}

/* A closing marker such as `$` may still match, with no size. False if the region has gone back. */
static bool close_last_region(struct output_parser *parser, const struct output_sink *sink)
{
    const struct field *field = parser->region.field;
    size_t end;
    const bool is_closed = field && parser->text_end == TEXT_ENDS &&
                           parser_match(parser, &field->close, parser->at, &end) == MATCH_FOUND;
    return region_close(parser, is_closed ? end : NOWHERE, sink);
}

enum token_part output_parser_end(struct output_parser *parser, const uint32_t *ending_id, bool was_cut,
                                  const struct output_sink *sink)
{
    const size_t size = parser_text(parser).size;
    parser->output_end = size;
    parser->text_end = was_cut ? TEXT_IS_CUT : TEXT_ENDS;
    if (ending_id) transcript_add_tokens(&parser->transcript, ending_id, 1);
    scan(parser, sink);
    const bool ends_reasoning = parser->reasoning_end > MAX(parser->answer_end, parser->output_start) &&
                                parser->reasoning_end == parser_text(parser).size;
    const bool is_reasoning = ends_reasoning || region_is(&parser->region, FIELD_REASONING);
    while (!close_last_region(parser, sink)) scan(parser, sink);
    release_deliver(&parser->release, sink);
    return is_reasoning ? PART_REASONING : PART_ANSWER;
}
