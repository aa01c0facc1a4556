#include "router/request/origin.h"

#include <sodium.h>

#include "common/clock.h"

static bool is_request_id(struct span text)
{
    for (size_t i = 0; i < text.size; i++)
        if (text.data[i] <= ' ' || text.data[i] > '~') return false;
    return text.size > 0 && text.size <= MAX_REQUEST_ID_BYTES;
}

/* W3C Trace Context: version, trace id, parent id and flags. A later version may add fields. */
static void read_trace_id(struct span traceparent, char *trace_id)
{
    static const char shape[] = "xx-xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx-xxxxxxxxxxxxxxxx-xx";
    if (traceparent.size < strlen(shape)) return;
    for (size_t i = 0; shape[i]; i++) {
        const char given = traceparent.data[i];
        const bool is_digit = (given >= '0' && given <= '9') || (given >= 'a' && given <= 'f');
        if (shape[i] == 'x' ? !is_digit : given != '-') return;
    }
    memcpy(trace_id, traceparent.data + strlen("xx-"), TRACE_ID_BYTES);
    if (strspn(trace_id, "0") == TRACE_ID_BYTES) trace_id[0] = '\0';
}

struct origin origin_from_headers(const char *api, struct span request_id, struct span traceparent)
{
    struct origin origin = {.api = api, .arrived_seconds = clock_seconds(), .caller.weight = 1};
    if (is_request_id(request_id)) {
        memcpy(origin.request_id, request_id.data, request_id.size);
    } else {
        uint8_t noise[8];
        randombytes_buf(noise, sizeof noise);
        sodium_bin2hex(origin.request_id, sizeof origin.request_id, noise, sizeof noise);
    }
    read_trace_id(traceparent, origin.trace_id);
    return origin;
}
