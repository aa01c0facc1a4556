/* lockstep-worker: one rank of the group that runs the router's plans. */
#include <stdlib.h>
#include <zmq.h>

#include "common/log.h"
#include "worker/link.h"
#include "worker/watchdog.h"

/* `lockstep serve` gives up after the first, and starts the group again after the second. */
enum { EXIT_CANNOT_START = 1, EXIT_FAILED = 3 };

static int run(const struct settings *settings, struct watchdog *watchdog, void *context)
{
    struct error err = {0};
    struct worker worker = {0};
    struct link *link = link_open(settings, context, &err);
    const char *folder = link ? link_ask_for_folder(link, &err) : NULL;
    const bool started = folder && worker_start(&worker, settings, folder, NULL, context, &err);
    if (started) watchdog_tighten(watchdog, group_id(worker.group));
    int status = EXIT_SUCCESS;
    if (!started)
        status = err.kind == ERROR_UNAVAILABLE ? EXIT_FAILED : EXIT_CANNOT_START;
    else if (!link_serve(link, &worker, &err))
        status = EXIT_FAILED;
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
    struct watchdog *watchdog = parsed ? watchdog_start(&settings, EXIT_FAILED, &err) : NULL;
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
