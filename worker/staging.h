/* New weights on their way in. A thread of its own reads the rank's share of a folder into host memory and
 * checks it, while steps go on. From then on nothing can be wrong with them, and the folder may change.
 *
 * They are then written over the old ones, low-bit copies included. No address changes, so recorded CUDA
 * graphs stay valid, and the device needs no spare memory. */
#pragma once

#include "worker/worker.h"

struct staging;

struct staging *staging_start(struct worker *worker, const char *folder);

/* Abandons the reading if it still goes on, and waits for the piece at hand. Takes NULL. */
void staging_destroy(struct staging *staging);

/* Becomes readable when the reading has ended. */
int staging_descriptor(const struct staging *staging);

/* Has the reading end soon, with an error. */
void staging_abandon(struct staging *staging);

struct staged_weights {
    struct weights_hash hash;
    uint64_t files_stamp;    /* See checkpoint_stamp. */
    uint64_t rounded_values; /* See checkpoint_rounded_values. */
};

/* Waits for the reading to end. */
bool staging_finish(struct staging *staging, struct staged_weights *weights, struct error *err);

/* Only after staging_finish has succeeded. It fails only if the device does. */
bool staging_apply(const struct staging *staging, struct error *err);
