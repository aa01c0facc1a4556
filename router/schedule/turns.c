/* In which order sequences get the rows of a step, when those may not be enough for all: first the tenant
 * that has had the fewest for its weight. */
#include "router/schedule/state.h"

static bool wants_rows(struct scheduler *scheduler, const struct sequence *sequence, enum row_kind kind)
{
    return sequence_decodes(sequence) == (kind == STREAM_ROWS) && wants_work(scheduler, sequence);
}

/* A short prompt that waits for a long one's first blocks lends it its place. */
static uint32_t urgent_rows(const struct scheduler *scheduler, const struct sequence *sequence)
{
    const uint32_t own = sequence_rows_left(sequence);
    return sequence->followed_round == scheduler->round ? MIN(own, sequence->follower_rows) : own;
}

/* Of one tenant's prompts with the first priority. */
static struct sequence *shortest_prompt(const struct scheduler *scheduler, const struct turn *turns,
                                        const struct turn *end)
{
    struct sequence *shortest = turns->sequence;
    for (; turns < end && turns->sequence->job->priority == shortest->job->priority; turns++)
        if (urgent_rows(scheduler, turns->sequence) < urgent_rows(scheduler, shortest))
            shortest = turns->sequence;
    return shortest;
}

/* Returns their end. A prompt takes all that it can, and each stream takes one row. */
static struct turn *list_tenant(struct scheduler *scheduler, struct tenant *tenant, enum row_kind kind,
                                struct turn *first)
{
    struct row_account *account = &tenant->rows[kind];
    /* Time in which it wanted nothing earns it nothing. */
    if (account->wanted_step + 1 < scheduler->step)
        account->time = MAX(account->time, scheduler->row_times[kind]);
    account->wanted_step = scheduler->step;
    const double stride = kind == STREAM_ROWS ? 1.0 / tenant->weight : 0;
    struct turn *end = first;
    struct sequence *sequence;
    TAILQ_FOREACH(sequence, &tenant->running, tenant_link) {
        if (!wants_rows(scheduler, sequence, kind)) continue;
        *end = (struct turn){sequence, account->time + stride * (double)(end - first),
                             .order = 2 * (uint32_t)(end - scheduler->turns) + 1};
        end++;
    }
    if (kind == STREAM_ROWS) return end;
    first->is_short =
        is_shared(scheduler) && end == first + 1 && first->sequence->is_short && tenant->waiting_jobs == 0;
    /* Every other time it begins with its shortest, so that this does not wait out a long prompt. */
    if (end == first + 1 || (is_shared(scheduler) ? account->served : scheduler->step) % 2 == 0) return end;
    *end = (struct turn){shortest_prompt(scheduler, first, end), account->time, .order = first->order - 1};
    return end + 1;
}

static int compare_turns(const void *left, const void *right)
{
    const struct turn *first = left, *second = right;
    if (first->time != second->time) return first->time < second->time ? -1 : 1;
    return (first->order > second->order) - (first->order < second->order);
}

struct turns list_turns(struct scheduler *scheduler, enum row_kind kind)
{
    struct turns turns = {scheduler->turns, scheduler->turns};
    scheduler->listing++;
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        struct tenant *tenant = sequence->job->tenant;
        if (!wants_rows(scheduler, sequence, kind) || tenant->listing == scheduler->listing) continue;
        tenant->listing = scheduler->listing;
        turns.end = list_tenant(scheduler, tenant, kind, turns.end);
    }
    qsort(turns.first, (size_t)(turns.end - turns.first), sizeof *turns.first, compare_turns);
    if (turns.first < turns.end)
        scheduler->row_times[kind] = MAX(scheduler->row_times[kind], turns.first->time);
    return turns;
}

void charge_rows(struct scheduler *scheduler, struct tenant *tenant, enum row_kind kind, uint32_t rows)
{
    struct row_account *account = &tenant->rows[kind];
    if (rows == 0) return;
    /* Taking turns keeps an account within this of the common time. One that is short of masks or of room in
     * the report would fall behind without end, and those who use what it leaves would run ahead. */
    const double common = scheduler->row_times[kind], reach = 2.0 * scheduler->capacity.batch_rows;
    account->time = MIN(MAX(account->time + (double)rows / tenant->weight, common - reach), common + reach);
    account->served += account->served_step != scheduler->step;
    account->served_step = scheduler->step;
    /* The common time moves on even for those who come and go, who would otherwise always be first. */
    scheduler->row_times[kind] += rows / (double)scheduler->tenants.busy_weight;
}
