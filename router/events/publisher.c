#include "router/events/publisher.h"

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "common/check.h"
#include "common/clock.h"
#include "common/log.h"
#include "common/memory.h"
#include "router/events/mirror.h"

/* The thread looks by itself, so that a step pays for no system call to wake it. */
enum { LOOK_MILLISECONDS = 20 };
enum { RETELL_REST_SECONDS = 1 };

struct publisher {
    char *topic;
    struct journal *journal;
    pthread_t thread;
    atomic_bool stopping;

    /* The thread's: */
    struct channel *channel;
    struct batch *batch;
    struct mirror *mirror;
    bool has_newcomer;
    double next_retell_seconds;
};

static void send_payload(void *channel, struct span payload)
{
    channel_send(channel, payload);
}

static void follow(void *context, const struct entry *entry)
{
    struct publisher *publisher = context;
    if (entry->kind == ENTRY_LOST)
        log_warning("KV events came faster than they could be published. Subscribers are told to forget the "
                    "prefixes that are cached now");
    mirror_follow(publisher->mirror, entry);
}

static void publish_news(struct publisher *publisher)
{
    journal_read(publisher->journal, follow, publisher);
    if (!batch_is_empty(publisher->batch)) batch_send(publisher->batch);
}

static void retell(void *context)
{
    struct publisher *publisher = context;
    mirror_retell(publisher->mirror);
    batch_send(publisher->batch);
}

/* It may hold what an earlier server said, or have missed anything. A PUB socket cannot address it alone. */
static void welcome(struct publisher *publisher)
{
    /* llm-d skips a message that has the number of the last one which it saw, so the first is empty. */
    batch_send(publisher->batch);
    retell(publisher);
    publisher->has_newcomer = false;
    publisher->next_retell_seconds = clock_seconds() + RETELL_REST_SECONDS;
}

static void *run(void *context)
{
    struct publisher *publisher = context;
    while (!publisher->stopping) {
        publisher->has_newcomer |= channel_wait(publisher->channel, LOOK_MILLISECONDS);
        publish_news(publisher);
        if (publisher->has_newcomer && clock_seconds() >= publisher->next_retell_seconds) welcome(publisher);
        /* llm-d takes a replay only from number 0 on, and a lower number as the sign to ask for one. */
        if (channel_history_is_full(publisher->channel))
            channel_begin_history(publisher->channel, retell, publisher);
        channel_replay(publisher->channel);
    }
    publish_news(publisher);
    return NULL;
}

static bool check_flags(const struct settings *settings, struct error *err)
{
    if (settings->kv_events_endpoint)
        return !settings->no_prefix_cache ||
               error_set(err, ERROR_INVALID, "--kv-events-endpoint: there are none with --no-prefix-cache");
    if (settings->kv_events_replay_endpoint)
        return error_set(err, ERROR_INVALID, "--kv-events-replay-endpoint: needs --kv-events-endpoint");
    return !settings->kv_events_topic ||
           error_set(err, ERROR_INVALID, "--kv-events-topic: needs --kv-events-endpoint");
}

static char *choose_topic(const struct settings *settings, const char *model)
{
    if (settings->kv_events_topic) return string_format("%s", settings->kv_events_topic);
    char host[HOST_NAME_MAX + 1] = "";
    CHECK(gethostname(host, sizeof host) == 0);
    return string_format("kv@%s@%s", host, model);
}

/* The model's name as llm-d reads it from the topic. */
static struct span model_in(const char *topic)
{
    const char *first = strchr(topic, '@'), *second = first ? strchr(first + 1, '@') : NULL;
    if (second && !strchr(second + 1, '@')) return span_of(second + 1);
    log_warning(
        "llm-d will match no request to the topic \"%s\": give --kv-events-topic the form kv@POD@MODEL",
        topic);
    return span_of("");
}

bool publisher_start(const struct settings *settings, const char *model, struct publisher_limits limits,
                     struct publisher **publisher, struct error *err)
{
    if (!check_flags(settings, err)) return false;
    if (!settings->kv_events_endpoint) return true;
    char *topic = choose_topic(settings, model);
    struct channel *channel = channel_open(settings->kv_events_endpoint, settings->kv_events_replay_endpoint,
                                           topic, limits.history, err);
    if (!channel) {
        free(topic);
        return false;
    }
    struct publisher *started = *publisher = NEW(struct publisher);
    started->topic = topic;
    started->journal = journal_create(limits.journal_bytes);
    started->channel = channel;
    started->batch = batch_create(send_payload, channel);
    started->mirror = mirror_create(started->batch, model_in(topic));
    CHECK(pthread_create(&started->thread, NULL, run, started) == 0);
    return true;
}

void publisher_stop(struct publisher *publisher)
{
    if (!publisher) return;
    publisher->stopping = true;
    pthread_join(publisher->thread, NULL);
    mirror_destroy(publisher->mirror);
    batch_destroy(publisher->batch);
    channel_close(publisher->channel);
    journal_destroy(publisher->journal);
    free(publisher->topic);
    free(publisher);
}

struct journal *publisher_journal(const struct publisher *publisher)
{
    return publisher ? publisher->journal : NULL;
}
