/* The load under vLLM's names, which the endpoint pickers of gateways read; see docs/gateways.md. Any thread.
 */
#pragma once

#include "common/settings.h"
#include "router/observe/metrics.h"

/* Appends them as metrics_write does. `model` is its name. */
void gateway_gauges_write(struct metrics *metrics, const struct settings *settings, const char *model,
                          struct buffer *out);
