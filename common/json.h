/* JSON through json-c, with guards where json-c would accept or alter input silently. */
#pragma once

#include <json-c/json.h>

#include "common/buffer.h"
#include "common/error.h"

enum {
    JSON_MAX_DEPTH = 64,
    JSON_MAX_VALUES =
        1 << 22, /* For json_parse_object. An array counts 6 and an object 16, by their memory. */
};

/* Parses one object, which the caller releases with json_object_put. Refuses invalid UTF-8, NaN and
 * Infinity, integers beyond 64 bits, and NUL in a key. */
struct json_object *json_parse_object(struct span text, struct error *err);

/* The same for an object or array that is mostly another's business, such as a line of a data set. What
 * Python writes passes: NaN, Infinity, huge integers (which are clamped), and NUL in any key below the top
 * level. */
struct json_object *json_parse_foreign(struct span text, enum json_type type, struct error *err);

/* Reads a file of a model's folder. Python writes these, so NaN, Infinity and huge integers pass.
 * Errors begin with the path; a missing file is ERROR_NOT_FOUND. */
struct json_object *json_read_object(const char *folder, const char *name, struct error *err);

/* NULL if the member is absent or null, or if `object` is no object. */
struct json_object *json_member(const struct json_object *object, const char *key);

/* The text of a member's value, unaltered, in the text of an object that has parsed. Empty if there is none.
 */
struct span json_member_source(struct span object, const char *key);

/* Whether such a text escapes half of a surrogate pair alone, which json-c reads as U+FFFD. */
bool json_holds_lone_surrogate(struct span source);

/* The bytes of a string; empty for anything else. */
struct span json_span(struct json_object *string);

/* Each leaves `*out` alone if the member is absent or null, and fails with "KEY: ..." if it has the
 * wrong type or is out of range. */
bool json_get_bool(const struct json_object *object, const char *key, bool *out, struct error *err);
bool json_get_u32(const struct json_object *object, const char *key, uint32_t *out, struct error *err);
bool json_get_double(const struct json_object *object, const char *key, double *out, struct error *err);
bool json_get_span(const struct json_object *object, const char *key, struct span *out, struct error *err);

/* Appends a quoted string, with U+FFFD for invalid bytes. */
void json_write_string(struct buffer *out, struct span text);

/* Appends such a text without its spaces, and with null for NaN and Infinity. */
void json_write_source(struct buffer *out, struct span source);

void json_write_ids(struct buffer *out, const uint32_t *ids, size_t count);

/* Appends the shortest decimal that reads back as `value`, which is finite. */
void json_write_float(struct buffer *out, float value);
void json_write_double(struct buffer *out, double value);
