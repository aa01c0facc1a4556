#include "router/access/budget.h"

static size_t charge(size_t bytes)
{
    return bytes > SMALL_REQUEST_BYTES ? bytes - SMALL_REQUEST_BYTES : 0;
}

static size_t extra_bytes(const struct budget *budget)
{
    return budget->most_bytes / 8;
}

bool claim_grow(struct claim *claim, size_t more_bytes, struct error *err)
{
    struct budget *budget = claim->budget;
    const size_t added = charge(claim->bytes + more_bytes) - charge(claim->bytes);
    const bool is_medium = claim->bytes + more_bytes <= MEDIUM_REQUEST_BYTES;
    const size_t most_bytes = budget->most_bytes + (is_medium ? extra_bytes(budget) : 0);
    size_t used = budget->used_bytes;
    do {
        if (used + added > most_bytes) return budget_refuse(budget, err);
    } while (!atomic_compare_exchange_weak(&budget->used_bytes, &used, used + added));
    claim->bytes += more_bytes;
    return true;
}

bool claim_may_wait(const struct claim *claim, size_t waiting_bytes, struct error *err)
{
    const struct budget *budget = claim->budget;
    return charge(claim->bytes) == 0 || budget->used_bytes <= budget->most_bytes ||
           waiting_bytes <= extra_bytes(budget) / 2 || budget_refuse(budget, err);
}

void claim_shrink(struct claim *claim, size_t bytes)
{
    if (bytes >= claim->bytes) return;
    claim->budget->used_bytes -= charge(claim->bytes) - charge(bytes);
    claim->bytes = bytes;
}

bool budget_refuse(const struct budget *budget, struct error *err)
{
    return error_set(err, ERROR_UNAVAILABLE, "the server is full: %zu MiB of requests are still arriving",
                     budget->most_bytes >> 20);
}
