#include "common/key_file.h"

#include "common/file.h"
#include "common/memory.h"

enum { MAX_FILE_BYTES = 16 << 20 };

static bool is_blank(char byte)
{
    return byte == ' ' || byte == '\t';
}

/* Takes the first line off `rest`, and returns it without its blanks. */
static struct span take_line(struct span *rest)
{
    struct span line = {rest->data, 0};
    while (line.size < rest->size && line.data[line.size] != '\r' && line.data[line.size] != '\n')
        line.size++;
    *rest = span_from(*rest, line.size);
    *rest = span_from(*rest, span_starts_with(*rest, span_of("\r\n")) ? 2 : 1);
    while (line.size > 0 && is_blank(line.data[line.size - 1])) line.size--;
    while (line.size > 0 && is_blank(line.data[0])) line = span_from(line, 1);
    return line;
}

static bool is_visible_ascii(struct span text)
{
    for (size_t i = 0; i < text.size; i++)
        if (text.data[i] <= ' ' || text.data[i] > '~') return false;
    return true;
}

/* A name needs its mark, or a key with a space in it would pass for a shorter key, and its rest be logged. */
static bool split_off_caller(struct api_key *key, struct error *err)
{
    const struct span mark = span_of("caller=");
    size_t size = 0;
    while (size < key->text.size && !is_blank(key->text.data[size])) size++;
    struct span rest = span_from(key->text, size);
    while (rest.size > 0 && is_blank(rest.data[0])) rest = span_from(rest, 1);
    if (!span_starts_with(rest, mark)) return true;
    key->text.size = size;
    key->caller = span_from(rest, mark.size);
    /* They would be part of the name, which no entry of --callers-file would then match. */
    if (span_starts_with(key->caller, span_of("\"")) || span_starts_with(key->caller, span_of("'")))
        return error_set(err, ERROR_INVALID, "write a caller's name without quotes");
    return (key->caller.size > 0 && key->caller.size <= MAX_KEY_NAME_BYTES &&
            is_visible_ascii(key->caller)) ||
           error_set(err, ERROR_INVALID, "a caller's name is 1 to %d characters of ASCII without spaces",
                     MAX_KEY_NAME_BYTES);
}

static bool add_key(struct key_file *file, struct api_key key, struct error *err)
{
    if (!split_off_caller(&key, err)) return false;
    if (!is_visible_ascii(key.text))
        return error_set(err, ERROR_INVALID,
                         "a key is ASCII without spaces, and only caller=NAME may follow it; a comment needs "
                         "a line of its own");
    if (key.text.size > MAX_API_KEY_BYTES)
        return error_set(err, ERROR_INVALID, "a key has at most %d characters", MAX_API_KEY_BYTES);
    if (file->count == MAX_API_KEYS)
        return error_set(err, ERROR_INVALID, "a file has at most %d keys", MAX_API_KEYS);
    RESERVE(file->keys, file->capacity, file->count + 1);
    file->keys[file->count++] = key;
    return true;
}

bool key_file_read(const char *path, struct key_file *file, struct error *err)
{
    if (!file_read_text(path, MAX_FILE_BYTES, &file->text, err)) return false;
    struct span rest = buffer_span(&file->text);
    for (uint32_t line = 1; rest.size > 0; line++) {
        const struct span text = take_line(&rest);
        if (text.size > 0 && text.data[0] != '#' && !add_key(file, (struct api_key){text, .line = line}, err))
            return error_prefix(err, "%s: line %u", path, line);
    }
    return file->count > 0 || error_set(err, ERROR_INVALID, "%s: holds no key; write one to a line", path);
}

void key_file_free(struct key_file *file)
{
    buffer_free(&file->text);
    free(file->keys);
    *file = (struct key_file){0};
}
