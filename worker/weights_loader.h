/* Carries out the router's orders for new weights; see step.proto and staging.h. */
#pragma once

#include "worker/staging.h"

/* Set `worker`, and leave the rest zero. */
struct weights_loader {
    struct worker *worker;

    /* The rest is private. */
    struct staging *staging; /* NULL unless new weights are being read, or wait for their switch. */
    uint64_t number;         /* 0 once they have been discarded. */
    char *folder;            /* The last one that was ordered. */
    bool reading;
    bool reads_next; /* The folder waits for an abandoned reading to end. */
};

void weights_loader_free(struct weights_loader *loader);

void weights_loader_stage(struct weights_loader *loader, uint64_t number, const char *folder);
void weights_loader_discard(struct weights_loader *loader);
/* Replaces `*served_folder`, which is from malloc. */
bool weights_loader_switch(struct weights_loader *loader, char **served_folder, struct error *err);

/* Is readable when a reading has ended; -1 if none goes on. */
int weights_loader_descriptor(const struct weights_loader *loader);

/* As Staged. */
struct read_weights {
    uint64_t number;
    struct error refusal;
    struct staged_weights weights;
};

/* Once the descriptor is readable. Returns whether there is something to answer. */
bool weights_loader_end_reading(struct weights_loader *loader, struct read_weights *read);
