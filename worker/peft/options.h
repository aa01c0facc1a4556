/* The options of adapter_config.json that cannot be honoured. */
#pragma once

#include "common/json.h"

/* As Python takes a value for true. */
bool peft_option_is_on(struct json_object *value);

/* Refuses those, and any unknown option that is on. Errors begin with the option. */
bool peft_options_check(const struct json_object *config, struct error *err);
