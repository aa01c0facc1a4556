/* Reads the members of a JSON body into the gRPC API's messages, by common/request_fields.h. What that makes
 * lives in `arena`, and borrows from the JSON. */
#pragma once

#include "common/arena.h"
#include "common/json.h"
#include "common/message.h"
#include "lockstep/v1/inference.pb-c.h"

/* Null, an empty list or an empty object. */
bool is_blank(struct json_object *value);

/* NULL if the member is absent or blank. */
struct json_object *given_member(const struct json_object *object, const char *key);

bool check_object(const struct json_object *value, const char *name, struct error *err);

/* For a query's parameter that is true or false, and asks for the same either way. */
bool check_query_switch(const struct json_object *members, const char *key, struct error *err);

/* A value's JSON, with its keys in their order and its numbers as they were written. */
ProtobufCBinaryData copy_as_text(struct json_object *value, struct arena *arena);

/* For JSON that may come within a string: a string's own text, or else the above. */
ProtobufCBinaryData text_or_copy(struct json_object *value, struct arena *arena);

/* `words` has a space after each. */
bool is_among(const char *name, const char *words);

/* Refuses, by name, any member that is not among `known`, a list of such words.
 * One that asks for nothing passes: a blank one, "store": false and their like. */
bool refuse_other_members(struct json_object *object, const char *known, struct error *err);

/* Fills those of the table's fields that `message` has, but for FIELD_OTHER, and those of a chat only if
 * `is_chat`. Refuses other members, as above. */
bool read_fields(struct json_object *body, ProtobufCMessage *message, bool is_chat, const char *known,
                 struct arena *arena, struct error *err);

/* Checks a member of `object` against the range of the field called `name`. */
bool read_number(struct json_object *object, const char *key, const char *name, float *out,
                 struct error *err);

/* The same for an integer whose member has the field's name, and may be absent. */
bool read_integer(struct json_object *object, const char *name, int64_t *out, struct error *err);

/* One string stands for a list of one, or if it is empty for none. */
bool read_texts(struct json_object *value, const char *name, struct message_place place, struct arena *arena,
                struct error *err);

bool read_id_list(struct json_object *list, const char *name, uint32_t **ids, size_t *count,
                  struct arena *arena, struct error *err);
