#include "cli/client/patience.h"

#include <unistd.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/numbers.h"

/* A server listens before it loads its model, so its port is not closed for long. */
enum { RETRY_MICROSECONDS = 200000, CLOSED_PORT_SECONDS = 2 };

bool patience_wait(struct patience *patience, enum reach reach, struct error *err)
{
    if (err->kind != ERROR_UNAVAILABLE || reach == REACH_NOTHING || patience->seconds == 0) return false;
    if (!patience->waiting)
        *patience = (struct patience){
            .seconds = patience->seconds, .waiting = true, .since_seconds = clock_seconds()};
    const double waited_seconds = clock_seconds() - patience->since_seconds;
    if (reach == REACH_HOST && waited_seconds >= MIN(patience->seconds, CLOSED_PORT_SECONDS)) return false;
    if (waited_seconds >= patience->seconds)
        return error_prefix(err, "gave up after %u s", patience->seconds);
    if (reach == REACH_SERVER && !patience->has_warned) {
        log_warning("%s; trying again for up to %u s", err->message, patience->seconds);
        patience->has_warned = true;
    }
    usleep(RETRY_MICROSECONDS);
    return true;
}
