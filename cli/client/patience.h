/* How long a client keeps trying a server that is lost or busy. */
#pragma once

#include <stdint.h>

#include "common/error.h"

/* The best that has come of connecting. */
enum reach {
    REACH_NOTHING, /* The address is the likely fault. */
    REACH_HOST,    /* The port is closed, as it is for a moment when a server is started again. */
    REACH_SERVER,
};

struct patience {
    uint32_t seconds;
    bool waiting; /* Clear it when the work has got further, and the time starts anew. */
    bool has_warned;
    double since_seconds;
};

/* After the failure in `err`, pauses until another attempt is due. Returns false if none is: the failure is
 * not ERROR_UNAVAILABLE, the time is up, or no server was ever there. */
bool patience_wait(struct patience *patience, enum reach reach, struct error *err);
