/* What the parts of a tokenizer share while they read their sections of tokenizer.json. */
#pragma once

#include <sodium/crypto_generichash.h>

#include "common/arena.h"
#include "common/json.h"

enum { MAX_TOKENIZER_STEPS = 16 }; /* In one section. */

/* Reads a text file of a model's folder, and refuses a Git LFS pointer in its place. */
bool read_model_text(const char *path, struct buffer *out, struct error *err);

/* For putting a file together. Each takes what it is given, and stops the process if memory runs out. */
struct json_object *new_object(void);
struct json_object *new_array(void);
struct json_object *new_string(struct span text);
void set_member(struct json_object *object, const char *key, struct json_object *value);
void append_item(struct json_object *array, struct json_object *item);
struct json_object *parse_own_json(struct buffer *text); /* It may have single quotes and last commas. */

struct loading {
    struct arena *arena; /* The tokenizer's: for all that it keeps. */
    crypto_generichash_state digest;
    struct error *err;
};

/* Each part adds to the digest every setting that it acts on. */
void digest_number(struct loading *loading, uint64_t number);
void digest_text(struct loading *loading, struct span text);

/* `*flag` holds the default. Adds to the digest. */
bool load_flag(struct loading *loading, const struct json_object *object, const char *key, bool *flag);

/* Copies a string that must be present and short. Adds to the digest. */
bool load_text(struct loading *loading, const struct json_object *object, const char *key, struct span *text);

/* A member that must be an array. */
struct json_object *load_array(struct loading *loading, const struct json_object *object, const char *key);

/* The steps of a section, with every Sequence flattened. */
struct step_list {
    struct json_object *steps[MAX_TOKENIZER_STEPS];
    size_t count;
};

/* `section` may be NULL. `list_key` names the member in which a Sequence holds its steps. */
bool load_steps(struct loading *loading, struct json_object *section, const char *list_key,
                struct step_list *list);

bool step_is(const struct json_object *step, const char *type);

/* Fails with the step's type and the list of those that are supported. */
bool refuse_step(struct loading *loading, const struct json_object *step, const char *supported);

/* Replace and Metaspace each appear in two sections. */
struct replacement {
    struct span from, to;
};
bool load_replacement(struct loading *loading, const struct json_object *step, struct replacement *out);

/* Replacements multiply, so without a limit a few of them could turn a word into gigabytes. `*growth`
 * starts at 1. An empty `from` stands for a pattern. */
bool limit_growth(struct loading *loading, struct replacement replacement, size_t *growth);

struct metaspace {
    struct span symbol; /* Stands for a space. */
    enum { PREPEND_ALWAYS, PREPEND_FIRST, PREPEND_NEVER } prepend;
};
bool load_metaspace(struct loading *loading, const struct json_object *step, struct metaspace *out);
