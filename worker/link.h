/* The worker's side of step.proto. */
#pragma once

#include "worker/watchdog.h"
#include "worker/worker.h"

struct link;

/* Does not wait for the router. `context` is ZeroMQ's. */
struct link *link_open(const struct settings *settings, void *context, struct error *err);

/* Close it before the worker stops. Takes NULL. */
void link_close(struct link *link);

/* Waits for the router, and until it has something for this rank to load. The assignment is valid until
 * link_serve. Across hosts, the watchdog gets a channel to the router. */
bool link_ask(struct link *link, struct watchdog *watchdog, struct assignment *assignment, struct error *err);

/* Tells the router why the assignment cannot be loaded. Returns whether it has heard. */
bool link_report_unable(struct link *link, const struct error *cause);

/* Says Hello to the router, and answers its plans and orders. Returns true once the router has gone or has
 * sent the rank away, and false if the worker fails. */
bool link_serve(struct link *link, struct worker *worker, struct error *err);

bool link_was_sent_away(const struct link *link);
