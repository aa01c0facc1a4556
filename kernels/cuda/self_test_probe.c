#include "common/memory.h"
#include "kernels/cuda/probe.h"
#include "kernels/cuda/self_test.h"
#include "kernels/math/numbers.h"

/* Of a row's error, relative to the length of a typical row. Rounding to bf16 gives up to 0.005 on the
 * emulator, and four bits give 0.085. The margin is for a card's own rounding; a wrong index gives about 1.
 */
#define TOLERANCE 0.05
#define LOW_BIT_TOLERANCE 0.25

struct comparison {
    const struct probe_plan *plan;
    char *expected, *whole, *part; /* Outputs: the reference's, and those of all rows and of a trial's. */
};

/* The squared distance between two rows, or without `other` the squared length of one. */
static double squared_distance(const struct probe_stage *stage, const void *row, const void *other)
{
    double sum = 0;
    for (uint32_t i = 0; i < stage->width; i++) {
        const double difference =
            number_read(row, stage->type, i) - (other ? number_read(other, stage->type, i) : 0);
        sum += difference * difference;
    }
    return sum;
}

static bool near_reference(const struct comparison *results, uint32_t index, struct error *err)
{
    const struct probe_stage *stage = &results->plan->stages[index];
    double typical = 0;
    for (uint32_t row = 0; row < PROBE_ROWS; row++)
        typical +=
            squared_distance(stage, results->expected + probe_offset_bytes(results->plan, index, row), NULL) /
            PROBE_ROWS;
    const double tolerance = stage->approximate ? LOW_BIT_TOLERANCE : TOLERANCE;
    for (uint32_t row = 0; row < PROBE_ROWS; row++) {
        const size_t place = probe_offset_bytes(results->plan, index, row);
        const double error =
            sqrt(squared_distance(stage, results->whole + place, results->expected + place) / typical);
        if (error <= tolerance) continue;
        return error_set(err, ERROR_INTERNAL,
                         "%s: row %u differs from the reference by %.3g, where %.3g is allowed", stage->name,
                         row, error, tolerance);
    }
    return true;
}

static bool same_bits(const struct comparison *results, uint32_t index, const struct probe_trial *trial,
                      struct error *err)
{
    const struct probe_stage *stage = &results->plan->stages[index];
    for (uint32_t row = trial->first; row < trial->first + trial->count; row++) {
        const size_t place = probe_offset_bytes(results->plan, index, row);
        if (memcmp(results->part + place, results->whole + place, stage->width * number_bytes(stage->type)) ==
            0)
            continue;
        return error_set(err, ERROR_INTERNAL,
                         "%s: row %u has other bits in a batch of %u%s than in a batch of %u", stage->name,
                         row, trial->count, trial->replayed ? ", replayed from a graph," : "", PROBE_ROWS);
    }
    return true;
}

static bool run_reference(struct backend *reference, const struct comparison *results, struct error *err)
{
    struct probe *probe = probe_create(reference, results->plan, err);
    if (!probe) return false;
    const bool ran = probe_run(probe, 0, PROBE_ROWS, false, results->expected, err);
    probe_destroy(probe);
    return ran;
}

static bool run_trial(struct probe *probe, const struct probe_trial *trial, void *outputs, struct error *err)
{
    struct cuda_device *device = device_of(probe->backend);
    const uint32_t multiprocessors = device->multiprocessors;
    device->multiprocessors = trial->multiprocessors;
    const bool ran = probe_run(probe, trial->first, trial->count, trial->replayed, outputs, err);
    device->multiprocessors = multiprocessors;
    return ran;
}

static bool check_probe(struct probe *probe, const struct probe_trial *trials,
                        const struct comparison *results, struct error *err)
{
    const struct probe_stage *stages = probe->plan->stages;
    if (!run_trial(probe, &(struct probe_trial){0, PROBE_ROWS, 1, false}, results->whole, err)) return false;
    for (uint32_t i = 0; stages[i].name; i++)
        if (!near_reference(results, i, err)) return false;

    for (const struct probe_trial *trial = trials; trial->count; trial++) {
        if (trial->replayed && !probe->backend->ops->replay) continue;
        if (!run_trial(probe, trial, results->part, err)) return false;
        for (uint32_t i = 0; stages[i].name; i++)
            if (!same_bits(results, i, trial, err)) return false;
    }
    return true;
}

bool self_test_probe(struct backend *backend, struct backend *reference, const struct probe_plan *plan,
                     const struct probe_trial *trials, struct error *err)
{
    struct probe *probe = probe_create(backend, plan, err);
    if (!probe) return false;
    const size_t bytes = probe_output_bytes(plan);
    char *outputs = NEW_ARRAY(char, 3 * bytes);
    const struct comparison results = {plan, outputs, outputs + bytes, outputs + 2 * bytes};
    const bool passed = run_reference(reference, &results, err) && check_probe(probe, trials, &results, err);
    free(outputs);
    device_forget_graphs(device_of(backend));
    probe_destroy(probe);
    return passed;
}
