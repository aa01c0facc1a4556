/* What a config.json says of sliding windows. */
#pragma once

#include "worker/model/family.h"

/* `spec` has its count of layers. */
bool window_config_parse(const struct json_object *config, enum window_style style, struct model_spec *spec,
                         struct error *err);
