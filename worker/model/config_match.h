/* Whether new weights belong to the model that is served. */
#pragma once

#include "worker/model/config.h"

/* Names the first setting that differs as config.json spells it, with both values. */
bool config_agrees(const struct model_config *config, const struct model_config *served, struct error *err);
