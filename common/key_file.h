/* A file of API keys, one to a line, as KEY or as KEY caller=NAME. Blank lines, lines that begin with #, and
 * the blanks around a key do not count. No message quotes the file. */
#pragma once

#include "common/buffer.h"
#include "common/error.h"

enum { MAX_API_KEYS = 4096, MAX_API_KEY_BYTES = 4096, MAX_KEY_NAME_BYTES = 255 };

struct api_key {
    struct span text;   /* Visible ASCII, so it can stand in a header. */
    struct span caller; /* Visible ASCII too, or empty. */
    uint32_t line;      /* From 1. */
};

struct key_file {
    struct buffer text; /* Owns the keys' bytes. */
    struct api_key *keys;
    size_t count, capacity;
};

/* Fills a zeroed `file` with at least one key. Free it even after a failure. */
bool key_file_read(const char *path, struct key_file *file, struct error *err);
void key_file_free(struct key_file *file);
