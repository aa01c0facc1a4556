/* Which layers attend only to a sliding window. */
#pragma once

#include "worker/model/config/reader.h"

/* sliding_window, or 0 if it is null. */
uint32_t read_window(struct config_reader *reader, uint32_t fallback);

/* If the file has layer_types, gives each layer that it calls sliding the window, and the others none. Until
 * then the layers have the family's own pattern. */
void read_layer_types(struct config_reader *reader, uint32_t window);

/* Both of those, where without the list every `period`th layer is full and the others slide. */
void read_periodic_windows(struct config_reader *reader, uint32_t fallback, uint32_t period);

/* Qwen's: with use_sliding_window, the layers from max_window_layers on. */
void read_later_windows(struct config_reader *reader);
