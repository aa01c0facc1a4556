#include "router/grpc/server.h"

#include <grpc/support/time.h>
#include <pthread.h>

#include "common/check.h"
#include "common/clock.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "router/grpc/meter.h"
#include "router/grpc/services.h"

enum {
    TICK_MILLISECONDS = 50, /* How soon a health watch hears of a change. */
    AWAITED_CALLS = 64,
    LEAST_PING_MILLISECONDS = 1000,
};

static const double STOP_GRACE_SECONDS = 1;
/* Between searches for calls that are late, each of which visits all. Their limits are whole seconds. */
static const double SWEEP_SECONDS = 0.25;

struct rpc_server {
    grpc_server *handle;
    struct reflection *reflection;
    struct call_context context;
    pthread_t thread;
    atomic_bool asked_to_stop;

    /* Under the queues' mutex: */
    double next_tick_seconds, next_sweep_seconds, cancel_seconds;
    bool shut_down;
};

static const struct method *find_method(grpc_slice path)
{
    const struct method_list *services[] = {&inference_methods, &admin_methods, &upload_methods,
                                            &health_methods, &reflection_methods};
    for (size_t i = 0; i < COUNT_OF(services); i++)
        for (size_t j = 0; j < services[i]->count; j++)
            if (grpc_slice_str_cmp(path, services[i]->methods[j].path) == 0) return &services[i]->methods[j];
    return NULL;
}

/* A watch or an upload may never end, and the engine counts the admin's calls that it has taken. */
static bool holds_up_drain(const struct method *method)
{
    return method && !method->needs_no_key && !method->needs_admin_key && !method->reads_many;
}

static grpc_completion_queue *first_queue(const struct rpc_server *server)
{
    return server->context.queues.each[0].handle;
}

static void handle(void *context, grpc_event event)
{
    struct rpc_server *server = context;
    if (event.tag == server) {
        server->shut_down = true;
        return;
    }
    struct call_tag *tag = event.tag;
    if (tag->event == CALL_ARRIVED && event.success) {
        if (!server->context.stopping) call_await(&server->context, server->handle);
        const struct method *method = find_method(tag->call->details.method);
        if (!holds_up_drain(method))
            tickets_excuse(relay_tickets(server->context.relay), call_ticket(tag->call));
        call_begin(tag->call, method);
    }
    call_handle(tag, event.success);
}

static void tick(struct rpc_server *server, double now_seconds)
{
    if (server->asked_to_stop && !server->context.stopping) {
        server->context.stopping = true;
        server->cancel_seconds = now_seconds + STOP_GRACE_SECONDS;
        grpc_server_shutdown_and_notify(server->handle, first_queue(server), server);
    }
    if (server->context.stopping && now_seconds > server->cancel_seconds)
        grpc_server_cancel_all_calls(server->handle);
    health_update_watches(&server->context);
    server->next_tick_seconds = now_seconds + TICK_MILLISECONDS * 1e-3;
    if (now_seconds < server->next_sweep_seconds) return;
    call_expire_reads(&server->context, now_seconds);
    call_expire_writes(&server->context);
    server->next_sweep_seconds = now_seconds + SWEEP_SECONDS;
}

static void *run(void *context)
{
    struct rpc_server *server = context;
    struct queues *queues = &server->context.queues;
    pthread_mutex_lock(&queues->mutex);
    for (int i = 0; i < AWAITED_CALLS; i++) call_await(&server->context, server->handle);
    while (!server->shut_down || !TAILQ_EMPTY(&server->context.calls)) {
        queues_run_first(queues, TICK_MILLISECONDS);
        const double now_seconds = clock_seconds();
        if (now_seconds >= server->next_tick_seconds) tick(server, now_seconds);
    }
    pthread_mutex_unlock(&queues->mutex);
    return NULL;
}

static grpc_server *create_handle(void)
{
#define INTEGER_ARGUMENT(name, number) {.type = GRPC_ARG_INTEGER, .key = (name), .value.integer = (number)}
    grpc_arg arguments[] = {
        /* Keeps the window of a stream that nobody reads at 64 KiB, and frames at the size that the meter
         * takes. A message that is awaited still gets 1 MiB at a time. */
        INTEGER_ARGUMENT(GRPC_ARG_HTTP2_BDP_PROBE, 0),
        INTEGER_ARGUMENT(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, MAX_TRANSPORT_BYTES),
        /* gRPC 1.51 applies that limit before it inflates a message, which could grow a thousandfold. */
        INTEGER_ARGUMENT(GRPC_COMPRESSION_CHANNEL_ENABLED_ALGORITHMS_BITSET, 1 << GRPC_COMPRESS_NONE),
        /* Past this, gRPC 1.51 ends every call of the connection, which a proxy shares among callers. */
        INTEGER_ARGUMENT(GRPC_ARG_MAX_METADATA_SIZE, MAX_HEADER_BLOCK_BYTES),
        INTEGER_ARGUMENT(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1),
        INTEGER_ARGUMENT(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, LEAST_PING_MILLISECONDS),
    };
#undef INTEGER_ARGUMENT
    return grpc_server_create(&(grpc_channel_args){COUNT_OF(arguments), arguments}, NULL);
}

static void destroy(struct rpc_server *server)
{
    grpc_server_destroy(server->handle);
    queues_free(&server->context.queues);
    if (server->context.relay) relay_destroy(server->context.relay);
    grpc_shutdown();
    reflection_destroy(server->reflection);
    free(server);
}

struct rpc_server *rpc_server_start(const struct settings *settings, const struct access *access,
                                    struct engine *engine, struct spool *spool, struct task_pool *tasks,
                                    struct error *err)
{
    grpc_init();
    struct rpc_server *server = NEW(struct rpc_server);
    server->handle = create_handle();
    server->reflection = reflection_create();
    server->context = (struct call_context){
        .access = access,
        .engine = engine,
        .spool = spool,
        .tasks = tasks,
        .reflection = server->reflection,
        .budget.most_bytes = (size_t)settings->max_arriving_mib << 20,
        .receive_seconds = settings->receive_seconds,
    };
    TAILQ_INIT(&server->context.calls);
    queues_init(&server->context.queues, handle, server);
    grpc_server_register_completion_queue(server->handle, first_queue(server), NULL);
    grpc_server_start(server->handle);
    server->context.relay = relay_start(settings, access, &server->context.budget, server->handle, err);
    if (!server->context.relay) {
        grpc_server_shutdown_and_notify(server->handle, first_queue(server), server);
        destroy(server);
        return NULL;
    }
    CHECK(pthread_create(&server->thread, NULL, run, server) == 0);
    return server;
}

uint16_t rpc_server_port(const struct rpc_server *server)
{
    return relay_port(server->context.relay);
}

void rpc_server_open(struct rpc_server *server)
{
    relay_open(server->context.relay);
}

void rpc_server_drain(struct rpc_server *server)
{
    relay_drain(server->context.relay);
}

bool rpc_server_is_busy(struct rpc_server *server)
{
    return relay_is_busy(server->context.relay);
}

void rpc_server_stop(struct rpc_server *server)
{
    relay_stop(server->context.relay);
    server->asked_to_stop = true;
    pthread_join(server->thread, NULL);
    destroy(server);
}
