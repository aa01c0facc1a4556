/* The families of models that the decoder runs, and how config.json names each. */
#pragma once

#include "common/json.h"
#include "worker/model/spec.h"

/* A family's spelling of the settings that all have. */
struct config_keys {
    const char *hidden, *intermediate, *layers, *heads, *positions, *epsilon, *activation;
    const char *activations[6]; /* The names of the one that the decoder computes, and then NULL. */
};

enum window_style { WINDOW_NEVER, WINDOW_EVERY_LAYER, WINDOW_LATER_LAYERS };

struct family {
    const char *model_type;
    const char *classes[2]; /* With the head, and without. */
    const struct config_keys *keys;
    struct model_spec defaults; /* Those of transformers. A size of 0 is derived. */
    bool reads_attention_bias, reads_mlp_bias;
    enum window_style window;
    const char *other_model_type; /* Under which transformers saves some of its models; or NULL. */
};

/* Refuses another model_type, and a class that is no language model. */
const struct family *family_find(const struct json_object *config, struct error *err);

/* The family's keys as this file has them: transformers takes Llama's names for sizes in every family, and
 * lets them win. */
struct config_keys family_keys(const struct family *family, const struct json_object *config);
