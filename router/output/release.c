#include "router/output/release.h"

#include "common/numbers.h"

void release_deliver(struct release *release, const struct output_sink *sink)
{
    if (release->ready.size == 0) return;
    (release->ready_kind == FIELD_REASONING ? sink->reasoning : sink->content)(sink->context,
                                                                               buffer_span(&release->ready));
    buffer_truncate(&release->ready, 0);
}

static void make_ready(struct release *release, enum field_kind kind, struct span text,
                       const struct output_sink *sink)
{
    if (!sink || text.size == 0) return;
    if (kind != release->ready_kind) release_deliver(release, sink);
    release->ready_kind = kind;
    buffer_append(&release->ready, text);
}

void release_begin_region(struct release *release, const struct field *field, const struct output_sink *sink)
{
    struct release_stream *stream = &release->streams[field->kind];
    if (stream->is_in_region) return;
    if (stream->had_region) make_ready(release, field->kind, field->join, sink);
    stream->had_region = stream->is_in_region = true;
}

/* Without a join, the regions are stripped as one text, so that white space still parts their words. */
void release_end_region(struct release *release, const struct field *field)
{
    struct release_stream *stream = &release->streams[field->kind];
    stream->is_in_region = false;
    if (!field->join.data) return;
    stream->has_words = false;
    buffer_truncate(&stream->spaces, 0);
}

void release_text(struct release *release, const struct field *field, struct span text,
                  const struct output_sink *sink)
{
    struct release_stream *stream = &release->streams[field->kind];
    if (text.size == 0) return;
    release_begin_region(release, field, sink);
    const bool strips = field->streams && field->reader->strips;
    if (strips && !stream->has_words) text = text_strip_left(text);
    const struct span words = strips ? text_strip_right(text) : text;
    if (words.size > 0) {
        make_ready(release, field->kind, buffer_span(&stream->spaces), sink);
        make_ready(release, field->kind, words, sink);
        buffer_truncate(&stream->spaces, 0);
        stream->has_words = true;
    }
    if (sink && words.size < text.size) buffer_append(&stream->spaces, span_from(text, words.size));
}

void release_verbatim(struct release *release, struct span content, const struct output_sink *sink)
{
    make_ready(release, FIELD_CONTENT, content, sink);
}

struct release release_copy(const struct release *release)
{
    struct release copy = *release;
    copy.ready = (struct buffer){0};
    for (size_t i = 0; i < COUNT_OF(copy.streams); i++) {
        copy.streams[i].spaces = (struct buffer){0};
        if (release->streams[i].spaces.size > 0)
            buffer_append(&copy.streams[i].spaces, buffer_span(&release->streams[i].spaces));
    }
    return copy;
}

void release_free(struct release *release)
{
    for (size_t i = 0; i < COUNT_OF(release->streams); i++) buffer_free(&release->streams[i].spaces);
    buffer_free(&release->ready);
}
