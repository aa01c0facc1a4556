/* A reply is built in turns, each of a bounded amount of work. The unit is what it takes to spell one number
 * in JSON: a microsecond or two. */
#pragma once

#include "common/cancel.h"
#include "common/numbers.h"

struct turn {
    size_t work_left;
    bool takes_any;   /* Its next piece of work may be of any size. */
    size_t next_work; /* That of the piece which had to wait for another turn. 0 if none did. */
    bool ends_reply;
};

/* Ends the turn, and asks for another. */
static inline bool turn_defer(struct turn *turn, size_t work)
{
    turn->next_work = MAX(work, 1);
    return false;
}

/* Whether to do a piece of work now. If not, the turn is over. */
static inline bool turn_afford(struct turn *turn, size_t work)
{
    if ((work > turn->work_left && !turn->takes_any) || work_is_cancelled()) return turn_defer(turn, work);
    turn->work_left -= MIN(work, turn->work_left);
    turn->takes_any = false;
    return true;
}
