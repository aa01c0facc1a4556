/* HTTP requests to the hub, each sent once. The token goes to the endpoint alone, wherever a redirect leads.
 */
#pragma once

#include <stdint.h>

#include "cli/hub/names.h"
#include "cli/hub/setback.h"

#define SIZE_UNKNOWN UINT64_MAX

struct remote_file {
    char commit[SHA256_DIGITS + 1];
    char etag[2 * SHA256_DIGITS]; /* Safe as a file's name. For a large file, its SHA-256. */
    uint64_t size_bytes;          /* A proxy may make it SIZE_UNKNOWN. */
};

/* Takes the bytes at `offset` of a file. They begin at 0 if the server cannot send a range. */
typedef bool remote_sink(void *context, uint64_t offset, struct span bytes, struct error *err);

struct remote;

/* Borrows `environment`. */
struct remote *remote_create(const struct hub_environment *environment);
void remote_destroy(struct remote *remote);

/* After SETBACK_NO_FILE, `file` has the commit that lacks it, or none if the hub does not say. */
bool remote_describe(struct remote *remote, const char *url, long timeout_seconds, struct remote_file *file,
                     struct error *err);
bool remote_fetch(struct remote *remote, const char *url, uint64_t offset, remote_sink *sink, void *context,
                  struct error *err);

/* Appends one page of a listing, and sets `*next_url` to that of the next, for the caller to free, or NULL.
 */
bool remote_read_page(struct remote *remote, const char *url, long timeout_seconds, struct buffer *page,
                      char **next_url, struct error *err);

/* Why the last request failed. */
struct setback remote_setback(const struct remote *remote);
