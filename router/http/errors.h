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

/* Appends {"error": {...}}. A field of the gRPC API is named as the HTTP API spells it. */
void write_error(struct buffer *out, const struct error *err);
