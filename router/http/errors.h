/* Errors as OpenAI's clients expect them. */
#pragma once

#include "common/buffer.h"
#include "common/error.h"

int error_status(const struct error *err);

/* Tells a client when to try again, or not to: left to itself, OpenAI's retries every 409 and 500. */
struct retry_header {
    const char *name, *value;
};

struct retry_header retry_header(int status);

/* How a message begins, and what to put there. Each "[]" stands for an index, which is carried over. */
struct renaming {
    const char *from, *to;
};

/* Applies the first that fits, of a list that ends with a zeroed one. Returns whether any did. */
bool error_rename(struct error *err, const struct renaming *renamings);

/* Names a field of the gRPC API as write_error would, for a route that has yet other names. */
void error_name_for_http(struct error *err);

/* Appends {"error": {...}}. A field of the gRPC API is named as the HTTP API spells it. */
void write_error(struct buffer *out, const struct error *err);
