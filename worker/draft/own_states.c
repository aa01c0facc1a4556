#include "worker/draft/own_states.h"

#include "common/numbers.h"

/* A chat's next turn may rewrite the end of this prompt. */
enum { REWRITTEN_TOKENS = 16 };

struct own_states {
    struct proposer *proposer;
    const struct state_cache *cache;
    uint32_t slots, snapshot_count, next_snapshot; /* Snapshot i is state `slots + i`. They take turns. */
    uint32_t *page_snapshots; /* For each page: 0, or 1 more than the snapshot that it last had. */
    uint32_t *snapshot_pages;
};

struct own_states *own_states_create(struct proposer *proposer, const struct state_cache *cache,
                                     uint32_t page_count)
{
    struct arena *arena = &proposer->device->arena;
    const struct state_counts counts = state_cache_counts(cache);
    struct own_states *states = ARENA_NEW(arena, struct own_states);
    *states = (struct own_states){
        .proposer = proposer,
        .cache = cache,
        .slots = counts.slots,
        .snapshot_count = counts.states - counts.slots,
        .page_snapshots = ARENA_ARRAY(arena, uint32_t, page_count),
        .snapshot_pages = ARENA_ARRAY(arena, uint32_t, counts.states - counts.slots),
    };
    proposer->tracks = ARENA_ARRAY(arena, struct state_track, counts.slots);
    proposer->settles_first_row = true;
    return states;
}

/* This also takes rejected guesses out of the journal. */
void own_states_invalidate(struct own_states *states, const struct work *work)
{
    struct state_track *track = &states->proposer->tracks[work->slot];
    track->end = work->open ? 0 : MIN(track->end, work->first);
}

void own_states_forget_page(struct own_states *states, uint32_t page)
{
    states->page_snapshots[page] = 0;
}

static uint32_t page_before(const struct sequence *sequence, uint32_t boundary)
{
    return sequence->blocks[boundary / TOKENS_PER_BLOCK - 1];
}

static uint32_t last_boundary(uint32_t positions)
{
    return positions - positions % TOKENS_PER_BLOCK;
}

static uint32_t find_snapshot(const struct own_states *states, uint32_t page)
{
    const uint32_t number = states->page_snapshots[page];
    return number && states->snapshot_pages[number - 1] == page ? states->slots + number - 1 : STATE_NONE;
}

/* Sets the slot's state to the latest snapshot of at most so many positions, or to none. */
static void start_again(struct own_states *states, const struct sequences *sequences, uint32_t slot,
                        uint32_t positions)
{
    uint32_t boundary = last_boundary(positions);
    for (; boundary > 0; boundary -= TOKENS_PER_BLOCK) {
        const uint32_t snapshot = find_snapshot(states, page_before(&sequences->slots[slot], boundary));
        if (snapshot == STATE_NONE) continue;
        proposer_flush(states->proposer, sequences); /* The pass may be the one that writes it. */
        state_cache_copy(states->cache, snapshot, slot);
        break;
    }
    states->proposer->tracks[slot] = (struct state_track){slot, boundary, boundary};
}

static void advance(struct own_states *states, const struct sequences *sequences, uint32_t slot, uint32_t end)
{
    struct state_track *track = &states->proposer->tracks[slot];
    while (track->end < end) {
        const uint32_t room = proposer_make_room(states->proposer, sequences);
        const uint32_t first = track->end, count = MIN(end - first, room);
        pass_add_rows(states->proposer->pass, slot, first, count);
        pass_move_state(states->proposer->pass, track, count, first + count);
    }
}

/* Does nothing if the state has passed the boundary. */
static void take_snapshot(struct own_states *states, const struct sequences *sequences, uint32_t slot,
                          uint32_t boundary)
{
    if (states->snapshot_count == 0 || boundary <= states->proposer->tracks[slot].end) return;
    const uint32_t snapshot = states->next_snapshot, page = page_before(&sequences->slots[slot], boundary);
    if (snapshot == 0) proposer_flush(states->proposer, sequences); /* No pass may write one twice. */
    advance(states, sequences, slot, boundary);
    pass_add_snapshot(states->proposer->pass, boundary, states->slots + snapshot);
    states->snapshot_pages[snapshot] = page;
    states->page_snapshots[page] = snapshot + 1;
    states->next_snapshot = (snapshot + 1) % states->snapshot_count;
}

void own_states_catch_up(struct own_states *states, const struct sequences *sequences, uint32_t slot,
                         uint32_t missing, uint32_t end)
{
    struct state_track *track = &states->proposer->tracks[slot];
    track->end = MIN(track->end, missing);
    if (track->end == 0 || track->end < track->settled) start_again(states, sequences, slot, missing);
    /* These rows store keys again, and another sequence of the pass may be storing the same. */
    if (track->end < missing) proposer_flush(states->proposer, sequences);

    /* Where it parts from an earlier sequence, and where the next turn will. */
    const uint32_t prompt_tokens = MIN(sequences->slots[slot].sampler.prompt_tokens, end);
    const uint32_t turn = last_boundary(prompt_tokens - MIN(prompt_tokens, (uint32_t)REWRITTEN_TOKENS));
    take_snapshot(states, sequences, slot, MIN(last_boundary(missing), turn));
    take_snapshot(states, sequences, slot, turn);
    advance(states, sequences, slot, end);
}
