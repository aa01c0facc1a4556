#include "router/callers/rates.h"

#include <math.h>
#include <pthread.h>
#include <sys/queue.h>

#include "common/memory.h"
#include "router/callers/id_tree.h"

enum { MINUTE_SECONDS = 60, SWEPT_FOR_EACH_NEW = 2 };

struct allowance {
    uint32_t per_minute; /* 0: no limit. */
    double spent;
};

struct account {
    uint64_t id;
    struct allowance requests, tokens;
    double seconds; /* At which they were so. */
    TAILQ_ENTRY(account) link;
};

struct rates {
    pthread_mutex_t mutex;
    struct id_tree accounts;
    TAILQ_HEAD(, account) to_sweep;
};

struct rates *rates_create(void)
{
    struct rates *rates = NEW(struct rates);
    pthread_mutex_init(&rates->mutex, NULL);
    TAILQ_INIT(&rates->to_sweep);
    return rates;
}

void rates_destroy(struct rates *rates)
{
    id_tree_clear(&rates->accounts);
    pthread_mutex_destroy(&rates->mutex);
    free(rates);
}

/* ---- Under the mutex */

static void refill(struct allowance *allowance, double seconds)
{
    const double spent = allowance->spent - seconds * allowance->per_minute / MINUTE_SECONDS;
    allowance->spent = allowance->per_minute ? fmax(spent, 0) : 0;
}

/* Threads read the clock before they have the mutex, so the time may seem to go back. */
static void catch_up(struct account *account, double now_seconds)
{
    const double seconds = fmax(now_seconds - account->seconds, 0);
    refill(&account->requests, seconds);
    refill(&account->tokens, seconds);
    account->seconds += seconds;
}

/* Until one whole request or token is left. */
static double wait_seconds(struct allowance allowance)
{
    if (allowance.per_minute == 0) return 0;
    return fmax(allowance.spent + 1 - allowance.per_minute, 0) * MINUTE_SECONDS / allowance.per_minute;
}

/* An account with full allowances says no more than none would. */
static void sweep_one(struct rates *rates, double now_seconds)
{
    struct account *account = TAILQ_FIRST(&rates->to_sweep);
    if (!account) return;
    TAILQ_REMOVE(&rates->to_sweep, account, link);
    catch_up(account, now_seconds);
    if (account->requests.spent + account->tokens.spent > 0 && rates->accounts.count < MAX_RATED_CALLERS)
        TAILQ_INSERT_TAIL(&rates->to_sweep, account, link);
    else
        id_tree_remove(&rates->accounts, account);
}

static void set_limits(struct account *account, struct caller_limits limits)
{
    account->requests.per_minute = limits.requests_per_minute;
    account->tokens.per_minute = limits.tokens_per_minute;
}

static struct account *open_account(struct rates *rates, const struct caller *caller, double now_seconds)
{
    struct account *account = id_tree_find(&rates->accounts, caller->id);
    if (!account) {
        for (int i = 0; i < SWEPT_FOR_EACH_NEW; i++) sweep_one(rates, now_seconds);
        account = id_tree_add(&rates->accounts, caller->id, sizeof *account);
        set_limits(account, caller->limits);
        TAILQ_INSERT_TAIL(&rates->to_sweep, account, link);
    }
    catch_up(account, now_seconds);
    return account;
}

static bool check_left(struct allowance allowance, const char *unit, struct error *err)
{
    return wait_seconds(allowance) == 0 ||
           error_set(err, ERROR_EXHAUSTED, "this caller is past its limit of %u %s a minute",
                     allowance.per_minute, unit);
}

/* ---- Any thread */

static bool has_rate(const struct caller *caller)
{
    return caller->limits.requests_per_minute || caller->limits.tokens_per_minute;
}

bool rates_admit(struct rates *rates, const struct caller *caller, uint32_t requests, uint64_t tokens,
                 double now_seconds, struct error *err)
{
    if (!has_rate(caller)) return true;
    pthread_mutex_lock(&rates->mutex);
    struct account *account = open_account(rates, caller, now_seconds);
    set_limits(account, caller->limits); /* An open request may have those from before a reload. */
    const bool ok =
        check_left(account->requests, "requests", err) && check_left(account->tokens, "tokens", err);
    if (ok) {
        account->requests.spent += requests;
        account->tokens.spent += (double)tokens;
    }
    pthread_mutex_unlock(&rates->mutex);
    return ok;
}

void rates_charge_tokens(struct rates *rates, const struct caller *caller, uint32_t tokens,
                         double now_seconds)
{
    if (!caller->limits.tokens_per_minute) return;
    pthread_mutex_lock(&rates->mutex);
    open_account(rates, caller, now_seconds)->tokens.spent += tokens;
    pthread_mutex_unlock(&rates->mutex);
}

uint32_t rates_retry_seconds(struct rates *rates, const struct caller *caller, double now_seconds)
{
    if (!has_rate(caller)) return 1;
    pthread_mutex_lock(&rates->mutex);
    const struct account *account = open_account(rates, caller, now_seconds);
    const double seconds = fmax(wait_seconds(account->requests), wait_seconds(account->tokens));
    pthread_mutex_unlock(&rates->mutex);
    /* gRPC's clients read the same in milliseconds, as an int. */
    return (uint32_t)fmin(fmax(ceil(seconds), 1), INT32_MAX / 1000);
}
