/* Which files of a repository the loader reads. */
#pragma once

#include "cli/hub/hub.h"
#include "cli/hub/snapshot.h"

/* In the order in which they are looked for, and ended by NULL. */
extern const char *const model_weight_files[], *const adapter_weight_files[];

/* Fetches those and no others. The weights come last, so a download that broke
 * off is never taken for a whole model. */
bool files_fetch(struct snapshot *snapshot, enum hub_kind kind, struct error *err);
