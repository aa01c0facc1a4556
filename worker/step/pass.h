/* One run of a decoder over some positions, with the sampling and accepting that follow it. The
 * model runner and the drafters each gather theirs here.
 *
 * Where the back end records work, a pass of short runs is padded to one of at most 17 row counts and
 * replayed: all that varies then lies in one buffer on the device, sent just before. The
 * target's pass has a second record of each size, which ends before sampling, for steps that await masks.
 * Where the model has memory for adapters, each record has a twin that applies them. */
#pragma once

#include "worker/model/decoder.h"
#include "worker/step/sequences.h"

struct pass;

/* Device memory, which stays the same for the life of the pass. */
struct pass_output {
    uint32_t *reports;
    uint32_t *accepted;  /* One for each slot. NULL for a drafter, which samples a slot once a pass. */
    uint32_t vocabulary; /* Only this many of the decoder's logits are sampled. */
};

/* The decoder's device owns the result, and keeps any failure. */
struct pass *pass_create(const struct decoder *decoder, uint32_t slots, struct pass_output output);

/* Records every size, by running it on padding alone, so that no request waits for a record. Call it once
 * the caches are open. The device keeps any failure. */
void pass_record(struct pass *pass, const struct sequences *sequences);

/* How many more rows it can take. */
uint32_t pass_room(const struct pass *pass);

void pass_add_rows(struct pass *pass, uint32_t slot, uint32_t first_position, uint32_t count);
/* A decoder with recurrent layers needs this for the `count` rows that were added last, which begin within
 * the track's journal or at its end. The state will stand for `settled` positions: as many as now, or at
 * least all before these rows. The rest goes into the journal. A slot's rows must be neighbours in a pass. */
void pass_move_state(struct pass *pass, struct state_track *track, uint32_t count, uint32_t settled);
/* Writes `state` as it is after so many positions, the last of which is one of those rows. */
void pass_add_snapshot(struct pass *pass, uint32_t positions, uint32_t state);
/* Takes one of the rows that were added last through all layers. Returns its index in the batch. */
uint32_t pass_want_row(struct pass *pass, uint32_t position);
/* Samples one of the rows that were added last. Returns its index among the samples. */
uint32_t pass_add_sample(struct pass *pass, const struct sample_row *row);
void pass_add_span(struct pass *pass, struct draft_span span);

/* Gives the work to the device, and leaves the pass empty. Returns false if it was empty already. */
bool pass_run(struct pass *pass, const struct sequences *sequences);

/* ---- In place of pass_run, for a pass with `accepted` whose masks are not known yet */

/* Gives the device all that comes before the first sample is drawn. */
void pass_begin(struct pass *pass, const struct sequences *sequences);
void pass_constrain(struct pass *pass, uint32_t sample, struct list_range mask);
/* Gives it the rest, and leaves the pass empty. */
void pass_end(struct pass *pass);
/* Leaves it empty without that. */
void pass_abandon(struct pass *pass);
