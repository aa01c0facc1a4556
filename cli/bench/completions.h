/* The bodies of a streamed call to /v1/completions. No I/O. */
#pragma once

#include "cli/bench/target.h"
#include "common/buffer.h"

void completions_write_request(struct buffer *body, const char *model, const struct load *load,
                               const struct bench_request *request);

/* Records the server-sent events that are whole in `pending`, and takes them from it. The first
 * system_fingerprint goes into `fingerprint`, and another after it is an error. */
bool completions_read_events(struct buffer *pending, double now_seconds, struct timeline *timeline,
                             struct buffer *fingerprint, struct error *err);
