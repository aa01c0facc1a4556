#include "cli/hub/names.h"

#include <ctype.h>
#include <stdint.h>

#include "common/utf8.h"

enum { MAX_NAME_BYTES = 200 };

bool is_plain_path(struct span path)
{
    struct buffer shown = {0};
    buffer_append_byte(&shown, '/');
    utf8_escape(&shown, path, false);
    buffer_append_byte(&shown, '/');
    const bool plain = path.size <= MAX_NAME_BYTES && !strpbrk(shown.data, "\\%") &&
                       !strstr(shown.data, "//") && !strstr(shown.data, "/./") && !strstr(shown.data, "/../");
    buffer_free(&shown);
    return plain;
}

bool is_model_name(const char *name)
{
    char previous = '/';
    for (const char *at = name; *at; previous = *at++) {
        const bool inner = *at == '.' || *at == '-' || *at == '/';
        if (!isalnum((uint8_t)*at) && *at != '_' && !(inner && previous != '/')) return false;
    }
    /* The cache spells a slash as two dashes. */
    return previous != '/' && strlen(name) <= MAX_NAME_BYTES && strchr(name, '/') == strrchr(name, '/') &&
           !strstr(name, "--");
}

static bool is_hexadecimal(const char *text, size_t digits)
{
    return strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

bool is_commit(const char *text)
{
    return is_hexadecimal(text, SHA1_DIGITS) || is_sha256(text);
}

bool is_sha256(const char *text)
{
    return is_hexadecimal(text, SHA256_DIGITS);
}

void append_escaped(struct buffer *url, const char *name, bool keep_slashes)
{
    for (; *name; name++) {
        const bool kept = isalnum((uint8_t)*name) || strchr("-._~", *name) || (keep_slashes && *name == '/');
        buffer_printf(url, kept ? "%c" : "%%%02X", (uint8_t)*name);
    }
}
