/* What a worker's exit status tells `lockstep serve`. */
#pragma once

enum {
    EXIT_CANNOT_START = 1, /* At a first start, this ends the server. */
    EXIT_FAILED = 3,       /* The group is started again, unless that happens too often. */
    EXIT_SENT_AWAY = 4,    /* The router has no use for the group. It knows why, and paces the next one. */
};
