#pragma once

#include "router/http/exchange.h"

/* completions.c */
extern const struct route completions_route, chat_completions_route, tokens_route;

/* classify_route.c */
extern const struct route classify_route;

/* responses/route.c */
extern const struct route responses_route;

/* model_routes.c */
extern const struct route health_route, metrics_route, models_route, model_route, tokenize_route,
    detokenize_route, tokenizer_info_route;

/* admin_routes.c and info_routes.c. Each table ends with a route that has no path. */
extern const struct route admin_routes[], info_routes[];
