/* A thread that keeps the rank's heartbeat (common/heartbeat.h) while the worker's thread makes progress
 * (common/progress.h), which waiting on a channel does too. It ends the process if the heartbeat stops or the
 * router dismisses the group, so a rank that has been given up never comes back. If it is frozen too, the
 * supervisor does. Across hosts the router hears the heartbeat on a channel, and dismisses the group on it.
 * Only the worker's thread calls these. */
#pragma once

#include "common/settings.h"
#include "worker/channel.h"

struct watchdog;

/* It is patient at first, since disks and drivers may keep a rank that loads waiting for long. */
struct watchdog *watchdog_start(const struct settings *settings, struct error *err);
/* Before ZeroMQ's context ends. */
void watchdog_stop(struct watchdog *watchdog);

/* Takes the channel, and sends Beats on it from now on. The process also ends if that is lost. */
void watchdog_report_to(struct watchdog *watchdog, struct channel *channel, uint64_t process);

/* The rank is ending with this status, which a word from the router on that channel must not replace. */
void watchdog_conclude(struct watchdog *watchdog, int status);

/* The rank has loaded, as part of this group. From now on --frozen-seconds holds. */
void watchdog_tighten(struct watchdog *watchdog, uint64_t group);
