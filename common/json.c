#include "common/json.h"

#include <ctype.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <sys/stat.h>

#include "common/check.h"
#include "common/file.h"
#include "common/memory.h"
#include "common/utf8.h"

enum { MAX_FILE_BYTES = 256 << 20 };

enum dialect { DIALECT_STRICT, DIALECT_PYTHON, DIALECT_FOREIGN };

/* The size of the string that `text` begins with, quotes included. */
static size_t scan_string(struct span text, bool *holds_nul)
{
    size_t at = 1;
    for (; at < text.size && text.data[at] != '"'; at++) {
        if (text.data[at] != '\\') continue;
        *holds_nul |= span_starts_with(span_from(text, at), span_of("\\u0000"));
        at++;
    }
    return at + 1;
}

/* The size of the number or word that `text` begins with. */
static size_t scan_word(struct span text)
{
    size_t at = 1;
    while (at < text.size && (isalnum((uint8_t)text.data[at]) || text.data[at] == '.' ||
                              text.data[at] == '+' || text.data[at] == '-'))
        at++;
    return at;
}

static bool integer_overflows(struct span word)
{
    const bool negative = word.data[0] == '-';
    const struct span digits = span_from(word, negative);
    const struct span most = span_of(negative ? "9223372036854775808" : "18446744073709551615");
    for (size_t i = 0; i < digits.size; i++)
        if (!isdigit((uint8_t)digits.data[i])) return false;
    return digits.size > most.size ||
           (digits.size == most.size && memcmp(digits.data, most.data, most.size) > 0);
}

static bool starts_word(char byte)
{
    return byte == '-' || isalnum((uint8_t)byte);
}

/* The size of the string, word or sign that `text` begins with. */
static size_t scan_token(struct span text)
{
    bool holds_nul = false;
    if (text.data[0] == '"') return scan_string(text, &holds_nul);
    return starts_word(text.data[0]) ? scan_word(text) : 1;
}

static int depth_change(char byte)
{
    return (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
}

static bool is_nan_or_infinity(struct span word)
{
    const int letter = word.size > 1 ? tolower((uint8_t)word.data[word.data[0] == '-']) : 0;
    return letter == 'i' || (letter == 'n' && tolower((uint8_t)word.data[1]) != 'u');
}

static bool check_word(struct span word, struct error *err)
{
    if (is_nan_or_infinity(word))
        return error_set(err, ERROR_INVALID, "not valid JSON: %.*s is not a JSON number", SPAN_EXCERPT(word));
    if (integer_overflows(word))
        return error_set(err, ERROR_INVALID, "the integer %.*s does not fit in 64 bits", SPAN_EXCERPT(word));
    return true;
}

/* Looks through text that json-c has accepted for what it would have altered. */
static bool check_faithful(struct span text, enum dialect dialect, struct error *err)
{
    bool holds_nul = false;
    int depth = 0;
    for (size_t at = 0, size; at < text.size; at += size) {
        const struct span rest = span_from(text, at);
        const char first = rest.data[0];
        size = 1;
        depth += depth_change(first);
        if (first == '"') {
            holds_nul = false;
            size = scan_string(rest, &holds_nul);
        } else if (first == ':' && holds_nul && (dialect != DIALECT_FOREIGN || depth == 1)) {
            return error_set(err, ERROR_INVALID, "a JSON key holds NUL");
        } else if (starts_word(first)) {
            size = scan_word(rest);
            if (dialect == DIALECT_STRICT && !check_word((struct span){rest.data, size}, err)) return false;
        }
    }
    return true;
}

static bool describe_failure(struct json_tokener *parser, struct span text, struct error *err)
{
    const enum json_tokener_error cause = json_tokener_get_error(parser);
    if (cause == json_tokener_continue)
        return error_set(err, ERROR_INVALID, "not valid JSON: it ends too early");
    if (cause == json_tokener_error_depth)
        return error_set(err, ERROR_INVALID, "JSON nested deeper than the limit of %d", JSON_MAX_DEPTH);
    size_t line = 1;
    for (size_t at = 0; at < json_tokener_get_parse_end(parser) && at < text.size; at++)
        line += text.data[at] == '\n';
    const char *what = cause == json_tokener_success ? "text after the end" : json_tokener_error_desc(cause);
    return error_set(err, ERROR_INVALID, "not valid JSON: %s in line %zu", what, line);
}

static struct json_object *parse(struct span text, enum json_type type, enum dialect dialect,
                                 struct error *err)
{
    CHECK(text.size < INT_MAX);
    struct json_tokener *parser = json_tokener_new_ex(JSON_MAX_DEPTH);
    CHECK(parser != NULL);
    json_tokener_set_flags(parser, JSON_TOKENER_STRICT);
    struct json_object *root = json_tokener_parse_ex(parser, text.size ? text.data : "", (int)text.size);
    bool ok = (json_tokener_get_error(parser) == json_tokener_success &&
               json_tokener_get_parse_end(parser) == text.size) ||
              describe_failure(parser, text, err);
    json_tokener_free(parser);
    ok = ok && (json_object_is_type(root, type) ||
                error_set(err, ERROR_INVALID, "not a JSON %s", json_type_to_name(type)));
    if (ok && check_faithful(text, dialect, err)) return root;
    json_object_put(root);
    return NULL;
}

/* json-c takes some 50 bytes for each value, which can be two bytes of text. */
static bool check_value_count(struct span text, struct error *err)
{
    size_t count = 0;
    bool holds_nul = false;
    for (size_t at = 0; at < text.size && count <= JSON_MAX_VALUES; at++) {
        const char byte = text.data[at];
        if (byte == '"') at += scan_string(span_from(text, at), &holds_nul) - 1;
        if (byte == '\'') return error_set(err, ERROR_INVALID, "not valid JSON: strings need double quotes");
        count += byte == '{' ? 16 : byte == '[' ? 6 : byte == ',' || byte == ':';
    }
    return count <= JSON_MAX_VALUES ||
           error_set(err, ERROR_INVALID, "JSON with more than the limit of %d values", JSON_MAX_VALUES);
}

static struct json_object *parse_bounded(struct span text, enum json_type type, enum dialect dialect,
                                         struct error *err)
{
    const bool readable = utf8_valid(text) || error_set(err, ERROR_INVALID, "not valid JSON: not UTF-8");
    return readable && check_value_count(text, err) ? parse(text, type, dialect, err) : NULL;
}

struct json_object *json_parse_object(struct span text, struct error *err)
{
    return parse_bounded(text, json_type_object, DIALECT_STRICT, err);
}

struct json_object *json_parse_foreign(struct span text, enum json_type type, struct error *err)
{
    return parse_bounded(text, type, DIALECT_FOREIGN, err);
}

struct json_object *json_read_object(const char *folder, const char *name, struct error *err)
{
    char *path = string_format("%s/%s", folder, name);
    struct buffer text = {0};
    struct json_object *root = NULL;
    struct stat status;
    if (stat(path, &status) == 0 && S_ISFIFO(status.st_mode)) { /* Opening it would wait for a writer. */
        error_set(err, ERROR_INVALID, "%s: not a regular file", path);
    } else if (file_read_text(path, MAX_FILE_BYTES, &text, err)) {
        root = parse(buffer_span(&text), json_type_object, DIALECT_PYTHON, err);
        if (!root) error_prefix(err, "%s", path);
    }
    buffer_free(&text);
    free(path);
    return root;
}

struct json_object *json_member(const struct json_object *object, const char *key)
{
    struct json_object *member = NULL;
    return json_object_object_get_ex(object, key, &member) ? member : NULL;
}

static bool spells_key(struct span quoted, const char *key)
{
    if (!memchr(quoted.data, '\\', quoted.size))
        return span_is((struct span){quoted.data + 1, quoted.size - 2}, key);
    char *text = string_format("%.*s", (int)quoted.size, quoted.data);
    struct json_object *string = json_tokener_parse(text);
    const bool same = span_is(json_span(string), key);
    json_object_put(string);
    free(text);
    return same;
}

struct span json_member_source(struct span object, const char *key)
{
    struct span found = span_of(""), last_string = span_of("\"\"");
    const char *start = NULL;
    int depth = 0;
    for (size_t at = 0, size; at < object.size; at += size) {
        const char *token = object.data + at;
        size = scan_token(span_from(object, at));
        if (*token == '"') last_string = (struct span){token, size};
        if (depth == 1 && *token == ':' && spells_key(last_string, key)) start = token + 1;
        if (depth == 1 && start && (*token == ',' || *token == '}')) {
            found = (struct span){start, (size_t)(token - start)}; /* Of equal keys, the last counts. */
            start = NULL;
        }
        depth += depth_change(*token);
    }
    return found;
}

/* What the \uXXXX at the front of `text` spells, or 0. */
static unsigned long escaped_unit(struct span text)
{
    if (text.size < 6 || !span_starts_with(text, span_of("\\u"))) return 0;
    char digits[5] = "";
    memcpy(digits, text.data + 2, 4);
    return strtoul(digits, NULL, 16);
}

bool json_holds_lone_surrogate(struct span source)
{
    enum { HIGH = 0xd800 >> 10, LOW = 0xdc00 >> 10 };
    for (size_t at = 0; at < source.size; at++) {
        if (source.data[at] != '\\') continue;
        const unsigned long half = escaped_unit(span_from(source, at)) >> 10;
        if (half == LOW || (half == HIGH && escaped_unit(span_from(source, at + 6)) >> 10 != LOW))
            return true;
        at += half == HIGH ? 7 : 1;
    }
    return false;
}

struct span json_span(struct json_object *string)
{
    if (!json_object_is_type(string, json_type_string)) return span_of("");
    return (struct span){json_object_get_string(string), (size_t)json_object_get_string_len(string)};
}

static bool is_number(const struct json_object *value)
{
    return (json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double)) &&
           isfinite(json_object_get_double(value));
}

bool json_get_bool(const struct json_object *object, const char *key, bool *out, struct error *err)
{
    const struct json_object *member = json_member(object, key);
    if (!member) return true;
    if (!json_object_is_type(member, json_type_boolean))
        return error_set(err, ERROR_INVALID, "%s: must be true or false", key);
    *out = json_object_get_boolean(member);
    return true;
}

bool json_get_u32(const struct json_object *object, const char *key, uint32_t *out, struct error *err)
{
    const struct json_object *member = json_member(object, key);
    if (!member) return true;
    const double value = is_number(member) ? json_object_get_double(member) : -1;
    if (value < 0 || value > UINT32_MAX || value != floor(value))
        return error_set(err, ERROR_INVALID, "%s: must be a whole number from 0 to %u", key, UINT32_MAX);
    *out = (uint32_t)value;
    return true;
}

bool json_get_double(const struct json_object *object, const char *key, double *out, struct error *err)
{
    const struct json_object *member = json_member(object, key);
    if (!member) return true;
    if (!is_number(member)) return error_set(err, ERROR_INVALID, "%s: must be a finite number", key);
    *out = json_object_get_double(member);
    return true;
}

bool json_get_span(const struct json_object *object, const char *key, struct span *out, struct error *err)
{
    struct json_object *member = json_member(object, key);
    if (!member) return true;
    if (!json_object_is_type(member, json_type_string))
        return error_set(err, ERROR_INVALID, "%s: must be a string", key);
    *out = json_span(member);
    return true;
}

void json_write_string(struct buffer *out, struct span text)
{
    static const char named[] = "\"\\\b\f\n\r\t", names[] = "\"\\bfnrt";
    buffer_append_byte(out, '"');
    for (size_t at = 0, size; at < text.size; at += size) {
        const int32_t character = utf8_decode(span_from(text, at), &size);
        const char *found = character > 0 && character <= '\\' ? strchr(named, character) : NULL;
        if (found)
            buffer_printf(out, "\\%c", names[found - named]);
        else if (character >= 0 && character < 0x20)
            buffer_printf(out, "\\u%04x", (unsigned)character);
        else
            utf8_append(out, character < 0 ? 0xfffd : (uint32_t)character);
    }
    buffer_append_byte(out, '"');
}

void json_write_source(struct buffer *out, struct span source)
{
    for (size_t at = 0, size; at < source.size; at += size) {
        size = scan_token(span_from(source, at));
        struct span token = {source.data + at, size};
        if (isspace((uint8_t)token.data[0])) continue;
        if (is_nan_or_infinity(token)) token = span_of("null");
        for (size_t i = 0; i < token.size; i++) /* json-c lets control characters stand in a string. */
            buffer_printf(out, (uint8_t)token.data[i] < 0x20 ? "\\u%04x" : "%c", (uint8_t)token.data[i]);
    }
}

void json_write_ids(struct buffer *out, const uint32_t *ids, size_t count)
{
    buffer_append_byte(out, '[');
    for (size_t i = 0; i < count; i++) buffer_printf(out, "%s%u", i ? "," : "", ids[i]);
    buffer_append_byte(out, ']');
}

/* %g drops trailing zeros, so starting at the digits that always survive a round trip loses nothing. */
static void write_shortest(struct buffer *out, double value, bool single)
{
    CHECK(isfinite(value));
    char digits[32];
    for (int precision = single ? 6 : 15;; precision++) {
        snprintf(digits, sizeof digits, "%.*g", precision, value);
        /* Clients read a double and then narrow it, which must also give the same float. */
        const double read = strtod(digits, NULL);
        if (single ? (float)read == value && strtof(digits, NULL) == value : read == value) break;
    }
    buffer_append_string(out, digits);
    if (!strpbrk(digits, ".e")) buffer_append_string(out, ".0");
}

/* The same text for the sizes that logprobs have, without the C library, which would take most of a large
 * reply's time. With at most 11 decimals, a float times `scale` is exact in a double, and no decimal comes so
 * near the midpoint of two floats that reading it through a double would round it another way. */
static void write_moderate_float(struct buffer *out, float value)
{
    const double size = fabsf(value);
    double scale = 1e8;
    int decimals = 8;
    for (; size * scale >= 1e6; decimals--) scale /= 10;
    for (; (float)(rint(size * scale) / scale) != size; decimals++) scale *= 10;
    uint64_t digits = (uint64_t)rint(size * scale);
    for (; decimals > 1 && digits % 10 == 0; decimals--) digits /= 10;

    char text[16], *start = text + sizeof text;
    for (int place = 0; place <= decimals || digits > 0; place++, digits /= 10) {
        if (place == decimals) *--start = '.';
        *--start = (char)('0' + digits % 10);
    }
    if (value < 0) *--start = '-';
    buffer_append(out, (struct span){start, (size_t)(text + sizeof text - start)});
}

void json_write_float(struct buffer *out, float value)
{
    if (fabsf(value) >= 1e-3 && fabsf(value) < 1e5)
        write_moderate_float(out, value);
    else
        write_shortest(out, value, true);
}

void json_write_double(struct buffer *out, double value)
{
    write_shortest(out, value, false);
}
