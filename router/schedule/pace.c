#include "router/schedule/pace.h"

#include <math.h>

#include "common/numbers.h"

static const double SLOWDOWN = 2.3;
enum { LEAST_ROWS = 2 };

static const double USUAL_RATE = 0.1, DEPTH_RATE = 0.5;

/* Attention doubles a row's cost no sooner than about here, even in small models. Since depth_cost is at most
 * 1, a usual time that has gone stale cannot starve prompts. */
static const double DEPTH_POSITIONS = 1024, FIRST_DEPTH_COST = 0.25;

struct pace pace_unmeasured(void)
{
    return (struct pace){.depth_cost = FIRST_DEPTH_COST};
}

static double row_cost(const struct pace *pace, uint32_t position)
{
    return 1 + pace->depth_cost * position / DEPTH_POSITIONS;
}

/* A Newton step towards the allowed time, damped where the prompt is too shallow to be the cause. */
static void learn_depth_cost(struct pace *pace, const struct pass_cost *cost, struct paced_step step)
{
    /* SLOWDOWN times the streams' step, and the further experts that so many rows read. */
    const double rows = pass_cost_rows_within(cost, step.streams, SLOWDOWN);
    const double allowed =
        pace->usual_seconds * pass_cost_relative(cost, rows) / pass_cost_relative(cost, pace->usual_streams);
    const double excess = fmin(fmax(log(step.seconds / allowed), -0.5), 0.5);
    const double depth = step.prompt_end / DEPTH_POSITIONS;
    const double change = excess * row_cost(pace, step.prompt_end) * depth / (1 + depth * depth);
    pace->depth_cost = fmin(fmax(pace->depth_cost + DEPTH_RATE * change, 0), 1);
}

void pace_measure(struct pace *pace, const struct pass_cost *cost, struct paced_step step)
{
    if (step.streams == 0 || !(step.seconds > 0)) return;
    if (step.prompt_end == 0) {
        const double rate = pace->usual_seconds > 0 ? USUAL_RATE : 1;
        pace->usual_seconds += rate * (step.seconds - pace->usual_seconds);
        pace->usual_streams += rate * (step.streams - pace->usual_streams);
    } else if (pace->usual_seconds > 0) {
        learn_depth_cost(pace, cost, step);
    }
}

uint32_t pace_prompt_rows(const struct pace *pace, const struct pass_cost *cost, uint32_t stream_rows,
                          uint32_t position)
{
    const double rows = pass_cost_rows_within(cost, stream_rows, SLOWDOWN) - stream_rows;
    return MAX((uint32_t)(rows / row_cost(pace, position)), LEAST_ROWS);
}
