#include "router/request/memory_budget.h"

#include "common/clock.h"

static struct share_bounds bounds_of(const struct memory_budget *budget)
{
    enum { ASSURED_BYTES = 1 << 20 };
    return (struct share_bounds){budget->most_bytes, budget->most_bytes + budget->most_bytes / 4,
                                 ASSURED_BYTES};
}

/* Takes `bytes` if there is room for `spared_bytes` more. */
static bool take(struct memory_budget *budget, const struct caller *caller, size_t bytes, size_t spared_bytes,
                 struct error *err)
{
    pthread_mutex_lock(&budget->mutex);
    const bool fits = shares_have_room(&budget->shares, bounds_of(budget), caller, bytes + spared_bytes);
    if (fits) shares_change(&budget->shares, bounds_of(budget), caller, (int64_t)bytes);
    pthread_mutex_unlock(&budget->mutex);
    if (fits) {
        budget->used_bytes += bytes;
        return true;
    }
    memory_budget_note_refusal(budget);
    return error_set(err, ERROR_UNAVAILABLE,
                     "the server is full: its open requests and unread replies may take %zu MiB",
                     budget->used_bytes >> 20);
}

static void count(struct memory_budget *budget, const struct caller *caller, int64_t change)
{
    pthread_mutex_lock(&budget->mutex);
    shares_change(&budget->shares, bounds_of(budget), caller, change);
    pthread_mutex_unlock(&budget->mutex);
    budget->used_bytes += (size_t)change; /* Unsigned sums wrap, so this subtracts as well. */
}

static bool check_fits_alone(const char *what, size_t bytes, size_t most_bytes, struct error *err)
{
    return bytes <= most_bytes ||
           error_set(
               err, ERROR_INVALID,
               "the %s needs more than the %zu MiB that this server's --max-open-mib allows; ask for less",
               what, most_bytes >> 20);
}

bool memory_budget_take_request(struct memory_budget *budget, const struct caller *caller, size_t bytes,
                                struct error *err)
{
    return check_fits_alone("request", bytes, budget->most_bytes, err) && take(budget, caller, bytes, 0, err);
}

void memory_budget_return_request(struct memory_budget *budget, const struct caller *caller, size_t bytes)
{
    count(budget, caller, -(int64_t)bytes);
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
        !take(share->budget, share->caller, bytes - share->bytes, share->budget->most_bytes - most_bytes,
              err))
        return false;
    share->budget->reply_bytes += bytes - share->bytes;
    share->bytes = bytes;
    return true;
}

void reply_share_set(struct reply_share *share, size_t bytes)
{
    const int64_t change = (int64_t)bytes - (int64_t)share->bytes;
    if (change == 0) return;
    count(share->budget, share->caller, change);
    share->budget->reply_bytes += (size_t)change;
    share->bytes = bytes;
}
