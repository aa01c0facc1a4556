/* Puts the tokenizer files of a model's folder together into one tokenizer.json. */
#pragma once

#include "router/text/pipeline.h"

enum { MAX_TOKENIZER_WARNINGS = 6 };

/* What is known of a tokenizer beside its file. */
struct tokenizer_origin {
    bool has_class;                 /* AutoTokenizer replaces the file's steps... */
    struct pipeline class_pipeline; /* ...with these. */
    bool names_eos;
    uint32_t eos_id;
    struct error warnings[MAX_TOKENIZER_WARNINGS]; /* Where AutoTokenizer gives other ids or text. */
    size_t warning_count;
};

/* The caller releases the result. `*source` names the files that hold the vocabulary. */
struct json_object *tokenizer_folder_read(const char *folder, struct tokenizer_origin *origin,
                                          const char **source, struct error *err);

/* Parses the text of a tokenizer.json or a vocab.json. */
struct json_object *tokenizer_file_parse(struct span json, struct error *err);
