#include "common/file.h"

#include <errno.h>
#include <iconv.h>
#include <stdio.h>
#include <sys/stat.h>

#include "common/memory.h"
#include "common/utf8.h"

bool file_exists(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && !S_ISDIR(status.st_mode);
}

bool folder_has_file(const char *folder, const char *name)
{
    char *path = string_format("%s/%s", folder, name);
    const bool exists = file_exists(path);
    free(path);
    return exists;
}

bool folder_exists(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

static bool read_stream(FILE *file, size_t max_bytes, struct buffer *out, struct error *err)
{
    enum { STEP_BYTES = 1 << 16 };
    const size_t start = out->size;
    for (size_t got = STEP_BYTES; got == STEP_BYTES;) {
        got = fread(buffer_extend(out, STEP_BYTES), 1, STEP_BYTES, file);
        buffer_truncate(out, out->size - STEP_BYTES + got);
        if (out->size - start > max_bytes)
            return error_set(err, ERROR_INVALID, "larger than the limit of %zu bytes", max_bytes);
    }
    return !ferror(file) || error_set(err, ERROR_INVALID, "%s", strerror(errno));
}

bool file_read(const char *path, size_t max_bytes, struct buffer *out, struct error *err)
{
    FILE *file = fopen(path, "rbe");
    if (!file)
        return error_set(err, errno == ENOENT ? ERROR_NOT_FOUND : ERROR_INVALID, "%s: %s", path,
                         strerror(errno));
    const bool ok = read_stream(file, max_bytes, out, err);
    fclose(file);
    return ok || error_prefix(err, "%s", path);
}

bool file_check_not_lfs_pointer(struct span start, struct error *err)
{
    return !span_starts_with(start, span_of("version https://git-lfs")) ||
           error_set(err, ERROR_INVALID, "a Git LFS pointer, not the file itself; run `git lfs pull`");
}

/* Replaces `text`, which begins with a byte order mark. */
static bool convert_utf16(struct buffer *text, struct error *err)
{
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1) return error_set(err, ERROR_INTERNAL, "UTF-16: %s", strerror(errno));
    struct buffer converted = {0};
    size_t unread = text->size, room = 2 * text->size;
    char *from = text->data, *to = buffer_extend(&converted, room);
    const bool ok = iconv(converter, &from, &unread, &to, &room) != (size_t)-1 ||
                    error_set(err, ERROR_INVALID, "not valid UTF-16 at byte %zu", text->size - unread);
    iconv_close(converter);
    buffer_truncate(&converted, converted.size - room);
    buffer_free(text);
    *text = converted;
    return ok;
}

static bool check_text(struct span text, struct error *err)
{
    if (text.size > 2 && memchr(text.data, '\0', 2))
        return error_set(err, ERROR_INVALID,
                         "binary, UTF-32, or UTF-16 without a mark; save the file as UTF-8");
    size_t line = 1;
    for (size_t at = 0, size; at < text.size; at += size) {
        const int32_t character = utf8_decode(span_from(text, at), &size);
        if (character < 0)
            return error_set(
                err, ERROR_INVALID,
                "line %zu is not UTF-8; save the file as UTF-8, or unpack it if it is compressed", line);
        line += character == '\n';
    }
    return file_check_not_lfs_pointer(text, err);
}

static bool append_text(struct buffer *bytes, struct buffer *out, struct error *err)
{
    struct span text = buffer_span(bytes);
    if (span_starts_with(text, span_of("\xff\xfe")) || span_starts_with(text, span_of("\xfe\xff"))) {
        if (!convert_utf16(bytes, err)) return false;
        text = buffer_span(bytes);
    } else if (span_starts_with(text, span_of("\xef\xbb\xbf"))) {
        text = span_from(text, 3);
    }
    if (!check_text(text, err)) return false;
    buffer_append(out, text);
    return true;
}

bool file_read_text(const char *path, size_t max_bytes, struct buffer *out, struct error *err)
{
    struct buffer bytes = {0};
    const bool ok = file_read(path, max_bytes, &bytes, err) &&
                    (append_text(&bytes, out, err) || error_prefix(err, "%s", path));
    buffer_free(&bytes);
    return ok;
}
