/* The router's copy of the workers' table of masks; see Masks in step.proto. Most rows have a mask that an
 * earlier one had, which then need not be sent. One thread. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct mask_table;

/* An empty one, which the caller owns. */
struct mask_table *mask_table_create(uint32_t place_count, uint32_t mask_words);
void mask_table_destroy(struct mask_table *table); /* NULL is ignored. */

/* Gives the place that has exactly these words. Returns false if there was none: they have then taken the
 * place that was asked for longest ago, so the last `place_count` answers always hold. */
bool mask_table_find(struct mask_table *table, const uint32_t *words, uint32_t *place);
