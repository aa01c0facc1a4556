/* The sequences in a worker's slots: their tokens, blocks and lists on the device, and what the host
 * needs to know of them. It trusts its callers; see plan_check.h. */
#pragma once

#include "common/buffer.h"
#include "worker/device.h"
#include "worker/step/states.h"

struct sequence {
    bool open;
    uint32_t token_count, block_count;
    uint32_t *blocks; /* The first page of each, which stands for the block if it is a full one. */
    uint32_t numbers_from;
    uint32_t adapter;          /* Its place, or 0. */
    struct report_shape shape; /* The sampler's, with the routed experts. */
    struct sample_row sampler; /* All but the position, the task and the place of the report. */
};

struct sequences {
    struct sequence *slots;
    struct sequence_tables tables; /* Its `blocks` are [slots, pages of a block, blocks]. */
    uint32_t *lists; /* Device memory: each slot's lists, those of the plan at hand, then masks. */
    uint32_t first_mask_word;
    struct states *states; /* The target's, if it has any. The model runner keeps them. */

    /* The rest is private. */
    struct device *device;
    const struct step_limits *limits;
    uint32_t slot_count, slot_list_words, table_blocks;
    struct word_update *updates, *device_updates;
    uint32_t update_count;
    struct id_list slot_lists, plan_lists; /* On their way to the device. They never grow. */
};

/* The device owns the result, and keeps any failure to allocate. `limits` must outlive it. */
struct sequences *sequences_create(struct device *device, const struct step_limits *limits,
                                   struct error *err);

/* Takes in the plan's new sequences, tokens, drafts and blocks. */
void sequences_apply(struct sequences *sequences, const struct plan *plan);

/* The sampler's settings for a row. A row that describes a prompt token gets neutral ones. */
struct sample_row sequences_sample_row(const struct sequences *sequences, uint32_t slot, uint32_t position);

/* Gives a row selected ids of its own. All such lists of a plan are then sent at once. */
void sequences_select_ids(struct sequences *sequences, struct sample_row *row, struct word_list ids);
void sequences_send_selected_ids(struct sequences *sequences);
