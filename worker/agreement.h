/* Checks that the ranks compute one model, though each host reads files of its own. All ranks call these, in
 * the same order. A host that differs from host 0 gets ERROR_PRECONDITION and the cause, and the others wait
 * until the group has ended. On one host they do nothing. */
#pragma once

#include "worker/worker.h"

/* `complaint` is for a host whose `bytes` differ, such as "its device differs from host 0's". */
bool agree_on(const struct settings *settings, struct group *group, struct span bytes, const char *complaint,
              struct error *err);

bool agree_on_configuration(const struct worker *worker, struct error *err);
bool agree_on_arithmetic(const struct worker *worker, struct error *err);
bool agree_on_weights(const struct worker *worker, struct error *err);

/* Every rank runs the whole drafter and feeds its guesses to the model, so these must be equal too. */
bool agree_on_drafter(const struct worker *worker, struct checkpoint *drafter, struct error *err);
