/* What becomes of KV events at the limit of each queue. */
#include <endian.h>
#include <zmq.h>

#include "common/memory.h"
#include "router/events/batch.h"
#include "router/events/publisher.h"
#include "tests/unit/unit.h"

enum { ENDPOINT_BYTES = 64 };

struct subscriber {
    void *context, *socket;
    char endpoint[ENDPOINT_BYTES];
};

/* It queues one message at most. */
static struct subscriber subscribe(void)
{
    struct subscriber subscriber = {.context = zmq_ctx_new()};
    subscriber.socket = zmq_socket(subscriber.context, ZMQ_SUB);
    zmq_setsockopt(subscriber.socket, ZMQ_RCVHWM, &(int){1}, sizeof(int));
    zmq_setsockopt(subscriber.socket, ZMQ_LINGER, &(int){0}, sizeof(int));
    zmq_setsockopt(subscriber.socket, ZMQ_SUBSCRIBE, "", 0);
    ck_assert_int_eq(zmq_bind(subscriber.socket, "tcp://127.0.0.1:0"), 0);
    zmq_getsockopt(subscriber.socket, ZMQ_LAST_ENDPOINT, subscriber.endpoint, &(size_t){ENDPOINT_BYTES});
    return subscriber;
}

static void unsubscribe(struct subscriber *subscriber)
{
    zmq_close(subscriber->socket);
    zmq_ctx_term(subscriber->context);
}

struct heard {
    uint64_t number;
    bool clears, stores;
};

static struct heard hear(const struct subscriber *subscriber)
{
    char payload[4096];
    uint64_t number;
    zmq_recv(subscriber->socket, payload, 0, 0);
    ck_assert_int_eq(zmq_recv(subscriber->socket, &number, sizeof number, 0), sizeof number);
    const int received = zmq_recv(subscriber->socket, payload, sizeof payload, 0);
    const size_t size = MIN((size_t)received, sizeof payload);
    return (struct heard){be64toh(number), memmem(payload, size, "AllBlocksCleared", 16) != NULL,
                          memmem(payload, size, "BlockStored", 11) != NULL};
}

static void store_first_block(struct journal *journal, uint8_t number)
{
    journal_stored(journal, PART_FULL, &(struct block_key){{number}},
                   &(struct block_content){.ids = (uint32_t[TOKENS_PER_BLOCK]){number}});
}

static void note_kind(void *kinds, const struct entry *entry)
{
    id_list_push(kinds, entry->kind);
}

START_TEST(a_full_journal_drops_only_blocks_and_says_so)
{
    struct journal *journal = journal_create(2 * sizeof(struct entry));
    struct id_list kinds = {0};
    for (uint8_t i = 0; i < 100; i++) store_first_block(journal, i);
    journal_named(journal, "adapter", NULL);
    journal_read(journal, note_kind, &kinds);
    store_first_block(journal, 0);
    journal_read(journal, note_kind, &kinds);
    const uint32_t expected[] = {ENTRY_STORED, ENTRY_STORED, ENTRY_UNNAMED, ENTRY_LOST, ENTRY_STORED};
    ck_assert_uint_eq(kinds.count, COUNT_OF(expected));
    ck_assert_mem_eq(kinds.ids, expected, sizeof expected);
    id_list_free(&kinds);
    journal_destroy(journal);
}
END_TEST

START_TEST(a_full_history_begins_again_with_the_whole_cache)
{
    enum { MESSAGES = 6 };
    struct subscriber subscriber = subscribe();
    const struct settings settings = {.kv_events_endpoint = subscriber.endpoint,
                                      .kv_events_replay_endpoint = "tcp://127.0.0.1:0"};
    struct publisher *publisher;
    struct error err;
    ck_assert(publisher_start(&settings, "model", (struct publisher_limits){1 << 20, {MESSAGES, 1 << 20}},
                              &publisher, &err));
    struct heard heard;
    do heard = hear(&subscriber);
    while (!heard.clears);
    for (uint64_t number = heard.number + 1; number < MESSAGES; number++) {
        store_first_block(publisher_journal(publisher), (uint8_t)number);
        heard = hear(&subscriber);
        ck_assert(heard.number == number && heard.stores && !heard.clears);
    }
    heard = hear(&subscriber);
    ck_assert(heard.number == 0 && heard.stores && heard.clears);
    publisher_stop(publisher);
    unsubscribe(&subscriber);
}
END_TEST

START_TEST(a_subscriber_that_does_not_read_misses_messages_and_holds_nobody_up)
{
    enum { MESSAGES = 8000 };
    static const char payload[8192];
    struct subscriber subscriber = subscribe();
    struct error err;
    struct channel *channel = channel_open(subscriber.endpoint, NULL, "kv", PUBLISHER_LIMITS.history, &err);
    /* A socket that listens sends its subscription only once it is used. */
    while (!channel_wait(channel, 1)) zmq_recv(subscriber.socket, NULL, 0, ZMQ_DONTWAIT);
    for (int i = 0; i < MESSAGES; i++) channel_send(channel, (struct span){payload, sizeof payload});
    uint64_t count = 0;
    for (; hear(&subscriber).number < MESSAGES; count++) channel_send(channel, span_of("later"));
    ck_assert(count > 0 && count < MESSAGES);
    unsubscribe(&subscriber);
    channel_close(channel);
}
END_TEST

static void note_size(void *sizes, struct span payload)
{
    id_list_push(sizes, (uint32_t)payload.size);
}

START_TEST(a_long_prompt_is_cut_into_messages)
{
    enum { BLOCKS = 20000 };
    struct id_list sizes = {0};
    struct batch *batch = batch_create(note_size, &sizes);
    const uint32_t ids[TOKENS_PER_BLOCK] = {0};
    for (uint64_t i = 0; i < BLOCKS; i++)
        batch_store(batch, PART_FULL, &(struct told_block){i + 1, i, i == 0, .ids = ids});
    batch_send(batch);
    size_t total = 0;
    for (size_t i = 0; i < sizes.count; total += sizes.ids[i++])
        ck_assert_uint_lt(sizes.ids[i], BATCH_BYTES * 5 / 4);
    /* A hash takes 9 bytes, and a small id one. */
    ck_assert_uint_eq(total / BLOCKS, 9 + TOKENS_PER_BLOCK);
    id_list_free(&sizes);
    batch_destroy(batch);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, a_full_journal_drops_only_blocks_and_says_so);
    tcase_add_test(tests, a_full_history_begins_again_with_the_whole_cache);
    tcase_add_test(tests, a_subscriber_that_does_not_read_misses_messages_and_holds_nobody_up);
    tcase_add_test(tests, a_long_prompt_is_cut_into_messages);
}
