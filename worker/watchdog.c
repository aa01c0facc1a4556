#include "worker/watchdog.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/check.h"
#include "common/clock.h"
#include "common/heartbeat.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "common/progress.h"
#include "common/worker_exit.h"
#include "lockstep/worker/v1/step.pb-c.h"

enum { LOADING_PATIENCE = 30 }; /* Times --frozen-seconds. */
enum { NO_STATUS = -1 };

static atomic_bool told_to_leave;

struct watchdog {
    const struct settings *settings;
    int stop_bell;
    atomic_bool *progress; /* The worker's thread's. */
    atomic_bool loaded;
    uint64_t group;                  /* Set before `loaded`. */
    double until_seconds;            /* What the heartbeat says. */
    struct channel *_Atomic channel; /* To the router, or NULL. */
    uint64_t process;                /* Set before `channel`. */
    atomic_int status;
    pthread_t thread;
};

static void end_process(const char *cause)
{
    log_error("%s", cause);
    _exit(EXIT_FAILED);
}

static void beat(struct watchdog *watchdog, double *progress_seconds)
{
    const struct settings *settings = watchdog->settings;
    const double now_seconds = clock_seconds(), until_seconds = now_seconds + settings->frozen_seconds;
    const bool loaded = atomic_load(&watchdog->loaded);
    if (atomic_exchange(watchdog->progress, false)) *progress_seconds = now_seconds;
    const double excused_seconds = loaded ? 0 : (LOADING_PATIENCE - 1.0) * settings->frozen_seconds;
    const bool extended = now_seconds <= *progress_seconds + excused_seconds;
    if (extended) heartbeat_extend(settings->link_dir, settings->rank, until_seconds);
    /* After the write, since a reader may have seen the old time pass just before it. */
    if (clock_seconds() > watchdog->until_seconds)
        end_process("frozen: it has made no progress in time; see --frozen-seconds");
    if (extended) watchdog->until_seconds = until_seconds;
    if (loaded && heartbeat_is_dismissed(settings->link_dir, watchdog->group))
        end_process("the router has given this group up");
}

/* Any answer is END, so it waits for one until the next beat is due. */
static void beat_on_link(struct watchdog *watchdog, struct channel *channel)
{
    Lockstep__Worker__V1__Beat beat = LOCKSTEP__WORKER__V1__BEAT__INIT;
    beat.process = watchdog->process;
    beat.milliseconds_left = (uint32_t)(1e3 * MAX(watchdog->until_seconds - clock_seconds(), 0.0));
    beat.leaving = told_to_leave;
    Lockstep__Worker__V1__Reply reply = LOCKSTEP__WORKER__V1__REPLY__INIT;
    reply.rank = watchdog->settings->rank;
    reply.kind_case = LOCKSTEP__WORKER__V1__REPLY__KIND_BEAT;
    reply.beat = &beat;
    struct error err;
    if (channel_send_message(channel, &reply.base, false, &err) &&
        !channel_wait(channel, HEARTBEAT_MILLISECONDS))
        return;
    if (watchdog->status != NO_STATUS) _exit(watchdog->status);
    _exit(channel_check(channel, &err) ? EXIT_SENT_AWAY : EXIT_SUCCESS);
}

static void *watch(void *context)
{
    struct watchdog *watchdog = context;
    double progress_seconds = clock_seconds();
    struct pollfd stop = {.fd = watchdog->stop_bell, .events = POLLIN};
    while (poll(&stop, 1, watchdog->channel ? 0 : HEARTBEAT_MILLISECONDS) <= 0) {
        beat(watchdog, &progress_seconds);
        if (told_to_leave && !watchdog->loaded) _exit(EXIT_SUCCESS);
        if (watchdog->channel) beat_on_link(watchdog, watchdog->channel);
    }
    return NULL;
}

static void note_leaving(int signal_number)
{
    (void)signal_number;
    told_to_leave = true;
}

struct watchdog *watchdog_start(const struct settings *settings, struct error *err)
{
    const double until_seconds = clock_seconds() + settings->frozen_seconds;
    if (!heartbeat_begin(settings->link_dir, settings->rank, until_seconds, err)) return NULL;
    struct watchdog *watchdog = NEW(struct watchdog);
    *watchdog = (struct watchdog){.settings = settings,
                                  .stop_bell = eventfd(0, EFD_CLOEXEC),
                                  .progress = &progress_made,
                                  .until_seconds = until_seconds,
                                  .status = NO_STATUS};
    if (settings->host_index > 0) signal(SIGTERM, note_leaving);
    CHECK(watchdog->stop_bell >= 0 && pthread_create(&watchdog->thread, NULL, watch, watchdog) == 0);
    return watchdog;
}

void watchdog_stop(struct watchdog *watchdog)
{
    eventfd_write(watchdog->stop_bell, 1);
    pthread_join(watchdog->thread, NULL);
    close(watchdog->stop_bell);
    channel_close(watchdog->channel);
    free(watchdog);
}

void watchdog_report_to(struct watchdog *watchdog, struct channel *channel, uint64_t process)
{
    watchdog->process = process;
    watchdog->channel = channel;
}

void watchdog_conclude(struct watchdog *watchdog, int status)
{
    watchdog->status = status;
}

void watchdog_tighten(struct watchdog *watchdog, uint64_t group)
{
    progress_note();
    watchdog->group = group;
    atomic_store(&watchdog->loaded, true);
}
