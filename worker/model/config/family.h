/* A family of models: all that a file in worker/model/families has to define, and may call to do so. See
 * docs/adding-a-family.md. */
#pragma once

#include "worker/model/config/rope.h"
#include "worker/model/config/usual.h"
#include "worker/model/config/window.h"

/* families/NAME.c defines `const struct family NAME_family`. */
struct family {
    const char *model_type;
    const char *other_model_type; /* Under which transformers saves some of its models; or NULL. */
    const char *classes[2];       /* Of transformers: with the head, and without. */
    /* Changes those of Llama's names that the family has others for. May be NULL. */
    void (*name_tensors)(struct tensor_names *names);
    void (*read_config)(struct config_reader *reader);

    /* transformers' default for pad_token_id, which only a classifier reads. */
    bool has_pad_id;
    uint32_t pad_id;

    bool reads_per_layer_config;
    bool tolerates_unused_tensors; /* Only for a family that was released so. */
};

/* Refuses another model_type, and a class that is neither a language model nor a classifier. `config` gives
 * the class. */
const struct family *family_find(struct span model_type, const struct json_object *config, struct error *err);

/* The first of `architectures`. Empty if there is none. */
struct span config_class(const struct json_object *json);
