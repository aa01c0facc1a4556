#include "router/http/responses/events.h"

#include <inttypes.h>

struct rope *event_begin(struct events *events, const char *stem, const char *ending)
{
    struct rope *out = &events->exchange->built;
    buffer_printf(rope_tail(out), "event: %s%s\n", stem, ending);
    exchange_begin_event(events->exchange);
    buffer_printf(rope_tail(out), "{\"type\":\"%s%s\",\"sequence_number\":%" PRIu64, stem, ending,
                  events->count++);
    return out;
}

void event_end(struct events *events)
{
    buffer_append_byte(rope_tail(&events->exchange->built), '}');
    exchange_end_event(events->exchange);
}
