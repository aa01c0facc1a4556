/* lockstep-worker: one rank of the group that runs the router's plans. */
#include <stdlib.h>
#include <unistd.h>
#include <zmq.h>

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

static int load_and_serve(struct worker *worker, struct settings *settings, struct link *link,
                          struct watchdog *watchdog, void *context, struct error *err)
{
    struct assignment assignment = {0};
    const bool assigned = link_ask(link, &assignment, err);
    if (assignment.without_drafter) {
        settings->draft = "none";
        settings->draft_low_bit = false;
    }
    settings->promised_context = assignment.context_tokens;
    if (assigned && worker_start(worker, settings, &assignment, context, err)) {
        watchdog_tighten(watchdog, group_id(worker->group));
        if (!link_serve(link, worker, err)) return EXIT_FAILED;
        return link_was_sent_away(link) ? EXIT_SENT_AWAY : EXIT_SUCCESS;
    }
    if (!assigned && err->kind == ERROR_UNAVAILABLE) return EXIT_SUCCESS; /* The router has gone. */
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
    const bool parsed = settings_parse(FOR_WORKER, argc, argv, &settings, &err);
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
    zmq_ctx_term(context);
    watchdog_stop(watchdog);
    return status;
}
