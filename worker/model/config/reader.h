/* Reads the settings of a config.json. It keeps its first failure, after which every setting has its
 * fallback, so a family's configuration reads as a list. A setting that is absent or null has its fallback
 * too. */
#pragma once

#include "common/json.h"
#include "common/settings.h"
#include "worker/model/spec.h"

struct config_reader {
    const struct json_object *json;
    struct model_spec *spec; /* The result. It begins zeroed, but for its tensors' names. */
    enum longrope longrope;
    struct error failure;
    struct buffer *settings; /* Gains a line "key: value" for each that is read, to name those that differ. */
};

uint32_t read_integer(struct config_reader *reader, const char *key, uint32_t fallback, uint32_t least,
                      uint32_t most);
/* From 1 to MAX_WIDTH. With a fallback of 0, the file must have it. */
uint32_t read_size(struct config_reader *reader, const char *key, uint32_t fallback);
double read_number(struct config_reader *reader, const char *key, double fallback, double least, double most);
/* A positive number. */
float read_factor(struct config_reader *reader, const char *key, double fallback);
/* The same, or 0 for a setting that is off unless the file has it. */
float read_optional_factor(struct config_reader *reader, const char *key);
bool read_switch(struct config_reader *reader, const char *key, bool fallback);
struct span read_text(struct config_reader *reader, const char *key, const char *fallback);

/* NULL unless the file has the list. It must have `least` entries or more. */
const struct json_object *read_list(struct config_reader *reader, const char *key, size_t least);
/* An entry of that list, which must be an integer or, for 0 and 1, false and true. */
int64_t read_entry(struct config_reader *reader, const char *key, size_t index);

/* `alias` if the file has it, which then wins as in transformers, and otherwise `key`. */
const char *either_key(const struct config_reader *reader, const char *key, const char *alias);
/* Whether the file has the key with null, which for a few settings is not the same as lacking it. */
bool is_null(const struct config_reader *reader, const char *key);

static inline bool reader_has_failed(const struct config_reader *reader)
{
    return reader->failure.kind != ERROR_NONE;
}

/* Takes what error_set does. A message begins with its key. */
#define REFUSE(reader, ...) (void)(reader_has_failed(reader) || error_set(&(reader)->failure, __VA_ARGS__))

/* Refuses a switch that changes the numbers, unless it has the one value that is implemented. */
void require_switch(struct config_reader *reader, const char *key, bool value);

/* Refuses every key but those of a list that ends with NULL. */
void refuse_other_keys(struct config_reader *reader, const char *const *known);

/* A reader of one of the file's objects, and the way back from it, which puts any `key` before an error. */
struct config_reader reader_enter(const struct config_reader *reader, const struct json_object *object);
void reader_leave(struct config_reader *reader, struct config_reader *inner, const char *key);
