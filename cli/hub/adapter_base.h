/* The model that a PEFT adapter is served on, when the adapter is named in place of a model. */
#pragma once

#include "common/error.h"

/* Whether the folder has an adapter's configuration and its weights. */
bool folder_holds_adapter(const char *folder);

/* As in transformers: the weights beside the adapter if there are any, or else the model that its
 * configuration names, which is downloaded if need be. `newest` is as in hub_request. The caller frees the
 * folder. */
char *adapter_resolve_base(const char *adapter_folder, bool newest, struct error *err);
