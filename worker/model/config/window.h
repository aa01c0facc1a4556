/* Which layers attend only to a sliding window. */
#pragma once

#include "worker/model/config/reader.h"

/* No context reaches it. For families that let layer_types call a layer sliding though they have no window.
 */
#define ENDLESS_WINDOW UINT32_MAX

/* sliding_window, or 0 for none, as when it is null. */
uint32_t read_window(struct config_reader *reader, uint32_t fallback);

/* layer_types, or NULL. Unless the reader has failed, it is a list with an entry for each layer. */
const struct json_object *read_layer_list(struct config_reader *reader);

/* Gives the window to each layer that layer_types calls sliding, and none to the others. Without that list,
 * those slide that have any window already. Refuses a sliding layer if `window` is 0. */
void read_layer_types(struct config_reader *reader, uint32_t window);

/* Both of those, where without the list every `period`th layer is full and the others slide. */
void read_periodic_windows(struct config_reader *reader, uint32_t fallback, uint32_t period);

/* Qwen's: with use_sliding_window, the layers from max_window_layers on. */
void read_later_windows(struct config_reader *reader);
