#include "common/memory.h"
#include "kernels/cuda/probe_layer.h"
#include "kernels/cuda/self_test.h"
#include "kernels/math/numbers.h"

/* Of a row's error, relative to the length of a typical row. Rounding to bf16 gives up to 0.015 by the last
 * stage, and four bits give 0.093. The margin is for a card's own rounding; a wrong index gives about 1. */
#define TOLERANCE 0.05
#define LOW_BIT_TOLERANCE 0.25

/* A batch of the probe's rows. Tiles are chosen by the count of multiprocessors, so pretending to have
 * one, or a great many, reaches every kernel with a small case on any card. */
struct trial {
    uint32_t first, count, multiprocessors;
    bool replayed;
};

static const struct trial WHOLE = {0, PROBE_ROWS, 1, false};

static const struct trial PARTS[] = {
    {97, 40, 1, false},     {90, 50, 4, false},    {100, 33, 1000, false},
    {119, 20, 1000, false}, {125, 9, 1000, false}, {5, 1, 1, false},
    {130, 1, 1000, false},  {126, 4, 1000, true}, /* Records a graph, */
    {126, 4, 1000, true},                         /* and replays it. */
};

struct comparison {
    struct probe_stage stages[PROBE_STAGES];
    struct probe_outputs expected, whole, part;
};

static const void *row_of(const struct probe_outputs *outputs, const struct probe_stage *stage, uint32_t row)
{
    return (const char *)outputs + stage->offset_bytes +
           (size_t)row * stage->width * number_bytes(stage->type);
}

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

static bool near_reference(const struct comparison *results, const struct probe_stage *stage,
                           struct error *err)
{
    double typical = 0;
    for (uint32_t row = 0; row < PROBE_ROWS; row++)
        typical += squared_distance(stage, row_of(&results->expected, stage, row), NULL) / PROBE_ROWS;
    const double tolerance = stage->approximate ? LOW_BIT_TOLERANCE : TOLERANCE;
    for (uint32_t row = 0; row < PROBE_ROWS; row++) {
        const void *found = row_of(&results->whole, stage, row),
                   *expected = row_of(&results->expected, stage, row);
        const double error = sqrt(squared_distance(stage, found, expected) / typical);
        if (error <= tolerance) continue;
        return error_set(err, ERROR_INTERNAL,
                         "%s: row %u differs from the reference by %.3g, where %.3g is allowed", stage->name,
                         row, error, tolerance);
    }
    return true;
}

static bool same_bits(const struct comparison *results, const struct probe_stage *stage,
                      const struct trial *trial, struct error *err)
{
    const size_t row_bytes = stage->width * number_bytes(stage->type);
    for (uint32_t row = trial->first; row < trial->first + trial->count; row++) {
        if (memcmp(row_of(&results->part, stage, row), row_of(&results->whole, stage, row), row_bytes) == 0)
            continue;
        return error_set(err, ERROR_INTERNAL,
                         "%s: row %u has other bits in a batch of %u%s than in a batch of %u", stage->name,
                         row, trial->count, trial->replayed ? ", replayed from a graph," : "", PROBE_ROWS);
    }
    return true;
}

static bool run_reference(struct backend *reference, uint32_t head_size, struct probe_outputs *outputs,
                          struct error *err)
{
    struct probe_layer *layer = probe_layer_create(reference, head_size, err);
    if (!layer) return false;
    const bool ran = probe_layer_run(layer, 0, PROBE_ROWS, false, outputs, err);
    probe_layer_destroy(layer);
    return ran;
}

static bool run_trial(struct cuda_device *device, struct probe_layer *layer, const struct trial *trial,
                      struct probe_outputs *outputs, struct error *err)
{
    const uint32_t multiprocessors = device->multiprocessors;
    device->multiprocessors = trial->multiprocessors;
    const bool ran = probe_layer_run(layer, trial->first, trial->count, trial->replayed, outputs, err);
    device->multiprocessors = multiprocessors;
    return ran;
}

static bool check_layer(struct backend *backend, struct probe_layer *layer, struct comparison *results,
                        struct error *err)
{
    if (!run_trial(device_of(backend), layer, &WHOLE, &results->whole, err)) return false;
    for (size_t i = 0; i < PROBE_STAGES; i++)
        if (!near_reference(results, &results->stages[i], err)) return false;

    for (const struct trial *trial = PARTS; trial < PARTS + COUNT_OF(PARTS); trial++) {
        if (trial->replayed && !backend->ops->replay) continue;
        if (!run_trial(device_of(backend), layer, trial, &results->part, err)) return false;
        for (size_t i = 0; i < PROBE_STAGES; i++)
            if (!same_bits(results, &results->stages[i], trial, err)) return false;
    }
    return true;
}

bool self_test_layer(struct backend *backend, struct backend *reference, uint32_t head_size,
                     struct error *err)
{
    struct probe_layer *layer = probe_layer_create(backend, head_size, err);
    if (!layer) return false;
    struct comparison *results = NEW(struct comparison);
    probe_list_stages(head_size, results->stages);
    const bool passed = run_reference(reference, head_size, &results->expected, err) &&
                        check_layer(backend, layer, results, err);
    free(results);
    probe_layer_destroy(layer);
    return passed || error_prefix(err, "with heads of %u", head_size);
}
