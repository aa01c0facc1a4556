/* The fields of a request, each described once. The HTTP front end reads its parameters by this table and
 * names its errors by it, validation and the workers' check of a plan take their ranges from it, and the
 * command line its flags. A plan carries `struct sampling` whole.
 *
 * So a new number needs a field in inference.proto, a member of `struct sampling` and a row here. */
#pragma once

#include "common/error.h"
#include "common/sampling.h"
#include "common/span.h"

/* The comments give the schema's type. */
enum field_type {
    FIELD_NUMBER,  /* float */
    FIELD_COUNT,   /* uint32. If `least` is -1, JSON may say that for 0. */
    FIELD_INTEGER, /* int64 */
    FIELD_SWITCH,  /* bool */
    FIELD_TEXT,    /* string */
    FIELD_TEXTS,   /* repeated string */
    FIELD_IDS,     /* repeated uint32 */
    FIELD_OTHER,   /* It has a reader of its own. */
};

struct request_field {
    const char *name; /* In JSON. With dashes for its underscores, it is the flag. */
    const char *path; /* From a GenerateRequest. */
    enum field_type type;
    bool is_sampling;       /* It is a member of `struct sampling` too, */
    size_t sampling_offset; /* at this place. */
    double least, most;     /* Of a number or an integer, or of each one within the field. */
    const char *help;       /* For its flag; NULL if it has none. */
    bool score_has_flag;    /* Not only `generate` and `chat`. A ScoreRequest has the same path. */
};

enum { MAX_REQUEST_FIELDS = 48 };

/* Ends with a row that has no name. */
extern const struct request_field request_fields[];

/* The name must be in the table. */
const struct request_field *request_field_named(const char *name);

/* The row whose path `text` begins with, or NULL. */
const struct request_field *request_field_at(struct span text);

static inline bool request_field_is_of_chat(const struct request_field *field)
{
    return span_starts_with(span_of(field->path), span_of("prompt.chat."));
}

/* NaN fails. `written` is the client's own spelling of the number, or NULL. */
bool request_field_check(const struct request_field *field, double value, const char *written,
                         struct error *err);

bool sampling_check(const struct sampling *sampling, struct error *err);
