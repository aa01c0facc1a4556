/* The RoPE settings of a config.json, in either of the layouts that transformers has written. */
#pragma once

#include "worker/model/config/reader.h"

/* What holds where a set of parameters is silent. */
struct rope_defaults {
    double theta;
    /* partial_rotary_factor. 0 for a family whose attention rotates whole heads whatever that says. */
    double rotated_share;
    const char *parameters;      /* JSON that stands in if the file has none; or NULL. */
    uint32_t original_positions; /* If not 0, it wins over the one within the parameters, as a top-level one
                                    does. */
    bool has_longrope_aliases;   /* "su" and "yarn" mean longrope. */
};

/* Fills in the model's only RoPE. Call it after read_usual. */
void read_rope(struct config_reader *reader, uint32_t head_size, struct rope_defaults defaults);

/* For a family with one for each type of layer. `parameters` may be NULL; `key` names them in an error. */
struct rope_spec read_layer_rope(struct config_reader *reader, const struct json_object *parameters,
                                 const char *key, uint32_t head_size, double theta);
