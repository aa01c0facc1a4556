#include "router/schedule/mask_share.h"

#include "common/numbers.h"

/* In steps of the parser, as matcher_work counts them. Those of costly masks have taken 0.3 to 2.4 ns. */
static const double WORK_PER_SECOND = 1e9, LEAST_PASS_SECONDS = 1e-3;
enum {
    PLANNED_STEP_WORK = 32 << 20,
    MAX_STEP_WORK = 4 * PLANNED_STEP_WORK,
    COSTLY_ROW_WORK = 256 << 10,
};

void mask_grants_begin_step(struct mask_grants *grants, double pass_seconds)
{
    grants->step++;
    grants->granted += (uint64_t)(WORK_PER_SECOND * MAX(pass_seconds, LEAST_PASS_SECONDS));
    grants->least_owed = 0;
}

bool mask_grants_forgive(struct mask_grants *grants)
{
    const uint64_t owed = grants->least_owed;
    grants->granted += owed;
    grants->least_owed = 0;
    return owed > 0;
}

bool mask_share_sits_out(const struct mask_share *share, struct mask_grants *grants)
{
    if (share->paid_at <= grants->granted) return false;
    const uint64_t owed = share->paid_at - grants->granted;
    if (grants->least_owed == 0 || owed < grants->least_owed) grants->least_owed = owed;
    return true;
}

uint32_t mask_share_rows_left(struct mask_share *share, struct mask_grants *grants)
{
    if (mask_share_sits_out(share, grants)) return 0;
    if (share->planned_step != grants->step) share->planned_rows = 0;
    share->planned_step = grants->step;
    const uint32_t most = (uint32_t)MAX(PLANNED_STEP_WORK / (share->work_per_row + 1), 1);
    return most - MIN(most, share->planned_rows);
}

void mask_share_take_rows(struct mask_share *share, uint32_t rows)
{
    share->planned_rows += rows;
}

void mask_share_charge(struct mask_share *share, const struct mask_grants *grants, uint64_t step,
                       uint64_t work)
{
    if (share->worked_step != step) {
        share->worked_step = step;
        share->earlier_work_per_row = share->work_per_row;
        share->worked_rows = 0;
        share->step_work = 0;
    }
    share->worked_rows++;
    share->step_work += work;
    share->work_per_row = MAX(share->step_work / share->worked_rows, share->earlier_work_per_row / 2);
    share->paid_at = MAX(share->paid_at, grants->granted) + work;
}

bool mask_share_is_spent(const struct mask_share *share, uint64_t step)
{
    return share->worked_step == step && share->step_work > MAX_STEP_WORK;
}

bool mask_share_is_costly(const struct mask_share *share)
{
    return share->work_per_row > COSTLY_ROW_WORK;
}
