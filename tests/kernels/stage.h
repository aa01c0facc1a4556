/* Sequences that go through a recurrent layer in any pieces. After each pass, every result and all of every
 * pool must have the bits of the same texts decoded alone, a token at a time; and those are near the
 * reference's. */
#pragma once

#include "tests/kernels/recurrence.h"

struct decoded_text {
    float *inputs;                       /* [length, width] */
    float *steps, *out;                  /* What the two operations gave for each position. */
    const float **states[POOL_JOURNALS]; /* Of each kind, after each position. */
};

struct decoded_text decode_text(struct trial *trial, const struct recurrent_layer *layer, float *inputs,
                                uint32_t length);

enum { STAGE_TEXTS = 2 };

struct stage {
    struct rig *rig;
    uint32_t length;
    struct decoded_text texts[STAGE_TEXTS];
    float *expected[POOL_KINDS];
    uint32_t *states;   /* In a random order: one for each slot, and then those for snapshots. */
    uint32_t snapshots; /* So far. */
};

struct stage stage_create(struct trial *trial, const struct recurrent_layer *layer, uint32_t length,
                          struct rig_limits limits);

/* A new one has only its slot set. It gets the state and journal as the slot's last owner left them. */
struct actor {
    uint32_t slot;
    uint32_t stored, kept; /* The positions in its state, and the further ones in its journal. */
};

/* What one actor does in a pass. */
struct piece {
    struct actor *actor; /* NULL for padding. */
    uint32_t rows;
    uint32_t drafts; /* So many of the last rows stay out of the state. */
    bool holds;      /* So do all other steps. */
    uint32_t wrong;  /* So many of the last rows, which must stay out, are not the text's and are rejected. */
    uint64_t snapshots; /* A bit for each row that is not wrong. */
};

void stage_play(struct stage *stage, const struct piece *pieces, uint32_t count);
