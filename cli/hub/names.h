/* Names that come from a user or from the hub, and go into URLs and paths. */
#pragma once

#include "common/buffer.h"

enum { SHA1_DIGITS = 40, SHA256_DIGITS = 64 };

/* NAME or OWNER/NAME, by the hub's rules. It needs no escaping. */
bool is_model_name(const char *name);

/* A file's or a revision's name: a relative path that stays inside its folder, and that a terminal can show.
 */
bool is_plain_path(struct span path);

/* A commit's whole hash, as the cache spells it. */
bool is_commit(const char *text);
bool is_sha256(const char *text);

/* Appends `name` as a part of a URL. */
void append_escaped(struct buffer *url, const char *name, bool keep_slashes);
