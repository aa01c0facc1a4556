/* The recurrent states of a draft model, of which the router knows nothing. Each slot has one, and the others
 * are snapshots. A snapshot belongs to the block at whose end it was taken, until that is written again or
 * newer snapshots need the room. So whoever shares the block finds it. */
#pragma once

#include "worker/draft/proposer.h"

struct own_states;

/* `cache` is open, and belongs to the proposer's decoder. The device owns the result. */
struct own_states *own_states_create(struct proposer *proposer, const struct state_cache *cache,
                                     uint32_t page_count);

/* The target is about to write the work's positions, or this page. */
void own_states_invalidate(struct own_states *states, const struct work *work);
void own_states_forget_page(struct own_states *states, uint32_t page);

/* Gives the proposer the rows that bring the slot's state to `end`. The drafter has the keys and values of
 * the positions before `missing`, and gets those of the others. */
void own_states_catch_up(struct own_states *states, const struct sequences *sequences, uint32_t slot,
                         uint32_t missing, uint32_t end);
