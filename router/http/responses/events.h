/* The numbered events of a streamed response. */
#pragma once

#include "router/http/exchange.h"

struct events {
    struct exchange *exchange;
    uint64_t count;
};

/* The type is `stem` and then `ending`. Returns where the event's other members go, each after a comma. */
struct rope *event_begin(struct events *events, const char *stem, const char *ending);
void event_end(struct events *events);
