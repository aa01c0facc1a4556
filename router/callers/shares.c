#include "router/callers/shares.h"

#include "common/check.h"
#include "common/numbers.h"

struct holder {
    uint64_t id, held;
    uint32_t weight;
};

uint64_t shares_held(const struct shares *shares, const struct caller *caller)
{
    const struct holder *holder = id_tree_find(&shares->holders, caller->id);
    return holder ? holder->held : 0;
}

/* Over the mean of all who hold some, this caller among them. */
static double relative_weight(const struct shares *shares, const struct holder *holder, uint32_t weight)
{
    const uint64_t weights = shares->weights - (holder ? holder->weight : 0) + weight;
    return (double)weight * (shares->holders.count + !holder) / (double)weights;
}

bool shares_have_room(const struct shares *shares, struct share_bounds bounds, const struct caller *caller,
                      uint64_t amount)
{
    const struct holder *holder = id_tree_find(&shares->holders, caller->id);
    const uint64_t own = (holder ? holder->held : 0) + amount, all = shares->counted + amount;
    if (own > bounds.alone || all > bounds.together) return false;
    if (all <= bounds.alone || own <= bounds.assured) return true;
    const double free_part = (double)(bounds.together - all) / (double)(bounds.together - bounds.alone);
    return (double)own <= (double)bounds.alone * free_part * relative_weight(shares, holder, caller->weight);
}

void shares_change(struct shares *shares, struct share_bounds bounds, const struct caller *caller,
                   int64_t change)
{
    if (change == 0) return;
    struct holder *holder = id_tree_find(&shares->holders, caller->id);
    if (!holder) holder = id_tree_add(&shares->holders, caller->id, sizeof *holder);
    CHECK(change > 0 || holder->held >= (uint64_t)-change);
    shares->counted -= MIN(holder->held, bounds.alone);
    shares->weights -= holder->weight;
    holder->held += (uint64_t)change;
    if (holder->held == 0) {
        id_tree_remove(&shares->holders, holder);
        return;
    }
    if (change > 0) holder->weight = caller->weight;
    shares->counted += MIN(holder->held, bounds.alone);
    shares->weights += holder->weight;
}
