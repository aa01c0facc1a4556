/* Turns --device into a back end, and into the collective that goes with it. */
#pragma once

#include "common/settings.h"
#include "worker/device.h"
#include "worker/group/group.h"
#include "worker/mode.h"

/* Rank 0 logs what `auto` chose and why, as a warning if it leaves a GPU unused. `group` must outlive the
 * result. */
struct device *device_choose(const struct settings *settings, struct group *group, struct error *err);

/* Readies the collective for every gather of the decoders that exist. All ranks call it, once all have loaded
 * and before the KV cache is sized. */
bool device_connect_ranks(struct device *device, struct error *err);

/* Only the first rank of a CPU logs, and only if there are any. */
void device_log_faster_flags(const struct device *device, const struct settings *settings,
                             const struct mode *mode);
