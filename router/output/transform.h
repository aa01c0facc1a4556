/* A field's transform: a value in which strings such as "{name}" and "{content.arguments}" stand for parts of
 * what was read. */
#pragma once

#include "common/json.h"
#include "router/output/datum.h"

bool transform_load(struct json_object *spec, struct arena *arena, struct datum *out, struct error *err);

/* The members of `scope` hide those of `captures`. False if a placeholder finds nothing. */
bool transform_apply(const struct datum *transform, const struct datum *scope, const struct datum *captures,
                     struct arena *arena, struct datum *out);
