#include "worker/watchdog.h"

#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/check.h"
#include "common/clock.h"
#include "common/heartbeat.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/progress.h"
#include "common/worker_exit.h"

enum { LOADING_PATIENCE = 30 }; /* Times --frozen-seconds. */

struct watchdog {
    const struct settings *settings;
    int stop_bell;
    atomic_bool *progress; /* The worker's thread's. */
    atomic_bool loaded;
    uint64_t group;       /* Set before `loaded`. */
    double until_seconds; /* What the heartbeat says. */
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

static void *watch(void *context)
{
    struct watchdog *watchdog = context;
    double progress_seconds = clock_seconds();
    struct pollfd stop = {.fd = watchdog->stop_bell, .events = POLLIN};
    while (poll(&stop, 1, HEARTBEAT_MILLISECONDS) <= 0) beat(watchdog, &progress_seconds);
    return NULL;
}

struct watchdog *watchdog_start(const struct settings *settings, struct error *err)
{
    const double until_seconds = clock_seconds() + settings->frozen_seconds;
    if (!heartbeat_begin(settings->link_dir, settings->rank, until_seconds, err)) return NULL;
    struct watchdog *watchdog = NEW(struct watchdog);
    *watchdog = (struct watchdog){.settings = settings,
                                  .stop_bell = eventfd(0, EFD_CLOEXEC),
                                  .progress = &progress_made,
                                  .until_seconds = until_seconds};
    CHECK(watchdog->stop_bell >= 0 && pthread_create(&watchdog->thread, NULL, watch, watchdog) == 0);
    return watchdog;
}

void watchdog_stop(struct watchdog *watchdog)
{
    eventfd_write(watchdog->stop_bell, 1);
    pthread_join(watchdog->thread, NULL);
    close(watchdog->stop_bell);
    free(watchdog);
}

void watchdog_tighten(struct watchdog *watchdog, uint64_t group)
{
    progress_note();
    watchdog->group = group;
    atomic_store(&watchdog->loaded, true);
}
