/* Multimodal models whose text part is a language model of its own, described by `text_config`. */
#pragma once

#include "common/json.h"
#include "worker/model/spec.h"

struct wrapper;

/* NULL if that model_type is none of them. */
const struct wrapper *wrapper_find(struct span model_type);

/* Refuses a class for another task, and a text_config that is missing. */
bool wrapper_check(const struct wrapper *wrapper, const struct json_object *config, struct error *err);

struct span wrapper_text_type(const struct wrapper *wrapper, const struct json_object *text_config);

/* The head belongs to the wrapper. `spec` arrives as the text part has it. */
bool wrapper_settle_head(const struct wrapper *wrapper, const struct json_object *config,
                         struct model_spec *spec, struct error *err);
