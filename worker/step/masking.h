/* What a step does for masked work: it shows the router the worker's drafts, and brings the router's masks
 * into the table and to the rows that are sampled. See Masks in step.proto. */
#pragma once

#include "worker/step/pass.h"

struct masking;

/* The size of the table, for the other limits. */
uint32_t masking_places(const struct step_limits *limits);

/* The device owns the result, and keeps any failure. `sequences` holds the table. */
struct masking *masking_create(struct device *device, const struct step_limits *limits,
                               const struct sequences *sequences);

/* Call it after drafting, with an outcome for each work. It waits for the device only if it has something to
 * send, and only rank 0 ever has. */
bool masking_send_drafts(struct masking *masking, const struct plan *plan, const struct outcome *outcomes,
                         struct error *err);

/* This sample of the next pass takes the next of Masks.places. */
void masking_add(struct masking *masking, uint32_t sample);

/* Runs the pass, and if any sample was added, receives the masks while the model runs. `idle_nanoseconds` is
 * how long that left the device without work, given how long a step usually takes. Either way it leaves the
 * pass empty and nothing added. */
bool masking_run(struct masking *masking, struct pass *pass, const struct mask_source *source,
                 uint64_t usual_nanoseconds, uint64_t *idle_nanoseconds, struct error *err);
