/* What config.json and generation_config.json say of a model. */
#pragma once

#include "common/bounds.h"
#include "worker/model/config/family.h"

/* Ids outside the vocabulary, which no model can draw, are left out. */
struct special_ids {
    uint32_t items[MAX_EOS_IDS];
    uint32_t count;
};

struct model_config {
    const char *model_type;
    enum longrope longrope;
    struct model_spec spec;
    struct special_ids bos, eos; /* Only the first of `bos` counts. */
    struct special_ids
        other_eos;           /* At most one, which the router adds from the tokenizer. No file sets it. */
    char settings[48 << 10]; /* See config_reader. */
};

/* Errors begin with the file's path. */
bool config_read(const char *folder, enum longrope longrope, struct model_config *config, struct error *err);

/* The same for config.json alone. Refuses by name whatever the decoder would compute differently. */
bool config_parse(const struct json_object *json, enum longrope longrope, struct model_config *config,
                  struct error *err);
