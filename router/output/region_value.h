/* What a region that has closed holds: its value, and the calls in that. */
#pragma once

#include "router/output/signatures.h"
#include "router/output/template_parts.h"

/* Adds the named groups of the marker's last match. */
void captures_add(struct datum_items *captures, const struct marker *marker, const struct regex_run *run,
                  struct span text, struct arena *arena);

/* `captures` is an object. False if the text is malformed. */
bool region_value(const struct field *field, struct span text, const struct datum *captures,
                  struct arena *arena, struct datum *out);

/* Adds each call's arguments, under its name. False unless there are calls, and all are well formed. */
bool region_calls(const struct field *field, const struct datum *value, const struct signatures *signatures,
                  struct arena *arena, struct datum_items *calls);
