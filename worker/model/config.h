/* What config.json and generation_config.json say of a model. */
#pragma once

#include "common/bounds.h"
#include "worker/model/family.h"

/* Ids outside the vocabulary, which no model can draw, are left out. */
struct special_ids {
    uint32_t items[MAX_EOS_IDS];
    uint32_t count;
};

struct model_config {
    const char *model_type;
    struct config_keys keys;
    struct model_spec spec;
    struct special_ids bos, eos; /* Only the first of `bos` counts. */
    struct special_ids
        other_eos; /* At most one, which the router adds from the tokenizer. No file sets it. */
};

/* Errors begin with the file's path. */
bool config_read(const char *folder, struct model_config *config, struct error *err);

/* The same for config.json alone. Refuses by name whatever the decoder would compute differently. */
bool config_parse(const struct json_object *json, struct model_config *config, struct error *err);
