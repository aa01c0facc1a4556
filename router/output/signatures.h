/* The types of the tools' parameters, to which a call's arguments are cast. Once made they do not change, and
 * any thread may use, share and release them. */
#pragma once

#include "router/output/datum.h"
#include "router/output/tools.h"

struct signatures;

/* `tools` must outlive the result. Each owner releases it. */
struct signatures *signatures_create(const struct tools *tools);
struct signatures *signatures_share(struct signatures *signatures);
void signatures_release(struct signatures *signatures);

bool signatures_have(const struct signatures *signatures, struct span name);

/* `arguments` is an object. If they `are_typed`, a string was quoted, and stays one wherever one is allowed.
 * What cannot be cast stays as it is. */
struct datum signatures_cast(const struct signatures *signatures, struct span name,
                             const struct datum *arguments, bool are_typed, struct arena *arena);
