/* Sends plans and masks, and gathers the ranks' answers. */
#include <sched.h>

#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "router/engine/link_state.h"

static void free_frame(void *frame, void *hint)
{
    (void)hint;
    free(frame);
}

static void send_to_ranks(struct link *link, zmq_msg_t *frames, size_t count)
{
    for (struct rank *rank = link->ranks; rank < link->ranks + link->rank_count; rank++) {
        zmq_send(link->socket.handle, rank->identity.data, rank->identity.size, ZMQ_SNDMORE);
        for (size_t i = 0; i < count; i++) {
            zmq_msg_t shared;
            zmq_msg_init(&shared);
            zmq_msg_copy(&shared, &frames[i]);
            zmq_msg_send(&shared, link->socket.handle, i + 1 < count ? ZMQ_SNDMORE : 0);
            zmq_msg_close(&shared);
        }
    }
    sched_yield(); /* ZeroMQ's thread does the writing, and may have been woken on this core. */
}

static void await_answers(struct answers *answers, uint64_t step)
{
    zmq_msg_close(&answers->rows);
    arena_clear(&answers->arena);
    *answers = (struct answers){.step = step, .arena = answers->arena};
    zmq_msg_init(&answers->rows);
}

void link_send(struct link *link, const Lockstep__Worker__V1__Plan *plan)
{
    const size_t size = lockstep__worker__v1__plan__get_packed_size(plan);
    RESERVE(link->plan_room, link->plan_room_bytes, size);
    lockstep__worker__v1__plan__pack(plan, link->plan_room);
    zmq_msg_t packed;
    CHECK(zmq_msg_init_data(&packed, link->plan_room, size, free_frame, NULL) == 0);
    send_to_ranks(link, &packed, 1);
    zmq_msg_move(&link->sent_plan, &packed);
    link->plan_room_bytes = 0;
    link->plan_room = memory_reserve(NULL, &link->plan_room_bytes, 2 * size, 1);
    await_answers(&link->answers[plan->step % MAX_OPEN_STEPS], plan->step);
}

void link_send_masks(struct link *link, const Lockstep__Worker__V1__Masks *masks, struct span words)
{
    const size_t sizes[] = {0, lockstep__worker__v1__masks__get_packed_size(masks), words.size};
    zmq_msg_t frames[COUNT_OF(sizes)];
    for (size_t i = 0; i < COUNT_OF(frames); i++) CHECK(zmq_msg_init_size(&frames[i], sizes[i]) == 0);
    lockstep__worker__v1__masks__pack(masks, zmq_msg_data(&frames[1]));
    if (words.size > 0) memcpy(zmq_msg_data(&frames[2]), words.data, words.size);
    send_to_ranks(link, frames, COUNT_OF(frames));
    for (size_t i = 0; i < COUNT_OF(frames); i++) zmq_msg_close(&frames[i]);
}

enum link_event_kind take_drafts(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                 const struct received *received)
{
    if (!is_from(&link->ranks[0], RANK_GREETED, received)) return LINK_QUIET;
    link->drafts = reply->drafts;
    keep_reply(link, &link->drafts_arena);
    return LINK_DRAFTS;
}

enum link_event_kind take_result(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                 struct received *received)
{
    struct answers *answers = &link->answers[reply->result->step % MAX_OPEN_STEPS];
    const bool stale =
        !is_from(&link->ranks[reply->rank], RANK_GREETED, received) || reply->result->step != answers->step;
    if (stale || answers->answered[reply->rank]) return LINK_QUIET;
    answers->answered[reply->rank] = true;
    answers->mismatch |= answers->answered_count > 0 && reply->result->token_hash != answers->token_hash;
    answers->token_hash = reply->result->token_hash;
    if (reply->rank == 0) {
        answers->result = reply->result;
        keep_reply(link, &answers->arena);
        zmq_msg_move(&answers->rows, &received->parts[FRAME_ROWS]);
    }
    if (++answers->answered_count < link->rank_count) return LINK_QUIET;
    link->completed = answers;
    return answers->mismatch ? LINK_MISMATCH : LINK_RESULT;
}
