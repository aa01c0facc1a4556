/* Keeps one request's costly grammar from holding up the others. A mask usually takes microseconds, but may
 * take a second, and every stream in the step waits for it. It changes speed only.
 *
 * Each step grants every request as much of the parser's work as the model's pass hides. One that has used
 * more gets no masked rows until later steps have paid for it, unless nothing else can run. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The server's. */
struct mask_grants {
    uint64_t step;       /* Counts the tries to plan one. */
    uint64_t granted;    /* To each request, since the start. */
    uint64_t least_owed; /* By those that this step has turned away; 0 if there is none. */
};

/* A request's, or a caller's. Both start as zeros. */
struct mask_share {
    uint64_t paid_at;                            /* When so much has been granted, it is out of debt. */
    uint64_t work_per_row, earlier_work_per_row; /* Foreseen after the last step, and before it. */
    uint64_t planned_step, worked_step;          /* The last of each, which the rest describes. */
    uint32_t planned_rows, worked_rows;
    uint64_t step_work;
};

/* Before a step is planned. `pass_seconds` is 0 if it is not known. */
void mask_grants_begin_step(struct mask_grants *grants, double pass_seconds);

/* For a step that has found no work: lets in the first that was turned away, if there is one. */
bool mask_grants_forgive(struct mask_grants *grants);

/* Whether the request is in debt. It then counts as turned away. */
bool mask_share_sits_out(const struct mask_share *share, struct mask_grants *grants);

/* How many more masked rows the request may have in the step that is being planned. */
uint32_t mask_share_rows_left(struct mask_share *share, struct mask_grants *grants);
void mask_share_take_rows(struct mask_share *share, uint32_t rows);

/* Records what a row of step number `step` has cost. */
void mask_share_charge(struct mask_share *share, const struct mask_grants *grants, uint64_t step,
                       uint64_t work);

/* Whether that step's rows have cost so much more than was foreseen that its others must be put off. */
bool mask_share_is_spent(const struct mask_share *share, uint64_t step);

/* Whether the workers should not be left waiting for this request's grammar. */
bool mask_share_is_costly(const struct mask_share *share);
