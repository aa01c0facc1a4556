#include "router/output/parser_state.h"

#include "common/numbers.h"
#include "common/utf8.h"
#include "router/output/region_value.h"

enum {
    MAX_REWINDS = 16, /* For one output. Each may read the rest of it again. */
    MAX_LAYOUT_BYTES = 16,
};

/* The sink for what ends at `end`: none if the prompt had it. */
static const struct output_sink *sink_up_to(const struct output_parser *parser, size_t end,
                                            const struct output_sink *sink)
{
    return end > parser->output_start ? sink : NULL;
}

static bool is_constrained(const struct output_parser *parser, const struct field *field)
{
    return field->kind == FIELD_CONTENT && parser->options.constrains_answer;
}

bool region_is_held(const struct output_parser *parser)
{
    const struct field *field = parser->region.field;
    return field && !field->streams && !is_constrained(parser, field) && !parser->is_verbatim;
}

static const struct field *destination(const struct output_parser *parser)
{
    const bool is_reasoning = region_is(&parser->region, FIELD_REASONING) && !parser->is_verbatim;
    return is_reasoning ? parser->region.field : parser->template->content;
}

static void release(struct output_parser *parser, struct span text, const struct output_sink *sink)
{
    const struct field *field = destination(parser);
    if (sink && text.size > 0 && is_constrained(parser, field)) {
        parser->is_verbatim = true;
        release_verbatim(&parser->release, text, sink);
        return;
    }
    /* White space between regions is layout, which only a field that strips will leave out by itself. */
    const bool keeps_spaces = !field->streams || !field->reader->strips || field->join.data;
    if (!parser->region.field && !parser->region.has_words && keeps_spaces) text = text_strip_left(text);
    parser->region.has_words = parser->region.has_words || text_strip_left(text).size > 0;
    release_text(&parser->release, field, text, sink);
}

/* Returns whether the text has more than white space. */
static bool release_between(struct output_parser *parser, size_t start, size_t end, bool with_special_tokens,
                            const struct output_sink *sink)
{
    end = MIN(end, parser->output_end);
    bool has_words = false;
    for (size_t part_end; start < end; start = part_end) {
        part_end = start < parser->output_start ? MIN(end, parser->output_start) : end;
        buffer_truncate(&parser->scratch, 0);
        transcript_write(&parser->transcript, start, part_end, with_special_tokens, &parser->scratch);
        has_words = has_words || text_strip_left(buffer_span(&parser->scratch)).size > 0;
        release(parser, buffer_span(&parser->scratch), sink_up_to(parser, part_end, sink));
    }
    return has_words;
}

static void note_part(struct output_parser *parser, size_t end)
{
    *(region_is(&parser->region, FIELD_REASONING) ? &parser->reasoning_end : &parser->answer_end) = end;
}

static void route_up_to(struct output_parser *parser, size_t end, const struct output_sink *sink)
{
    if (parser->routed >= end) return;
    if (release_between(parser, parser->routed, end, parser->options.shows_special_tokens, sink))
        note_part(parser, end);
    parser->routed = end;
}

static bool awaits_constrained_answer(const struct output_parser *parser)
{
    return is_constrained(parser, destination(parser)) && !parser->is_verbatim && !parser->region.is_explicit;
}

/* A grammar lets a model leave a blank line after its reasoning. A template that strips the content has no
 * other way to say that this is not the answer's. */
static void skip_blank_line(struct output_parser *parser)
{
    if (parser->routed != parser->reasoning_end || parser->routed <= parser->output_start ||
        !parser->template->content->reader->strips)
        return;
    const size_t end = MIN(parser->routed + 2, parser->at);
    while (parser->routed < end && parser_text(parser).data[parser->routed] == '\n') parser->routed++;
}

/* White space before an opening marker is layout, so it does not yet begin a constrained answer. */
static void take_text(struct output_parser *parser, bool marker_may_open, const struct output_sink *sink)
{
    if (region_is_held(parser)) return;
    route_up_to(parser, MIN(parser->at, parser->output_start), sink);
    if (awaits_constrained_answer(parser)) {
        const struct span text = text_between(parser_text(parser), parser->routed, parser->at);
        if (marker_may_open && text.size <= MAX_LAYOUT_BYTES && text_strip_left(text).size == 0) return;
        skip_blank_line(parser);
    }
    route_up_to(parser, parser->at, sink);
}

void region_take_text(struct output_parser *parser, const struct output_sink *sink)
{
    take_text(parser, true, sink);
}

void region_spell_out(struct output_parser *parser, size_t start, size_t end, const struct output_sink *sink)
{
    release_between(parser, start, end, true, sink);
}

static const struct field *implicit_field(const struct output_parser *parser)
{
    const struct field *field = parser->template->implicit;
    return field && field->kind == FIELD_CALLS && !parser->takes_calls ? NULL : field;
}

void region_open(struct output_parser *parser, const struct field *field, size_t end,
                 const struct output_sink *sink)
{
    parser->region = (struct region){
        .field = field ? field : implicit_field(parser),
        .is_explicit = field != NULL,
        .start = field ? parser->at : end,
        .text_start = end,
        .first_passed = NOWHERE,
        .ignores_strings = parser->rewinds >= MAX_REWINDS,
    };
    parser->at = parser->routed = end;
    if (!field) return;
    parser->is_verbatim = false;
    note_part(parser, end);
    if (field->streams && !is_constrained(parser, field))
        release_begin_region(&parser->release, field, sink_up_to(parser, end, sink));
}

bool region_passes_marker(struct output_parser *parser)
{
    struct region *region = &parser->region;
    if (!region_is_held(parser) || region->ignores_strings || !reader_is_typed(region->field->reader) ||
        !notation_ends_in_string(&region->field->reader->notation,
                                 text_between(parser_text(parser), region->text_start, parser->at),
                                 &region->strings))
        return false;
    region->first_passed = MIN(region->first_passed, parser->at);
    return true;
}

static struct span held_text(const struct output_parser *parser)
{
    const size_t end = MIN(parser->at, parser->output_end);
    return text_between(parser_text(parser), MIN(parser->region.text_start, end), end);
}

/* Matching a marker again is simpler than keeping its groups in a form that a copy can share. */
static void add_captures(struct output_parser *parser, const struct marker *marker, size_t at,
                         struct arena *arena, struct datum_items *captures)
{
    size_t end;
    if (marker->pattern && parser_match(parser, marker, at, &end) == MATCH_FOUND)
        captures_add(captures, marker, &parser->run, parser_text(parser), arena);
}

static bool read_held(struct output_parser *parser, bool is_closed, struct arena *arena, struct datum *value)
{
    const struct field *field = parser->region.field;
    struct datum_items items = {0};
    add_captures(parser, &field->open, parser->region.start, arena, &items);
    if (is_closed) add_captures(parser, &field->close, parser->at, arena, &items);
    const struct datum captures = datum_object(&items, false, arena);
    return region_value(field, held_text(parser), &captures, arena, value);
}

static bool release_calls(struct output_parser *parser, const struct datum *value, struct arena *arena,
                          const struct output_sink *sink)
{
    if (!parser->signatures) return true;
    struct datum_items calls = {0};
    const bool ok = region_calls(parser->region.field, value, parser->signatures, arena, &calls);
    for (size_t i = 0; ok && sink && i < calls.count; i++) {
        parser->options.constrains_answer = false; /* The model has chosen calls over an answer. */
        buffer_truncate(&parser->scratch, 0);
        datum_write(&calls.at[i], &parser->scratch);
        release_deliver(&parser->release, sink);
        sink->call(sink->context, calls.at[i].key, buffer_span(&parser->scratch));
    }
    free(calls.at);
    return ok;
}

/* Content and reasoning are text, so any other value comes as JSON. */
static void release_value(struct output_parser *parser, const struct datum *value,
                          const struct output_sink *sink)
{
    buffer_truncate(&parser->scratch, 0);
    if (value->kind == DATUM_STRING)
        utf8_repair(&parser->scratch, value->text, false);
    else if (value->kind != DATUM_NULL)
        datum_write(value, &parser->scratch);
    release_begin_region(&parser->release, parser->region.field, sink);
    release(parser, buffer_span(&parser->scratch), sink);
}

/* False if the region has no value that a reply can hold. */
static bool release_held(struct output_parser *parser, bool is_closed, const struct output_sink *sink)
{
    const struct region *region = &parser->region;
    const bool is_blank = text_strip_left(held_text(parser)).size == 0;
    if (is_blank && (!region->is_explicit || region->field->kind == FIELD_OTHER)) return true;
    const bool was_cut =
        parser->text_end == TEXT_IS_CUT && !is_closed && parser->at == parser_text(parser).size;
    if (was_cut || region->field->kind == FIELD_OTHER) return false;
    struct arena arena = {0};
    struct datum value;
    bool ok = read_held(parser, is_closed, &arena, &value);
    if (ok && region->field->kind == FIELD_CALLS)
        ok = release_calls(parser, &value, &arena, sink);
    else if (ok)
        release_value(parser, &value, sink);
    arena_free(&arena);
    return ok;
}

static void rewind_region(struct output_parser *parser)
{
    parser->at = parser->region.first_passed;
    parser->region.first_passed = NOWHERE;
    parser->region.ignores_strings = true;
    parser->rewinds++;
}

bool region_close(struct output_parser *parser, size_t marker_end, const struct output_sink *sink)
{
    const struct region *region = &parser->region;
    const bool is_closed = marker_end != NOWHERE;
    const size_t end = is_closed ? marker_end : parser->at;
    take_text(parser, !is_closed && parser->at < parser_text(parser).size, sink);
    parser->is_verbatim = false;
    if (region_is_held(parser) && !release_held(parser, is_closed, sink_up_to(parser, end, sink))) {
        if (region->first_passed != NOWHERE) {
            rewind_region(parser);
            return false;
        }
        if (region->field->kind <= FIELD_REASONING)
            region_spell_out(parser, region->text_start, parser->at, sink);
        else
            region_spell_out(parser, region->start, end, sink);
    }
    if (region->is_explicit || (is_closed && region_is(region, FIELD_REASONING))) note_part(parser, end);
    release_end_region(&parser->release, destination(parser));
    region_open(parser, NULL, end, sink);
    return true;
}
