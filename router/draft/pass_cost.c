#include "router/draft/pass_cost.h"

#include <math.h>

/* A few cores have their knee near 5 rows and a GPU above 100; a few steps find either from here. */
static const double FIRST_KNEE_ROWS = 6, LEAST_KNEE_ROWS = 1, MOST_KNEE_ROWS = 4096;
static const double FLOOR_RATE = 0.2, KNEE_RATE = 0.3;
/* The first is about what Granite's tokens show. */
static const double FIRST_SPREAD = 0.75, LEAST_SPREAD = 0.4, SPREAD_RATE = 0.3, SPREAD_STEP = 0.01;

struct pass_cost pass_cost_unmeasured(void)
{
    return (struct pass_cost){.knee_rows = FIRST_KNEE_ROWS, .spread = FIRST_SPREAD};
}

/* The experts that this many rows read, over those of one row. */
static double expert_reads(const struct pass_cost *cost, double rows)
{
    if (cost->routed_share == 0 || rows <= 1) return 1;
    const double sequences = fmin(fmax(cost->sequences, 1), rows);
    return (1 - pow(1 - cost->picked_share, sequences * pow(rows / sequences, cost->spread))) /
           cost->picked_share;
}

/* Of weights that take `reads` to read. */
static double part_cost(const struct pass_cost *cost, double reads, double rows)
{
    const double ratio = rows / cost->knee_rows;
    return sqrt(reads * reads + ratio * ratio);
}

double pass_cost_relative(const struct pass_cost *cost, double rows)
{
    return (1 - cost->routed_share) * part_cost(cost, 1, rows) +
           cost->routed_share * part_cost(cost, expert_reads(cost, rows), rows);
}

double pass_cost_rows_within(const struct pass_cost *cost, double rows, double factor)
{
    const double allowed = factor * pass_cost_relative(cost, rows);
    return cost->knee_rows * sqrt(allowed * allowed - 1);
}

/* The logarithm of measured / expected, cut so that one stalled pass cannot mislead for long. */
static double surprise(double measured, double expected)
{
    return fmin(fmax(log(measured / expected), -0.7), 0.7);
}

/* How far a pass is bound by arithmetic, from 0 to 1: minus d log(seconds) / d log(knee). */
static double arithmetic_share(const struct pass_cost *cost, double rows)
{
    const double ratio = rows / cost->knee_rows;
    const double dense = (1 - cost->routed_share) / part_cost(cost, 1, rows);
    const double routed = cost->routed_share / part_cost(cost, expert_reads(cost, rows), rows);
    return ratio * ratio * (dense + routed) / pass_cost_relative(cost, rows);
}

static double ratio_to_last(const struct pass_cost *cost, double rows)
{
    return pass_cost_relative(cost, rows) / pass_cost_relative(cost, cost->last_rows);
}

/* Each moves by the error, times how much it has to do with this ratio. */
static void move_knee_and_spread(struct pass_cost *cost, double rows, double seconds)
{
    const double ratio = ratio_to_last(cost, rows), error = surprise(seconds, cost->last_seconds * ratio);
    struct pass_cost wider = *cost;
    wider.spread += SPREAD_STEP;
    const double spread_slope = log(ratio_to_last(&wider, rows) / ratio) / SPREAD_STEP;
    const double knee_slope = arithmetic_share(cost, rows) - arithmetic_share(cost, cost->last_rows);
    const double knee = cost->knee_rows * exp(-KNEE_RATE * error * knee_slope);
    cost->knee_rows = fmin(fmax(knee, LEAST_KNEE_ROWS), MOST_KNEE_ROWS);
    cost->spread = fmin(fmax(cost->spread + SPREAD_RATE * error * spread_slope, LEAST_SPREAD), 1);
}

void pass_cost_measure(struct pass_cost *cost, double rows, double seconds)
{
    if (!(seconds > 0)) return;
    if (cost->floor_seconds > 0) {
        move_knee_and_spread(cost, rows, seconds);
        cost->floor_seconds *=
            exp(FLOOR_RATE * surprise(seconds, cost->floor_seconds * pass_cost_relative(cost, rows)));
    } else {
        cost->floor_seconds = seconds / pass_cost_relative(cost, rows);
    }
    cost->measurements++;
    cost->last_rows = rows;
    cost->last_seconds = seconds;
}
