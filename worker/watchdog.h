/* A thread that keeps the rank's heartbeat (common/heartbeat.h) while the worker's thread makes progress
 * (common/progress.h), which waiting on a channel does too. It ends the process if the heartbeat stops or the
 * router dismisses the group, so a rank that has been given up never comes back. If it is frozen too, the
 * supervisor does. Only the worker's thread calls these. */
#pragma once

#include "common/settings.h"

struct watchdog;

/* It is patient at first, since disks and drivers may keep a rank that loads waiting for long. */
struct watchdog *watchdog_start(const struct settings *settings, struct error *err);
void watchdog_stop(struct watchdog *watchdog);

/* The rank has loaded, as part of this group. From now on --frozen-seconds holds. */
void watchdog_tighten(struct watchdog *watchdog, uint64_t group);
