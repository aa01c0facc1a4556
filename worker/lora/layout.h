/* A rank's share of an adapter, as the kernel reads it: a term for each part of each matrix, and then their
 * factors. It touches no device. Any thread. */
#pragma once

#include "worker/lora/targets.h"

/* Where an adapter's numbers come from: its files, or a generator in a test. */
struct lora_source {
    void *context;
    /* As peft_shape and peft_read. */
    struct lora_shape (*shape)(void *context, size_t target, uint32_t expert);
    bool (*read)(void *context, size_t target, uint32_t expert, struct lora_factors *, struct error *);
};

/* A lora_term that holds wherever the adapter lies. */
struct relative_term {
    size_t a_bytes, b_bytes; /* From the adapter's start. */
    uint32_t rank;
    float scale;
};

/* What the host keeps of an adapter. A zeroed one is none. */
struct lora_layout {
    struct relative_term *terms;
    bool *touches;      /* For each matrix. */
    size_t first_bytes; /* Where the factors begin. The terms go before them. */
    size_t end_bytes;
};

/* Enough for any rank's share. It is the same on every rank, so that all agree on what fits. */
size_t lora_bytes(const struct lora_targets *targets, struct lora_source source);

/* Writes the factors into `image`, which is host memory of lora_bytes. Free `layout` even if it fails. */
bool lora_lay_out(const struct lora_targets *targets, struct lora_source source, char *image,
                  struct lora_layout *layout, struct error *err);

void lora_layout_free(struct lora_layout *layout);
