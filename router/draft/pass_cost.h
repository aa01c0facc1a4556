/* Learns how long a pass through a model takes, by its rows.
 *
 * A pass is bound by memory up to some number of rows, the knee, and by arithmetic after it:
 *
 *     seconds(rows) = floor * sqrt(1 + (rows / knee)^2)
 *
 * Experts are the exception: each row picks k of E, so r rows read about E * (1 - (1 - k / E)^r) of them.
 * Their share of the pass has that over k in the place of the 1. So the floor is still what it takes to read
 * one row's weights, and the knee is still the device's.
 *
 * Neighbouring tokens tend to pick the same experts, so in r each sequence counts as its rows to the power of
 * a `spread` of at most 1.
 *
 * The floor drifts with the contexts and the machine's load. The knee and the spread are learnt only from the
 * ratio of neighbouring passes, which that drift leaves alone. */
#pragma once

#include <stdint.h>

struct pass_cost {
    double floor_seconds; /* 0 until a pass has been measured. */
    double knee_rows;
    double last_rows, last_seconds;
    double routed_share, picked_share; /* As in struct sparsity, and k / E. Both 0 for a dense model. */
    double spread;
    uint32_t sequences; /* That the rows are taken to belong to. */
    uint64_t measurements;
};

struct pass_cost pass_cost_unmeasured(void);

void pass_cost_measure(struct pass_cost *cost, double rows, double seconds);

/* In units of the floor. */
double pass_cost_relative(const struct pass_cost *cost, double rows);

/* The most rows whose pass takes at most `factor` times that of `rows`, not counting the reading of further
 * experts. A bound on that would leave a prompt a few rows in each step, each with experts of its own. */
double pass_cost_rows_within(const struct pass_cost *cost, double rows, double factor);
