/* Grammars of turns that were written before. An agent sends the same tools with every request, and
 * converting their schemas costs more than all else that a cached grammar needs. Any thread. */
#pragma once

#include "router/output/format.h"

struct turn_cache;

struct turn_key {
    uint8_t bytes[32];
};

struct turn_cache *turn_cache_create(void);
void turn_cache_destroy(struct turn_cache *cache);

/* Of all that a format's grammar depends on. Of the prompt, that is only the opening. */
struct turn_key turn_key_of(const struct turn_rules *rules, enum turn_opening opening);

/* Appends the grammar, if it is there. */
bool turn_cache_find(struct turn_cache *cache, const struct turn_key *key, struct buffer *out);

/* It keeps 16 MiB at most, and drops what was used least recently. */
void turn_cache_add(struct turn_cache *cache, const struct turn_key *key, struct span grammar);
