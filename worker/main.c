/* lockstep-worker: one rank of the group that runs the router's plans. */
#include <stdlib.h>
#include <unistd.h>
#include <zmq.h>

#include "common/hosts.h"
#include "common/log.h"
#include "common/worker_exit.h"
#include "worker/link.h"
#include "worker/watchdog.h"

/* Whether the failure says nothing of the model: another rank has ended, or the ranks could not meet. */
static bool is_of_the_group(const struct worker *worker, const struct error *err)
{
    if (worker->group) return !group_is_whole(worker->group);
    return err->kind == ERROR_UNAVAILABLE || span_starts_with(span_of(err->message), span_of("--link-dir"));
}

/* Across hosts, only the host at fault counts a failure, or one host's would wear out the patience of all. */
static bool is_anothers_fault(const struct settings *settings, const struct worker *worker,
                              const struct error *err)
{
    if (settings->hosts == 1 || err->kind != ERROR_UNAVAILABLE || !is_of_the_group(worker, err)) return false;
    log_warning("%s", err->message);
    return true;
}

/* Logs the cause first, since the router's answer may end the process. */
__attribute__((noreturn)) static void fail_on_another_host(struct link *link, struct watchdog *watchdog,
                                                           bool again, const struct error *err)
{
    const int status = again ? EXIT_SENT_AWAY : EXIT_CANNOT_START;
    log_error("%s", err->message);
    watchdog_conclude(watchdog, status);
    link_report_unable(link, err);
    _exit(status);
}

static int load_and_serve(struct worker *worker, struct settings *settings, struct link *link,
                          struct watchdog *watchdog, void *context, struct error *err)
{
    struct assignment assignment = {0};
    const bool assigned = link_ask(link, watchdog, &assignment, err);
    if (assignment.without_drafter) {
        settings->draft = "none";
        settings->draft_low_bit = false;
    }
    settings->promised_context = assignment.context_tokens;
    if (assigned && worker_start(worker, settings, &assignment, context, err)) {
        watchdog_tighten(watchdog, group_id(worker->group));
        if (!link_serve(link, worker, err))
            return is_anothers_fault(settings, worker, err) ? EXIT_SENT_AWAY : EXIT_FAILED;
        return link_was_sent_away(link) ? EXIT_SENT_AWAY : EXIT_SUCCESS;
    }
    if (!assigned && err->kind == ERROR_UNAVAILABLE) return EXIT_SUCCESS; /* The router has gone. */
    if (is_anothers_fault(settings, worker, err)) return EXIT_SENT_AWAY;
    if (assigned && settings->host_index > 0 && err->kind != ERROR_UNAVAILABLE)
        fail_on_another_host(link, watchdog, assignment.again, err);
    if (!assignment.again) return err->kind == ERROR_UNAVAILABLE ? EXIT_FAILED : EXIT_CANNOT_START;
    return !is_of_the_group(worker, err) && link_report_unable(link, err) ? EXIT_SENT_AWAY : EXIT_FAILED;
}

static int run(struct settings *settings, struct watchdog *watchdog, void *context)
{
    struct error err = {0};
    struct worker worker = {0};
    struct link *link = link_open(settings, context, &err);
    const int status =
        link ? load_and_serve(&worker, settings, link, watchdog, context, &err) : EXIT_CANNOT_START;
    /* At once, so that the supervisor hears of it before another rank fails for want of this one. */
    if (status == EXIT_SENT_AWAY) _exit(status);
    if (status != EXIT_SUCCESS) log_error("%s", err.message);
    watchdog_conclude(watchdog, status);
    link_close(link);
    worker_stop(&worker);
    return status;
}

int main(int argc, char **argv)
{
    static char name[32] = "lockstep-worker";
    log_set_program(name);
    struct settings settings;
    struct error err = {0};
    const bool parsed =
        settings_parse(FOR_WORKER, argc, argv, &settings, &err) && hosts_check(&settings, &err);
    if (parsed && settings.tensor_parallel > 1)
        snprintf(name, sizeof name, "lockstep-worker %u", settings.rank);
    struct watchdog *watchdog = parsed ? watchdog_start(&settings, &err) : NULL;
    if (!watchdog) {
        if (err.kind == ERROR_NONE) return EXIT_SUCCESS;
        log_error("%s", err.message);
        return EXIT_CANNOT_START;
    }

    void *context = zmq_ctx_new();
    const int status = run(&settings, watchdog, context);
    watchdog_stop(watchdog);
    zmq_ctx_term(context);
    return status;
}
