/* What a folder says about its tokenizer outside tokenizer.json, read as AutoTokenizer reads it. */
#pragma once

#include "router/text/tokenizer_class.h"

/* A token is written as its spelling, or as an object with a "content" and flags. */
struct tokenizer_config {
    struct json_object *settings, *token_map, *model; /* The three files; NULL for one that is missing. */
    struct span named_class, chosen_class;            /* By the folder, and by AutoTokenizer. */
    const struct tokenizer_class *class;              /* The chosen one, if it has steps of its own. */
    bool class_is_overruled; /* Set by whoever reads tokenizer.json, if its steps differ. */
    struct json_object
        *named_tokens;            /* Under "bos_token" and its like, in the order in which they get ids. */
    struct json_object *defaults; /* Those of them that only the class names. */
    struct json_object *extra_tokens; /* A list of special tokens that have no name. */
    bool extras_are_legacy;      /* They come from the map's old key, and make no token of added_tokens.json
                                    special. */
    struct json_object *markers; /* Set by whoever reads tokenizer.model. They replace legacy extras. */
};

/* Every file is optional. Call tokenizer_config_free even if this fails. */
bool tokenizer_config_read(struct tokenizer_config *config, const char *folder, struct error *err);
void tokenizer_config_free(struct tokenizer_config *config);

/* Puts a class, with its default tokens, where AutoTokenizer chose none. */
void tokenizer_config_adopt_class(struct tokenizer_config *config, const struct tokenizer_class *class);

/* The string in a token, however it is written; NULL if there is none, or it is empty. */
struct json_object *token_content(struct json_object *token);

/* Whether a key is one such as "bos_token". So is the flag "add_bos_token", but it has no content. */
bool key_names_token(const char *key);
