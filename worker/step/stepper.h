/* Runs plans: it drafts, runs the target once over all rows, samples and accepts. A step allocates
 * nothing, and waits for the device once. */
#pragma once

#include "worker/draft/drafter.h"
#include "worker/model/decoder.h"

struct stepper;

/* The device owns the result. Give it a drafter if there is one, then open its cache. */
struct stepper *stepper_create(struct device *device, const struct model *model, uint32_t slots,
                               uint32_t batch_rows, struct error *err);

const struct step_limits *stepper_limits(const struct stepper *stepper);
struct decoder *stepper_decoder(const struct stepper *stepper);
void stepper_set_drafter(struct stepper *stepper, struct drafter *drafter);

/* What each block of the cache will take, with the drafter's part. */
size_t stepper_block_bytes(const struct stepper *stepper);

/* The context shrinks if the blocks cannot hold it. Also records the passes, so all ranks must call it. */
bool stepper_open_cache(struct stepper *stepper, uint32_t block_count, struct error *err);

/* The result is valid until the next call. A plan that is refused as ERROR_INVALID has changed nothing. */
bool stepper_run(struct stepper *stepper, const struct plan *plan, struct step_result *result,
                 struct error *err);
