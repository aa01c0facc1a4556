/* adapter_config.json: which modules PEFT would adapt, with what rank and scale. A module's key is its name
 * in the model that PEFT wraps, and a parameter's key is its whole name there. */
#pragma once

#include <stdint.h>

#include "common/error.h"

struct peft_config;

/* Refuses every option that makes an adapter more than two factors and a scale. Errors begin with the path.
 */
struct peft_config *peft_config_read(const char *folder, struct error *err);
/* Takes NULL. */
void peft_config_destroy(struct peft_config *config);

/* False if a pattern has been too costly, which makes the answers below meaningless. */
bool peft_config_check(const struct peft_config *config, struct error *err);

bool peft_config_targets_module(struct peft_config *config, const char *key);
bool peft_config_targets_parameter(const struct peft_config *config, const char *key);

/* Whether a targeted module that the file lacks gets random factors, and not ones whose product is 0. */
bool peft_config_starts_random(const struct peft_config *config);

struct peft_scaling {
    uint32_t rank;
    float scale;
    const char *rank_setting; /* "r" or "rank_pattern". */
    bool is_stabilised, has_own_alpha;
};

struct peft_scaling peft_config_scaling(struct peft_config *config, const char *key);
