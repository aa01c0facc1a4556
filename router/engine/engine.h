/* The thread that plans steps and talks to the workers, as the front ends see it. Any thread may
 * call these functions. */
#pragma once

#include "common/settings.h"
#include "router/engine/stream.h"
#include "router/engine/update.h"
#include "router/observe/progress.h"
#include "router/request/memory_budget.h"
#include "router/request/served_model.h"
#include "router/spool/upload.h"

struct engine;

/* Loads the tokenizer and starts waiting for workers. `settings` must outlive the engine. */
struct engine *engine_create(const struct settings *settings, struct error *err);

/* Every stream must have been released. */
void engine_destroy(struct engine *engine);

/* The model, which lives as long as the engine. NULL, with ERROR_UNAVAILABLE, whenever new requests
 * cannot be served: while workers start or restart, while --adapter is lost, and after engine_drain. */
const struct served_model *engine_model(struct engine *engine, struct error *err);

/* The same, but a drain does not count: the ports decide which requests have come in time. */
const struct served_model *engine_running_model(struct engine *engine, struct error *err);

/* Takes ownership of `request`, even if it fails. The caller releases the stream. */
struct stream *engine_submit(struct engine *engine, struct request *request, const struct origin *origin,
                             struct stream_waker waker, struct error *err);

/* After ERROR_EXHAUSTED from that: when the caller should try again. */
uint32_t engine_retry_seconds(struct engine *engine, const struct caller *caller);

/* For replies; the engine counts the requests. */
struct memory_budget *engine_budget(struct engine *engine);

/* The requests of one origin that are submitted between these two get the same weights and adapter. */
void engine_begin_batch(struct engine *engine);
void engine_end_batch(struct engine *engine);

/* Begins to replace the weights. It reads files, so call it on the task pool. The caller releases the
 * result. It is taken while the workers restart, too. */
struct update *engine_load_weights(struct engine *engine, const Lockstep__V1__LoadWeightsRequest *request,
                                   struct stream_waker waker, struct error *err);

/* The next ones are like it. Those that read no file may be called on any thread. */

struct update *engine_load_adapter(struct engine *engine, const Lockstep__V1__LoadAdapterRequest *request,
                                   struct stream_waker waker, struct error *err);
struct update *engine_unload_adapter(struct engine *engine, struct span name, struct stream_waker waker,
                                     struct error *err);

/* For weights or an adapter whose bytes have all come. Takes ownership of `upload`, even if it fails, and
 * keeps it for as long as restarted workers would need it. */
struct update *engine_load_upload(struct engine *engine, struct upload *upload, struct stream_waker waker,
                                  struct error *err);

/* Their results are empty. */
struct update *engine_pause(struct engine *engine, Lockstep__V1__PauseMode mode, struct stream_waker waker,
                            struct error *err);
struct update *engine_resume(struct engine *engine, struct stream_waker waker, struct error *err);

/* Counts and logs a request that a front end refuses, for whatever reason. The engine does so for the
 * requests that get a stream. */
void engine_report_refusal(struct engine *engine, const struct origin *origin, enum outcome outcome);

/* Appends the metrics in Prometheus's text format. Works in every state, and never waits for a step. */
void engine_write_metrics(struct engine *engine, struct buffer *out);

/* Fails readiness and refuses the admin's calls from now on, and ends any pause. */
void engine_drain(struct engine *engine);

/* The streams that have not been released, and the admin's calls that have not ended. */
uint32_t engine_open_requests(struct engine *engine);

/* Whether the engine has stopped for good, and why. */
bool engine_failed(struct engine *engine, struct error *err);
