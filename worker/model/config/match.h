/* Whether new weights belong to the model that is served. */
#pragma once

#include "worker/model/config/config.h"

/* Names the first setting that differs as config.json spells it, with both values. `config` first takes from
 * `served` what no file sets. */
bool config_agrees(struct model_config *config, const struct model_config *served, struct error *err);

/* The same across processes, for which the served model's settings travel as text. */
void config_describe(const struct model_config *config, struct buffer *out);
bool config_fits_description(const struct model_config *config, const char *served, struct error *err);
