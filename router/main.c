/* lockstep-router: takes requests, plans steps for the workers, and streams their results back. */
#include <limits.h>
#include <signal.h>
#include <sodium.h>
#include <sys/resource.h>

#include "common/check.h"
#include "common/clock.h"
#include "common/log.h"
#include "router/banner.h"
#include "router/grammar/grammar.h"
#include "router/grpc/server.h"
#include "router/http/server.h"

enum { POLL_NANOSECONDS = 10 * 1000 * 1000 };

struct router {
    struct settings settings;
    char model_folder[PATH_MAX];
    struct access *access;
    struct spool *spool; /* NULL without --spool-dir. */
    struct engine *engine;
    struct task_pool *tasks;
    struct rpc_server *rpc;
    struct http_server *http;
};

static sigset_t ending_signals(void)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    return signals;
}

/* Sleeps a moment. Returns whether SIGTERM or SIGINT came. */
static bool told_to_end(void)
{
    const sigset_t signals = ending_signals();
    return sigtimedwait(&signals, NULL, &(struct timespec){.tv_nsec = POLL_NANOSECONDS}) > 0;
}

/* Every connection takes a descriptor, and the usual soft limit of 1,024 is below the limit on requests. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = limit.rlim_max;
    if (setrlimit(RLIMIT_NOFILE, &limit) != 0) log_warning("cannot raise the limit on open files");
}

/* The tokenizer and the weights of every group then come from one folder, wherever a link points later. */
static void pin_model(struct router *router)
{
    struct settings *settings = &router->settings;
    if (!settings->model_name) settings->model_name = settings->model;
    if (realpath(settings->model, router->model_folder)) settings->model = router->model_folder;
}

static bool open_spool(struct router *router, struct error *err)
{
    const struct settings *settings = &router->settings;
    if (!settings->spool_dir)
        return !settings->max_spool_mib ||
               error_set(err, ERROR_INVALID, "--max-spool-mib: needs --spool-dir");
    router->spool = spool_create(settings, err);
    return router->spool != NULL;
}

static bool start(struct router *router, struct error *err)
{
    pin_model(router);
    raise_descriptor_limit();
    router->access = access_create(&router->settings, err);
    if (!router->access || !open_spool(router, err)) return false;
    router->engine = engine_create(&router->settings, err);
    if (!router->engine) return false;
    router->tasks = task_pool_create();
    router->rpc = rpc_server_start(&router->settings, router->access, router->engine, router->spool,
                                   router->tasks, err);
    if (router->rpc)
        router->http =
            http_server_start(&router->settings, router->access, router->engine, router->tasks, err);
    return router->http != NULL;
}

static bool serve(struct router *router, struct error *err)
{
    for (bool announced = false; !told_to_end();) {
        if (engine_failed(router->engine, err)) return false;
        const struct served_model *model = announced ? NULL : engine_model(router->engine, err);
        if (!model) continue;
        rpc_server_open(router->rpc);
        banner_print(&router->settings, model, rpc_server_port(router->rpc), http_server_port(router->http));
        announced = true;
    }
    return true;
}

static bool is_busy(struct router *router)
{
    return engine_open_requests(router->engine) > 0 || http_server_is_busy(router->http) ||
           rpc_server_is_busy(router->rpc);
}

/* Fails readiness, and serves on while balancers find that out. */
static bool delay_drain(struct router *router, struct error *err)
{
    const uint32_t seconds = router->settings.drain_delay_seconds;
    if (seconds == 0) return true;
    engine_drain(router->engine);
    log_info("no longer ready, but taking requests for %u seconds more", seconds);
    for (const double end = clock_seconds() + seconds; clock_seconds() < end; told_to_end())
        if (engine_failed(router->engine, err)) return false;
    return true;
}

static bool drain(struct router *router, struct error *err)
{
    rpc_server_drain(router->rpc);
    http_server_drain(router->http);
    engine_drain(router->engine);
    const uint32_t open = engine_open_requests(router->engine), seconds = router->settings.drain_seconds;
    if (open > 0) log_info("finishing %u open requests, for up to %u seconds", open, seconds);
    const double deadline = clock_seconds() + seconds;
    while (is_busy(router) && clock_seconds() < deadline) {
        if (engine_failed(router->engine, err)) return false;
        told_to_end(); /* A second signal changes nothing: a whole process group may have been sent one. */
    }
    return true;
}

static void stop(struct router *router)
{
    if (router->http) http_server_stop(router->http);
    if (router->rpc) rpc_server_stop(router->rpc);
    if (router->tasks) task_pool_destroy(router->tasks);
    if (router->engine) engine_destroy(router->engine);
    spool_destroy(router->spool);
    if (router->access) access_destroy(router->access);
}

int main(int argc, char **argv)
{
    grammars_serve_if_compiler(argc, argv);
    log_set_program("lockstep-router");
    CHECK(sodium_init() >= 0);
    /* Before any thread starts, so that all inherit it. */
    const sigset_t signals = ending_signals();
    sigprocmask(SIG_BLOCK, &signals, NULL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN); /* An upload past `ulimit -f` fails like one past the disk's room. */

    struct router router = {0};
    struct error err;
    const bool ok = settings_parse(FOR_ROUTER, argc, argv, &router.settings, &err) && start(&router, &err) &&
                    serve(&router, &err) && delay_drain(&router, &err) && drain(&router, &err);
    const bool failed = !ok && err.kind != ERROR_NONE;
    if (failed) log_error("%s", err.message);
    stop(&router);
    return failed;
}
