#include "cli/serve/supervisor.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/serve/child.h"
#include "cli/serve/link_folder.h"
#include "cli/serve/restarts.h"
#include "common/bounds.h"
#include "common/clock.h"
#include "common/heartbeat.h"
#include "common/hosts.h"
#include "common/link_dir.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "common/span.h"
#include "common/worker_exit.h"

enum {
    MENDING_SECONDS = 1,  /* For the other part to notice that the link folder has gone, too. */
    LAUNCH_SECONDS = 300, /* For a worker's program to load, and begin to keep its heartbeat. */
};

struct supervisor {
    struct settings settings;
    struct link_dir folder;
    int claim; /* On that folder. */
    bool folder_is_damaged, folder_is_unusable;
    double damaged_seconds, mended_seconds; /* When that was first seen, and last put right. */
    int signals;                            /* A signalfd. */
    int router_output;                /* The router writes to it when it is first ready. -1 once closed. */
    pid_t router, workers[MAX_RANKS]; /* 0 if not running. */
    bool was_ready, draining;
    double signalled_seconds;
    uint32_t leader_seconds; /* As given. The first workers wait without a limit, as the leader may be
                                downloading. */

    struct restarts restarts;
    bool group_wanted;          /* Workers are to start, */
    double group_start_seconds; /* not before this time, and not while an old one holds its device. */
};

/* Then nothing tells when the router is ready. A worker that fails a router's first start ends this process,
 * for whatever runs it to report and retry, and all other failures count as those of a server that has been
 * ready. */
static bool runs_only_workers(const struct supervisor *supervisor)
{
    return supervisor->settings.part == PART_WORKERS;
}

/* Whether the router is on another host. */
static bool follows(const struct supervisor *supervisor)
{
    return supervisor->settings.host_index > 0;
}

static bool take_signals(struct supervisor *supervisor, struct error *err)
{
    sigset_t taken;
    sigemptyset(&taken);
    sigaddset(&taken, SIGCHLD);
    sigaddset(&taken, SIGTERM);
    sigaddset(&taken, SIGINT);
    if (signal(SIGHUP, SIG_IGN) != SIG_IGN) sigaddset(&taken, SIGHUP); /* Not under nohup. */
    signal(SIGCHLD, SIG_DFL);
    signal(SIGTERM, SIG_DFL);
    signal(SIGPIPE, SIG_IGN); /* Serving goes on if the reader of the log leaves. */
    sigprocmask(SIG_BLOCK, &taken, NULL);
    supervisor->signals = signalfd(-1, &taken, SFD_CLOEXEC);
    return supervisor->signals >= 0 || error_set(err, ERROR_INTERNAL, "signalfd: %s", strerror(errno));
}

static bool start_router(struct supervisor *supervisor, struct error *err)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) return error_set(err, ERROR_INTERNAL, "pipe: %s", strerror(errno));
    supervisor->router_output = ends[0];
    supervisor->router = child_start(FOR_ROUTER, &supervisor->settings, ends[1], err);
    close(ends[1]);
    return supervisor->router != 0;
}

/* ---- The link folder, which a cleaner of temporary files may empty or remove */

static bool folder_is_whole(const struct supervisor *supervisor)
{
    for (uint32_t rank = 0; rank < MAX_RANKS; rank++)
        if (supervisor->workers[rank] && !heartbeat_exists(supervisor->folder.path, rank)) return false;
    return link_folder_holds(supervisor->folder.path, supervisor->claim);
}

static bool rebuild_folder(struct supervisor *supervisor, struct error *err)
{
    const char *path = supervisor->folder.path;
    if (!link_dir_restore(supervisor->folder, err)) return false;
    if (!link_folder_holds(path, supervisor->claim)) {
        const int claim = link_folder_claim(path, supervisor->settings.part, err);
        if (claim < 0) return false;
        close(supervisor->claim);
        supervisor->claim = claim;
    }
    const double until_seconds = clock_seconds() + supervisor->settings.frozen_seconds;
    for (uint32_t rank = 0; rank < MAX_RANKS; rank++)
        if (supervisor->workers[rank] && !heartbeat_exists(path, rank) &&
            !heartbeat_begin(path, rank, until_seconds, err))
            return false;
    return true;
}

/* It lets a moment pass, so as not to get in the way of whatever is removing the folder. */
static void tend_folder(struct supervisor *supervisor)
{
    const double now_seconds = clock_seconds();
    if (!supervisor->folder_is_damaged) supervisor->damaged_seconds = now_seconds;
    supervisor->folder_is_damaged = !folder_is_whole(supervisor);
    if (!supervisor->folder_is_damaged ||
        now_seconds < supervisor->damaged_seconds + HEARTBEAT_MILLISECONDS * 1e-3)
        return;
    struct error err;
    const bool mended = rebuild_folder(supervisor, &err);
    if (mended) {
        log_warning("%s or files in it had been removed; they are made again", supervisor->folder.path);
        supervisor->mended_seconds = now_seconds;
    } else if (!supervisor->folder_is_unusable) {
        log_error("%s; no worker can be restarted until that is mended", err.message);
    }
    supervisor->folder_is_damaged = supervisor->folder_is_unusable = !mended;
}

/* ---- Children */

static bool start_workers(struct supervisor *supervisor, struct error *err)
{
    const uint32_t count = ranks_per_host(&supervisor->settings),
                   first = supervisor->settings.host_index * count;
    for (uint32_t rank = first; rank < first + count; rank++)
        if (!heartbeat_begin(supervisor->folder.path, rank, clock_seconds() + LAUNCH_SECONDS, err))
            return !folder_is_whole(supervisor); /* It has just gone, and will be mended. */
    supervisor->group_wanted = false;
    for (uint32_t rank = first; rank < first + count; rank++) {
        supervisor->settings.rank = rank;
        supervisor->workers[rank] = child_start(FOR_WORKER, &supervisor->settings, STDERR_FILENO, err);
        if (!supervisor->workers[rank]) return false;
    }
    supervisor->settings.leader_seconds = supervisor->leader_seconds;
    return true;
}

static void signal_workers(const struct supervisor *supervisor, int signal_number)
{
    for (uint32_t rank = 0; rank < MAX_RANKS; rank++)
        if (supervisor->workers[rank]) kill(supervisor->workers[rank], signal_number);
}

/* Workers hold nothing worth saving, and one that is stuck would heed no other signal. */
static void kill_workers(const struct supervisor *supervisor)
{
    signal_workers(supervisor, SIGKILL);
}

static void end_children(const struct supervisor *supervisor)
{
    if (supervisor->router) kill(supervisor->router, SIGKILL);
    kill_workers(supervisor);
    if (supervisor->router) waitpid(supervisor->router, NULL, 0);
    for (uint32_t rank = 0; rank < MAX_RANKS; rank++)
        if (supervisor->workers[rank]) waitpid(supervisor->workers[rank], NULL, 0);
}

static void want_new_group(struct supervisor *supervisor, double delay_seconds)
{
    kill_workers(supervisor);
    supervisor->group_wanted = true;
    supervisor->group_start_seconds = clock_seconds() + delay_seconds;
}

static bool plan_restart(struct supervisor *supervisor, uint32_t rank, const char *end, struct error *err)
{
    double delay_seconds;
    const bool was_ready = supervisor->was_ready || runs_only_workers(supervisor);
    if (!restarts_allow(&supervisor->restarts, clock_seconds(), was_ready, &delay_seconds))
        return error_set(err, ERROR_INTERNAL, "worker %u %s; giving up, since the workers keep failing", rank,
                         end);
    log_warning("worker %u %s; restarting the workers", rank, end);
    want_new_group(supervisor, delay_seconds);
    return true;
}

static bool on_worker_end(struct supervisor *supervisor, uint32_t rank, int status, struct error *err)
{
    supervisor->workers[rank] = 0;
    const int exit_status = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
    if (exit_status == EXIT_CANNOT_START && !supervisor->was_ready && folder_is_whole(supervisor))
        return error_set(err, ERROR_INTERNAL, "worker %u could not start; its message is above", rank);
    if (supervisor->draining && follows(supervisor)) want_new_group(supervisor, 0);
    if (supervisor->group_wanted || (supervisor->draining && exit_status == 0)) return true;
    if (exit_status == EXIT_SENT_AWAY) {
        want_new_group(supervisor, 0);
        return true;
    }
    char *end = follows(supervisor) && exit_status == 0
                    ? string_format("has lost the leader at %s", supervisor->settings.leader)
                    : child_describe_end(status);
    const bool ok = plan_restart(supervisor, rank, end, err);
    free(end);
    return ok;
}

static bool on_router_end(struct supervisor *supervisor, int status, struct error *err)
{
    supervisor->router = 0;
    if (WIFEXITED(status) && WEXITSTATUS(status) == 0) return true;
    /* A router that is still loading has nothing to drain, and may not yet handle the signal. */
    if (supervisor->draining && WIFSIGNALED(status) && WTERMSIG(status) == SIGTERM) return true;
    if (!supervisor->was_ready && WIFEXITED(status) && WEXITSTATUS(status) == EXIT_FAILURE)
        return error_set(err, ERROR_INTERNAL, "the router could not start; its message is above");
    char *end = child_describe_end(status);
    error_set(err, ERROR_INTERNAL, "the router %s", end);
    free(end);
    return false;
}

static bool reap_children(struct supervisor *supervisor, struct error *err)
{
    int status;
    for (pid_t child; (child = waitpid(-1, &status, WNOHANG)) > 0;) {
        if (child == supervisor->router) return on_router_end(supervisor, status, err);
        for (uint32_t rank = 0; rank < MAX_RANKS; rank++)
            if (child == supervisor->workers[rank] && !on_worker_end(supervisor, rank, status, err))
                return false;
    }
    return true;
}

static bool on_signal(struct supervisor *supervisor, struct error *err)
{
    struct signalfd_siginfo info;
    if (read(supervisor->signals, &info, sizeof info) != sizeof info) return true;
    if (info.ssi_signo == SIGCHLD) return reap_children(supervisor, err);
    if (supervisor->draining)
        return error_set(err, ERROR_INTERNAL, "stopped by a second signal, before the streams had finished");
    log_info("stopping once the running streams have finished; a second signal stops at once");
    supervisor->draining = true;
    supervisor->signalled_seconds = clock_seconds();
    if (follows(supervisor)) signal_workers(supervisor, SIGTERM);
    if (supervisor->router) kill(supervisor->router, SIGTERM);
    return true;
}

static void relay_router_output(struct supervisor *supervisor)
{
    char text[4096];
    const ssize_t size = read(supervisor->router_output, text, sizeof text);
    if (size <= 0) {
        close(supervisor->router_output);
        supervisor->router_output = -1;
        return;
    }
    supervisor->was_ready = true;
    fwrite(text, 1, size, stdout);
    fflush(stdout);
    clearerr(stdout);
}

/* -1 if no start is due, or none yet can be. */
static int milliseconds_until_group_start(const struct supervisor *supervisor)
{
    if (!supervisor->group_wanted || supervisor->folder_is_damaged) return -1;
    for (uint32_t rank = 0; rank < MAX_RANKS; rank++)
        if (supervisor->workers[rank]) return -1;
    return (int)ceil(fmax(0, supervisor->group_start_seconds - clock_seconds()) * 1e3);
}

static bool replace_frozen_workers(struct supervisor *supervisor, struct error *err)
{
    for (uint32_t rank = 0; rank < MAX_RANKS && !supervisor->group_wanted; rank++)
        if (supervisor->workers[rank] && heartbeat_has_stopped(supervisor->settings.link_dir, rank))
            return plan_restart(supervisor, rank, "is frozen", err);
    return true;
}

static bool handle_next_event(struct supervisor *supervisor, struct error *err)
{
    tend_folder(supervisor);
    if (!replace_frozen_workers(supervisor, err)) return false;
    int timeout_milliseconds = milliseconds_until_group_start(supervisor);
    if (timeout_milliseconds == 0) return start_workers(supervisor, err);
    if (timeout_milliseconds < 0) timeout_milliseconds = HEARTBEAT_MILLISECONDS;
    struct pollfd sources[] = {{.fd = supervisor->router_output, .events = POLLIN},
                               {.fd = supervisor->signals, .events = POLLIN}};
    if (poll(sources, COUNT_OF(sources), timeout_milliseconds) < 0)
        return errno == EINTR || error_set(err, ERROR_INTERNAL, "poll: %s", strerror(errno));
    if (sources[0].revents) relay_router_output(supervisor);
    return !sources[1].revents || on_signal(supervisor, err);
}

/* After a signal. They end once the router has no open request, or has gone. */
static bool leader_needs_workers(const struct supervisor *supervisor)
{
    const struct settings *settings = &supervisor->settings;
    return !supervisor->group_wanted && clock_seconds() < supervisor->signalled_seconds +
                                                              settings->drain_delay_seconds +
                                                              settings->drain_seconds;
}

/* A pod's containers get SIGTERM together, and the router cannot drain without its workers. */
static bool has_work(const struct supervisor *supervisor)
{
    if (!runs_only_workers(supervisor)) return supervisor->router != 0;
    if (follows(supervisor)) return !supervisor->draining || leader_needs_workers(supervisor);
    return !supervisor->draining || link_folder_has_router(supervisor->claim) ||
           clock_seconds() < supervisor->mended_seconds + MENDING_SECONDS ||
           (!supervisor->folder_is_unusable && !folder_is_whole(supervisor));
}

bool supervise(const struct settings *settings, struct error *err)
{
    struct supervisor supervisor = {.settings = *settings,
                                    .router_output = -1,
                                    .group_wanted = settings->part != PART_ROUTER,
                                    .leader_seconds = settings->leader_seconds};
    supervisor.settings.leader_seconds = 0;
    if (!take_signals(&supervisor, err)) return false;
    supervisor.claim = link_folder_claim(settings->link_dir, settings->part, err);
    supervisor.folder = link_dir_note(settings->link_dir);
    bool ok = supervisor.claim >= 0 && (runs_only_workers(&supervisor) || start_router(&supervisor, err));
    while (ok && has_work(&supervisor)) ok = handle_next_event(&supervisor, err);
    end_children(&supervisor);
    if (supervisor.router_output >= 0) close(supervisor.router_output);
    if (supervisor.claim >= 0) close(supervisor.claim);
    close(supervisor.signals);
    return ok;
}
