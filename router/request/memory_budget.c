#include "router/request/memory_budget.h"

#include "common/clock.h"

static bool take(struct memory_budget *budget, size_t bytes, size_t most_bytes, struct error *err)
{
    size_t used = budget->used_bytes;
    do {
        if (used + bytes > most_bytes) {
            memory_budget_note_refusal(budget);
            return error_set(err, ERROR_UNAVAILABLE,
                             "the server is full: its open requests and unread replies may take %zu MiB",
                             used >> 20);
        }
    } while (!atomic_compare_exchange_weak(&budget->used_bytes, &used, used + bytes));
    return true;
}

static bool check_fits_alone(const char *what, size_t bytes, size_t most_bytes, struct error *err)
{
    return bytes <= most_bytes ||
           error_set(
               err, ERROR_INVALID,
               "the %s needs more than the %zu MiB that this server's --max-open-mib allows; ask for less",
               what, most_bytes >> 20);
}

bool memory_budget_take_request(struct memory_budget *budget, size_t bytes, struct error *err)
{
    return check_fits_alone("request", bytes, budget->most_bytes, err) &&
           take(budget, bytes, budget->most_bytes, err);
}

void memory_budget_return_request(struct memory_budget *budget, size_t bytes)
{
    budget->used_bytes -= bytes;
}

size_t memory_budget_most_reply_bytes(const struct memory_budget *budget)
{
    return budget->most_bytes - budget->most_bytes / 8;
}

void memory_budget_note_refusal(struct memory_budget *budget)
{
    budget->refused_seconds = clock_seconds();
}

bool memory_budget_reclaims(const struct memory_budget *budget, double stalled_seconds,
                            uint32_t patience_seconds)
{
    return budget->refused_seconds >= stalled_seconds + patience_seconds;
}

bool reply_share_ask(struct reply_share *share, size_t bytes, struct error *err)
{
    if (bytes <= share->bytes || bytes <= share->assured_bytes) {
        reply_share_set(share, bytes);
        return true;
    }
    const size_t most_bytes = memory_budget_most_reply_bytes(share->budget);
    if (!check_fits_alone("reply", bytes, most_bytes, err) ||
        !take(share->budget, bytes - share->bytes, most_bytes, err))
        return false;
    share->budget->reply_bytes += bytes - share->bytes;
    share->bytes = bytes;
    return true;
}

void reply_share_set(struct reply_share *share, size_t bytes)
{
    /* Unsigned sums wrap, so this subtracts as well. */
    const size_t change = bytes - share->bytes;
    if (change == 0) return;
    share->budget->used_bytes += change;
    share->budget->reply_bytes += change;
    share->bytes = bytes;
}
