/* Tracks the blocks of the KV cache; holds no tensor data. A block is referenced, or cached: no longer
 * referenced but still findable by its key, until its room is needed.
 *
 * The full and the sliding pages of the same positions come and go apart, so here each kind is a block of its
 * own. Its id is its first page's. See common/cache_shape.h.
 *
 * The states of recurrent layers have a pool too, in which each is a full block of one page. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

#include "common/cache_shape.h"
#include "router/schedule/heap.h"

/* Also the block of a kind that has no pages. Retaining, releasing or publishing it does nothing. */
#define BLOCK_NONE UINT32_MAX

enum block_kind { BLOCK_FULL, BLOCK_SLIDING };

/* Stands for a salt and all the tokens up to a block's end. Requests of different users meet by these
 * keys, so they are cryptographic hashes. */
struct block_key {
    uint8_t bytes[32];
};

/* A holder's cached blocks go in this order, and then the oldest first. */
enum watched { WATCHED_BY_NONE, WATCHED_BY_ONE, WATCHED_BY_SEVERAL };

TAILQ_HEAD(page_list, page);

/* Whose a block is: the one who last took or found it. When room is needed, the holder with the most pages
 * for its weight loses a cached block. A holder belongs to one pool, and must stay where it is. */
struct holder {
    uint32_t weight;
    uint32_t referenced, cached; /* In pages. The pool keeps these, and the rest. */
    struct heap_node node;
    struct page_list lists[WATCHED_BY_SEVERAL + 1];
};

void holder_init(struct holder *holder, uint32_t weight);

static inline double holder_load(const struct holder *holder)
{
    return (double)(holder->referenced + holder->cached) / holder->weight;
}

struct block_pool;
struct block_content;
struct journal;

/* It has the pages for so many blocks of each kind, which either kind may take. With `renews`, a block that
 * is published takes the key from a cached one. */
struct block_pool *block_pool_create(uint32_t block_count, struct cache_shape shape, bool renews);
void block_pool_destroy(struct block_pool *pool);

/* Tells `journal`, which may be NULL, of every key that comes or goes. */
void block_pool_set_journal(struct block_pool *pool, struct journal *journal, bool holds_states);

struct cache_shape block_pool_shape(const struct block_pool *pool);

/* The pages that can be taken. */
uint32_t block_pool_room(const struct block_pool *pool);

/* The cached pages of all holders together. */
uint32_t block_pool_owned_cached(const struct block_pool *pool);

bool block_pool_has_cached(const struct block_pool *pool, enum watched watched);
/* Whether the next page could be taken and no watched block be lost. */
bool block_pool_has_unwatched_room(const struct block_pool *pool);

/* Whether it could be taken at no loss to one who has less for its weight. */
bool block_pool_has_room_for(const struct block_pool *pool, const struct holder *holder);

/* A block with one reference, for which there must be room. It takes free pages, or else those of cached
 * blocks. */
uint32_t block_pool_take(struct block_pool *pool, enum block_kind kind, struct holder *holder);
void block_pool_retain(struct block_pool *pool, uint32_t block);
void block_pool_release(struct block_pool *pool, uint32_t block);

/* The next page of its block, or BLOCK_NONE. */
uint32_t block_pool_next_page(const struct block_pool *pool, uint32_t page);

/* Makes a filled block findable, unless another of its kind keeps the key. `content` is for the journal. */
void block_pool_publish(struct block_pool *pool, uint32_t block, const struct block_key *key,
                        const struct block_content *content);

/* The block with this key and one more reference, or BLOCK_NONE. */
uint32_t block_pool_find(struct block_pool *pool, enum block_kind kind, const struct block_key *key,
                         struct holder *holder);

/* For a holder that goes, and has no reference. Its blocks stay findable, but go before all holders'. */
void block_pool_disown(struct block_pool *pool, struct holder *holder);

/* Adds a watcher to the block with this key, if there is one, or takes one away. A cached block that
 * has any still counts as room, but goes later. */
void block_pool_watch(struct block_pool *pool, enum block_kind kind, const struct block_key *key,
                      bool watches);

/* Frees the cached block with this key, if there is one and nobody watches it. */
void block_pool_forget(struct block_pool *pool, enum block_kind kind, const struct block_key *key);

enum block_state { BLOCK_ABSENT, BLOCK_CACHED, BLOCK_REFERENCED };

/* What block_pool_find would find. It changes nothing. */
enum block_state block_pool_peek(struct block_pool *pool, enum block_kind kind, const struct block_key *key);

/* Whether the kind has pages, and none of its blocks this key. */
bool block_pool_lacks(struct block_pool *pool, enum block_kind kind, const struct block_key *key);

struct cache_census {
    uint32_t free, cached, referenced, total;
};

/* In pages. */
struct cache_census block_pool_census(const struct block_pool *pool);
