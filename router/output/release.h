/* Gathers the regions' text into the content and the reasoning, strips and joins it, and hands it to a sink
 * in order. */
#pragma once

#include "router/output/parser.h"
#include "router/output/template_parts.h"

/* A zeroed one has had no text. */
struct release {
    struct release_stream {
        bool had_region, is_in_region, has_words;
        struct buffer spaces; /* They are released only if words follow. */
    } streams[2];             /* By enum field_kind. */
    struct buffer ready;
    enum field_kind ready_kind;
};

/* In these, `field` is one of content or reasoning. With no sink, the text is the prompt's: it counts as
 * having been released. */

/* Does nothing within a region. */
void release_begin_region(struct release *release, const struct field *field, const struct output_sink *sink);
void release_end_region(struct release *release, const struct field *field);

/* These begin a region if there is text. The second neither strips nor joins. */
void release_text(struct release *release, const struct field *field, struct span text,
                  const struct output_sink *sink);
void release_verbatim(struct release *release, struct span content, const struct output_sink *sink);

/* Tells the sink of the text that is ready. */
void release_deliver(struct release *release, const struct output_sink *sink);

/* The caller frees the result. */
struct release release_copy(const struct release *release);
void release_free(struct release *release);
