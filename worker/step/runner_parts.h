/* What runner_setup.c prepares, and model_runner.c runs plans with. */
#pragma once

#include "worker/step/masking.h"
#include "worker/step/model_runner.h"
#include "worker/step/routed.h"

/* Where a work's rows lie among the reports. */
struct placement {
    uint32_t first_word;
    uint32_t reported_words; /* Of the rows that are sent whatever is accepted. */
    uint32_t bare_rows;      /* The first of those, which have no numbers. The host writes them. */
    uint32_t row_words;      /* Of the row that draws, and of each draft's. 0 if the work draws nothing. */
};

struct model_runner {
    struct device *device;
    struct step_limits limits;
    struct kv_cache cache;
    struct decoder *decoder;
    struct sequences *sequences; /* NULL until the cache has been laid out. */
    struct masking *masking;     /* The same. */
    struct pass *pass;
    struct routed *routed;
    struct drafter *drafter; /* May be NULL. */
    uint64_t last_verify_nanoseconds;

    /* A count of accepted tokens for each slot, then the reports, so that one download brings both. */
    uint32_t *device_output, *output;
    uint32_t first_report_word;
    bool has_opened_states;

    /* Each has room for every slot. */
    struct draft_request *requests;
    struct outcome *outcomes;
    struct placement *placements;
};

static inline bool drafter_has_cache(const struct model_runner *runner)
{
    return runner->drafter && runner->drafter->cache;
}
