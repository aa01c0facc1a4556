/* Compares tokens bit for bit: 0 differs from -0, and no tolerance applies. */
#pragma once

#include "cli/client/api.h"

/* Adds the floats compared to `*numbers`. The error names the first field that differs, with both values. */
bool compare_tokens(const ApiToken *expected, const ApiToken *actual, uint64_t *numbers, struct error *err);

/* The same for the experts that two tokens came with. Each id counts as a number. */
bool compare_experts(const ApiToken *expected, const ApiToken *actual, uint64_t *numbers, struct error *err);

bool compare_classifications(const ApiClassification *expected, const ApiClassification *actual,
                             uint64_t *numbers, struct error *err);
