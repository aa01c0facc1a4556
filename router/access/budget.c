#include "router/access/budget.h"

#include "common/numbers.h"

static size_t charge(size_t bytes)
{
    return bytes > SMALL_REQUEST_BYTES ? bytes - SMALL_REQUEST_BYTES : 0;
}

static size_t extra_bytes(const struct budget *budget)
{
    return budget->most_bytes / 8;
}

static bool take(atomic_size_t *used_bytes, size_t bytes, size_t most_bytes)
{
    size_t used = *used_bytes;
    do {
        if (used + bytes > most_bytes) return false;
    } while (!atomic_compare_exchange_weak(used_bytes, &used, used + bytes));
    return true;
}

bool claim_grow(struct claim *claim, size_t more_bytes, struct error *err)
{
    struct budget *budget = claim->budget;
    const size_t added = charge(claim->bytes + more_bytes) - charge(claim->bytes);
    /* One that has turned to the eighth leaves the budget's last bytes to those who are nearly done. */
    if (claim->extra_bytes > 0 || !take(&budget->used_bytes, added, budget->most_bytes)) {
        const bool is_medium = claim->bytes + more_bytes <= MEDIUM_REQUEST_BYTES;
        if (!is_medium || !take(&budget->used_extra_bytes, added, extra_bytes(budget)))
            return budget_refuse(budget, err);
        claim->extra_bytes += added;
    }
    claim->bytes += more_bytes;
    return true;
}

bool claim_may_wait(const struct claim *claim, size_t waiting_bytes, struct error *err)
{
    const struct budget *budget = claim->budget;
    return charge(claim->bytes) == 0 || budget->used_extra_bytes == 0 ||
           waiting_bytes <= extra_bytes(budget) / 2 || budget_refuse(budget, err);
}

void claim_shrink(struct claim *claim, size_t bytes)
{
    if (bytes >= claim->bytes) return;
    const size_t freed = charge(claim->bytes) - charge(bytes), extra = MIN(freed, claim->extra_bytes);
    claim->budget->used_bytes -= freed - extra;
    claim->budget->used_extra_bytes -= extra;
    claim->extra_bytes -= extra;
    claim->bytes = bytes;
}

struct claim claim_move(struct claim *claim)
{
    const struct claim moved = *claim;
    *claim = (struct claim){.budget = moved.budget};
    return moved;
}

bool budget_refuse(const struct budget *budget, struct error *err)
{
    return error_set(err, ERROR_UNAVAILABLE, "the server is full: %zu MiB of requests are still arriving",
                     budget->most_bytes >> 20);
}
