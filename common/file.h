/* Reading whole files. Errors begin with the path; a missing file is ERROR_NOT_FOUND. */
#pragma once

#include "common/buffer.h"
#include "common/error.h"

bool file_exists(const char *path);
bool folder_exists(const char *path);
bool folder_has_file(const char *folder, const char *name);

/* Appends the file's bytes to `out`. Pipes work too. */
bool file_read(const char *path, size_t max_bytes, struct buffer *out, struct error *err);

/* The same for text, which arrives as valid UTF-8 without a byte order mark. UTF-16 with a mark is
 * converted; any other encoding is refused, as is a Git LFS pointer. Line endings stay as they are. */
bool file_read_text(const char *path, size_t max_bytes, struct buffer *out, struct error *err);

/* Refuses what Git LFS leaves in place of a file, by its first bytes. The caller names the file. */
bool file_check_not_lfs_pointer(struct span start, struct error *err);
