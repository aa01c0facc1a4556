/* What `verify` asks of a reward model or a classifier, which generates nothing. */
#pragma once

#include "cli/verify/trial.h"

/* Classifies each probe's prompt alone, with its salt. The replies live in `arena`. */
const ApiClassifyResponse **classifier_run_first(struct connection *connection, const struct probe *probes,
                                                 uint32_t count, struct arena *arena, struct error *err);

/* As trial_run. Together, the probes that follow one another with the same model are one request. */
bool classifier_run(struct trial *trial, struct connection *connection, const struct probe *probes,
                    const ApiClassifyResponse *const *alone, uint32_t count, struct error *err);
