/* What has entered and left the prefix cache, on its way from the scheduler to whoever publishes it. One
 * thread writes and another reads. Writing copies a few bytes: it does no I/O, and never waits for the
 * reader's work.
 *
 * Writing to a NULL journal does nothing. */
#pragma once

#include "common/buffer.h"
#include "router/schedule/block_pool.h"

/* What the cache can hold under one key. */
enum cache_part { PART_FULL = BLOCK_FULL, PART_SLIDING = BLOCK_SLIDING, PART_STATE, PART_COUNT };

/* What a key stands for. */
struct block_content {
    const uint32_t *ids;             /* [TOKENS_PER_BLOCK] */
    const struct block_key *parent;  /* NULL for a prompt's first block. Only then do the next two count. */
    const struct block_key *adapter; /* Or NULL. */
    struct span salt;                /* The client's. */
};

struct journal;

/* It drops the news of blocks while `most_bytes` are unread, and then tells the reader so. */
struct journal *journal_create(size_t most_bytes);
void journal_destroy(struct journal *journal);

/* ---- The writer */

/* The key has become findable. `content` is NULL for a state, whose block has been told of before. */
void journal_stored(struct journal *journal, enum cache_part part, const struct block_key *key,
                    const struct block_content *content);
void journal_removed(struct journal *journal, enum cache_part part, const struct block_key *key);

/* The cache is empty, and has this shape from now on. */
void journal_cleared(struct journal *journal, struct cache_shape shape);

/* Requests for `name` now run on this adapter, or on none if it is NULL. */
void journal_named(struct journal *journal, const char *name, const struct block_key *adapter);

/* ---- The reader */

enum entry_kind {
    ENTRY_STORED,
    ENTRY_REMOVED,
    ENTRY_CLEARED,
    ENTRY_NAMED,
    ENTRY_UNNAMED,
    ENTRY_LOST, /* The news of some blocks is missing here. */
};

struct entry {
    enum entry_kind kind;
    enum cache_part part;
    bool has_content, is_first;
    struct block_key key;
    struct block_key before; /* The parent's key. Of a first block or a name: the adapter's, or zeros. */
    uint32_t ids[TOKENS_PER_BLOCK];
    struct cache_shape shape;
    struct span text; /* A first block's salt, or the name. */
};

/* Calls `read` for every entry that was unread, in order. */
void journal_read(struct journal *journal, void (*read)(void *context, const struct entry *entry),
                  void *context);
