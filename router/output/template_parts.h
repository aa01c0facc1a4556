/* What a loaded response_template holds, for the files that implement template.h and parser.h. */
#pragma once

#include "router/output/marker.h"
#include "router/output/reader.h"
#include "router/output/template.h"
#include "router/output/transcript.h"

enum field_kind { FIELD_CONTENT, FIELD_REASONING, FIELD_CALLS, FIELD_OTHER };

struct field {
    const char *name;
    enum field_kind kind;
    struct marker open, close;
    const struct reader *reader;
    const struct datum *transform; /* NULL if there is none. */
    bool transforms_each, repeats;
    bool streams;     /* Its value is its text, which can therefore be released as it comes. */
    struct span join; /* `data` is NULL if there is none. */
};

struct response_template {
    struct arena arena;
    struct control_tokens controls;
    struct marker start;
    struct field *fields; /* By name, which settles ties between markers. */
    size_t field_count;
    const struct field *implicit; /* NULL, or the one that has no opening marker. */
    const struct field *content;  /* Never NULL, though it may be none of `fields`. */
    bool first_bytes[256];        /* Those of every marker. */
};

/* Puts what follows the prompt's last start anchor into an empty transcript. False if there is no anchor. */
bool template_read_last_turn(const struct response_template *template, const uint32_t *prompt, uint32_t count,
                             struct transcript *turn);
