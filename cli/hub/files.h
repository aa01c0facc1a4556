/* Which files of a repository the loader reads. */
#pragma once

#include "cli/hub/snapshot.h"

/* Fetches those and no others. A draft needs no tokenizer. The weights come last, so a download that broke
 * off is never taken for a whole model. */
bool files_fetch(struct snapshot *snapshot, bool draft, struct error *err);
