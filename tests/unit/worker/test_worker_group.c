/* Each rank is a thread here, with a ZeroMQ context of its own. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <zmq.h>

#include "common/memory.h"
#include "tests/unit/unit.h"
#include "tests/unit/worker/support.h"
#include "worker/channel.h"
#include "worker/group/group.h"

enum { RANKS = 3 };

struct member {
    const char *folder;
    uint32_t rank;
    pthread_barrier_t *all_agree;
    uint64_t id, least, broadcast;
    bool agreed, agreed_after_loss;
    struct error err;
};

static bool gathers_parts_of_several_frames(struct group *group, struct member *member)
{
    const uint32_t words = 2 * CHANNEL_FRAME_BYTES / sizeof(uint32_t) + 3;
    uint32_t *parts = NEW_ARRAY(uint32_t, RANKS * words);
    for (uint32_t i = member->rank * words; i < (member->rank + 1) * words; i++) parts[i] = i;
    bool ok = group_gather(group, parts, words * sizeof *parts, &member->err);
    for (uint32_t i = 0; i < RANKS * words; i++) ok &= parts[i] == i;
    free(parts);
    return ok;
}

static void *take_part(void *argument)
{
    struct member *member = argument;
    void *context = zmq_ctx_new();
    struct group *group = group_join(context, member->folder, member->rank, RANKS, NULL, &member->err);
    member->least = 10 - member->rank;
    member->broadcast = 20 + member->rank;
    member->agreed = group && group_least(group, &member->least, &member->err) &&
                     group_broadcast(group, &member->broadcast, sizeof member->broadcast, &member->err) &&
                     gathers_parts_of_several_frames(group, member);
    pthread_barrier_wait(member->all_agree);
    if (member->agreed) member->id = group_id(group);
    if (member->agreed && member->rank != 0)
        member->agreed_after_loss = group_least(group, &(uint64_t){0}, &member->err);
    group_leave(group);
    zmq_ctx_term(context);
    return NULL;
}

static uint64_t meet_and_lose_a_rank(const char *folder)
{
    pthread_barrier_t all_agree;
    pthread_barrier_init(&all_agree, NULL, RANKS);
    pthread_t threads[RANKS];
    struct member members[RANKS];
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        members[rank] = (struct member){folder, rank, &all_agree, .agreed = false};
        ck_assert_int_eq(pthread_create(&threads[rank], NULL, take_part, &members[rank]), 0);
    }
    for (uint32_t rank = 0; rank < RANKS; rank++) pthread_join(threads[rank], NULL);
    pthread_barrier_destroy(&all_agree);
    for (const struct member *member = members; member < members + RANKS; member++) {
        ck_assert_msg(member->agreed, "%s", member->err.message);
        ck_assert(member->id == members[0].id && member->least == 8 && member->broadcast == 20);
        ck_assert(member->rank == 0 || (!member->agreed_after_loss && member->err.kind == ERROR_UNAVAILABLE));
    }
    return members[0].id;
}

START_TEST(ranks_agree_and_give_up_on_one_that_leaves)
{
    char folder[] = "/tmp/lockstep-test-XXXXXX";
    ck_assert_ptr_nonnull(mkdtemp(folder));
    const uint64_t first_id = meet_and_lose_a_rank(folder);
    ck_assert_uint_ne(meet_and_lose_a_rank(folder), first_id);
    for (const char *const *name = (const char *const[]){"0-1", "0-2", "1-2", "", NULL}; *name; name++) {
        char path[64];
        snprintf(path, sizeof path, "%s/%s", folder, *name);
        remove(path);
    }
}

START_TEST(a_missing_folder_is_named)
{
    void *context = zmq_ctx_new();
    struct error err;
    ck_assert_ptr_null(group_join(context, "/no/such/folder", 0, 2, NULL, &err));
    assert_error(&err, "--link-dir: ipc:///no/such/folder");
    zmq_ctx_term(context);
}

void add_tests(TCase *tests)
{
    tcase_add_test(tests, ranks_agree_and_give_up_on_one_that_leaves);
    tcase_add_test(tests, a_missing_folder_is_named);
}
