/* The part of pass.h that gathers a pass on the host. */
#include "common/bounds.h"
#include "common/check.h"
#include "common/numbers.h"
#include "worker/step/pass_parts.h"

enum { MOST_REPLAYED_ROWS = 1024 }; /* Beyond this, launches are a small part of a pass. */

struct pass *pass_create(const struct decoder *decoder, uint32_t slots, struct pass_output output)
{
    struct arena *arena = &decoder->device->arena;
    const uint32_t rows = decoder->rows;
    struct pass *pass = ARENA_NEW(arena, struct pass);
    pass->id = decoder->device->recorders++;
    pass->decoder = decoder;
    pass->output = output;
    pass->slots = slots;
    if (decoder->device->ops->replay)
        pass->most_replayed_rows = MIN(MIN(rows, slots * RUN_MAX_ROWS), (uint32_t)MOST_REPLAYED_ROWS);
    const size_t bytes_before = arena->used_bytes;
    pass->added = (struct pass_arrays){
        .rows = ARENA_ARRAY(arena, struct batch_row, rows),
        .runs = ARENA_ARRAY(arena, struct batch_run, rows),
        .samples = ARENA_ARRAY(arena, struct sample_row, rows),
        .sampled_rows = ARENA_ARRAY(arena, uint32_t, rows),
        .spans = ARENA_ARRAY(arena, struct draft_span, rows),
        .own_places = ARENA_ARRAY(arena, uint32_t, rows),
        .sampled_places = ARENA_ARRAY(arena, uint32_t, rows),
        .previous_places = ARENA_ARRAY(arena, uint32_t, rows),
        .row_adapters = ARENA_ARRAY(arena, uint32_t, rows),
        .sample_adapters = ARENA_ARRAY(arena, uint32_t, rows),
        .state_spans = ARENA_ARRAY(arena, struct state_span, rows),
        .snapshots = ARENA_ARRAY(arena, uint32_t, rows),
    };
    _Static_assert(_Alignof(max_align_t) >= PASS_ARRAY_ALIGNMENT,
                   "The arena pads at least as much as packing does.");
    const size_t packed_bytes = arena->used_bytes - bytes_before;
    pass->packed = ARENA_ARRAY(arena, char, packed_bytes);
    pass->device_packed = device_allocate(decoder->device, packed_bytes, 1);
    return pass;
}

/* ---- Gathering */

uint32_t pass_room(const struct pass *pass)
{
    return pass->decoder->rows - pass->sizes.rows;
}

void pass_add_rows(struct pass *pass, uint32_t slot, uint32_t first_position, uint32_t count)
{
    struct pass_sizes *sizes = &pass->sizes;
    CHECK(count <= pass_room(pass));
    for (uint32_t done = 0; done < count; done += RUN_MAX_ROWS)
        pass->added.runs[sizes->runs++] =
            (struct batch_run){sizes->rows + done, MIN(count - done, (uint32_t)RUN_MAX_ROWS)};
    for (uint32_t i = 0; i < count; i++)
        pass->added.rows[sizes->rows++] = (struct batch_row){slot, first_position + i};
    sizes->position_limit = MAX(sizes->position_limit, first_position + count);
    pass->has_long_run |= count > RUN_MAX_ROWS;
}

/* Among the rows that were added last. */
static uint32_t row_of(const struct pass *pass, uint32_t position)
{
    const uint32_t last_row = pass->sizes.rows - 1, last_position = pass->added.rows[last_row].position;
    CHECK(position <= last_position);
    return last_row - (last_position - position);
}

/* The last span, if the row goes on with it, or a new one without rows. */
static struct state_span *state_span_at(struct pass *pass, const struct state_track *track, uint32_t row)
{
    _Static_assert((int)MAX_DRAFT_TOKENS <= (int)JOURNAL_STEPS, "A journal holds any draft.");
    struct pass_sizes *sizes = &pass->sizes;
    struct state_span *span = pass->added.state_spans + sizes->state_spans;
    const struct batch_row first = pass->added.rows[row];
    CHECK(track->settled <= first.position && first.position <= track->end);
    if (sizes->state_spans > 0 && span[-1].slot == first.slot) return span - 1;
    *span = (struct state_span){.slot = first.slot,
                                .state = track->state,
                                .fresh = track->settled == 0,
                                .first_row = row,
                                .replayed = first.position - track->settled,
                                .first_step = sizes->steps};
    sizes->state_spans++;
    sizes->steps += span->replayed;
    return span;
}

void pass_move_state(struct pass *pass, struct state_track *track, uint32_t count, uint32_t settled)
{
    const uint32_t rows = pass->sizes.rows;
    struct state_span *span = state_span_at(pass, track, rows - count);
    span->row_count += count;
    span->settled += settled - track->settled;
    pass->sizes.steps += count;
    track->settled = settled;
    track->end = pass->added.rows[rows - 1].position + 1;
    CHECK((span->settled == 0 || span->settled >= span->replayed) && track->end - settled <= JOURNAL_STEPS);
    for (uint32_t row = rows - count; row < rows; row++) pass->added.snapshots[row] = STATE_NONE;
}

void pass_add_snapshot(struct pass *pass, uint32_t positions, uint32_t state)
{
    pass->added.snapshots[row_of(pass, positions - 1)] = state;
}

uint32_t pass_want_row(struct pass *pass, uint32_t position)
{
    const uint32_t row = row_of(pass, position);
    const uint32_t first = pass->wanted.count ? MIN(pass->wanted.first, row) : row;
    pass->wanted = (struct share){first, MAX(pass->wanted.first + pass->wanted.count, row + 1) - first};
    return row;
}

uint32_t pass_add_sample(struct pass *pass, const struct sample_row *row)
{
    CHECK(row->slot == pass->added.rows[pass->sizes.rows - 1].slot);
    pass->added.sampled_rows[pass->sizes.samples] = pass_want_row(pass, row->position);
    pass->added.samples[pass->sizes.samples] = *row;
    return pass->sizes.samples++;
}

void pass_add_span(struct pass *pass, struct draft_span span)
{
    pass->added.spans[pass->sizes.spans++] = span;
}
