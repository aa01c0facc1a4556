#include "router/events/mirror.h"

#include <sys/queue.h>
#include <xxhash.h>

#include "common/check.h"
#include "common/memory.h"

enum { FIRST_BUCKETS = 256 };

/* It lives while the cache has a part of it, or it has children. One without its full part has no parent. */
struct node {
    struct block_key key;
    struct node *next_in_bucket, *parent;
    LIST_HEAD(node_list, node) children;
    LIST_ENTRY(node) link; /* Among its parent's children, or the mirror's `firsts`. */
    bool has[PART_COUNT];
    uint32_t ids[TOKENS_PER_BLOCK];
    struct start *own_start;   /* Of a first block. */
    const struct start *start; /* That of its prompt, while it can be reached; otherwise NULL. */
    uint64_t path_hash;        /* Likewise: of the salt and all tokens so far. */
};

struct start {
    struct block_key adapter;
    size_t salt_size;
    char salt[];
};

/* What requests can ask for. Two names for the same numbers share their blocks. */
struct name {
    char *text; /* NULL for the model without an adapter. */
    struct block_key adapter;
    uint64_t hash;
};

struct mirror {
    struct batch *batch;
    struct cache_shape shape;
    struct node **buckets;
    size_t bucket_count, node_count;
    struct node_list firsts;
    struct name *names;
    size_t name_count, name_capacity;
};

static bool same_key(const struct block_key *a, const struct block_key *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

/* ---- Nodes by key */

static struct node **link_to(const struct mirror *mirror, const struct block_key *key)
{
    uint64_t hash;
    memcpy(&hash, key->bytes, sizeof hash);
    struct node **link = &mirror->buckets[hash % mirror->bucket_count];
    while (*link && !same_key(&(*link)->key, key)) link = &(*link)->next_in_bucket;
    return link;
}

static void double_buckets(struct mirror *mirror)
{
    struct node **old = mirror->buckets;
    mirror->bucket_count *= 2;
    mirror->buckets = NEW_ARRAY(struct node *, mirror->bucket_count);
    for (size_t i = 0; i < mirror->bucket_count / 2; i++) {
        for (struct node *node = old[i], *next; node; node = next) {
            next = node->next_in_bucket;
            node->next_in_bucket = NULL;
            *link_to(mirror, &node->key) = node;
        }
    }
    free(old);
}

static struct node *find_or_add(struct mirror *mirror, const struct block_key *key)
{
    if (mirror->node_count == mirror->bucket_count) double_buckets(mirror);
    struct node **link = link_to(mirror, key);
    if (*link) return *link;
    *link = NEW(struct node);
    (*link)->key = *key;
    mirror->node_count++;
    return *link;
}

static void free_node(struct mirror *mirror, struct node **link)
{
    struct node *node = *link;
    CHECK(node != NULL);
    *link = node->next_in_bucket;
    mirror->node_count--;
    free(node->own_start);
    free(node);
}

static void free_nodes(struct mirror *mirror)
{
    for (size_t i = 0; i < mirror->bucket_count; i++)
        while (mirror->buckets[i]) free_node(mirror, &mirror->buckets[i]);
    LIST_INIT(&mirror->firsts);
}

/* Visits `top` and all below it, parents first. A prompt may be too deep for recursion. */
static struct node *next_below(const struct node *top, struct node *node)
{
    if (!LIST_EMPTY(&node->children)) return LIST_FIRST(&node->children);
    while (node != top && !LIST_NEXT(node, link)) node = node->parent;
    return node == top ? NULL : LIST_NEXT(node, link);
}

/* ---- What subscribers are told */

/* A gateway knows no callers, so the hash leaves them out. Subscribers count how often each was stored. */
static void tell_part(struct mirror *mirror, const struct node *node, enum cache_part part,
                      const struct name *name, bool stored)
{
    const uint64_t hash = node->path_hash ^ name->hash;
    if (!stored) {
        batch_remove(mirror->batch, part, hash);
        return;
    }
    struct told_block block = {hash, .is_first = !node->parent, .ids = node->ids, .adapter = name->text};
    if (node->parent)
        block.parent_hash = node->parent->path_hash ^ name->hash;
    else
        block.salt = (struct span){node->start->salt, node->start->salt_size};
    batch_store(mirror->batch, part, &block);
}

static bool serves(const struct name *name, const struct node *node)
{
    return node->start && same_key(&node->start->adapter, &name->adapter);
}

static void tell_part_by_all_names(struct mirror *mirror, const struct node *node, enum cache_part part,
                                   bool stored)
{
    for (const struct name *name = mirror->names; name < mirror->names + mirror->name_count; name++)
        if (serves(name, node)) tell_part(mirror, node, part, name, stored);
}

static void tell_tree(struct mirror *mirror, struct node *top, const struct name *name, bool stored)
{
    if (!serves(name, top)) return;
    for (struct node *node = top; node; node = next_below(top, node))
        for (enum cache_part part = 0; part < PART_COUNT; part++)
            if (node->has[part]) tell_part(mirror, node, part, name, stored);
}

static void tell_name(struct mirror *mirror, const struct name *name, bool stored)
{
    struct node *first;
    LIST_FOREACH(first, &mirror->firsts, link) tell_tree(mirror, first, name, stored);
}

static void show_tree(struct mirror *mirror, struct node *top)
{
    const struct start *start = top->parent ? top->parent->start : top->own_start;
    if (!start) return;
    for (struct node *node = top; node; node = next_below(top, node)) {
        const uint64_t before =
            node->parent ? node->parent->path_hash : XXH3_64bits(start->salt, start->salt_size);
        node->path_hash = XXH3_64bits_withSeed(node->ids, sizeof node->ids, before);
        node->start = start;
    }
    for (size_t i = 0; i < mirror->name_count; i++) tell_tree(mirror, top, &mirror->names[i], true);
}

static void hide_tree(struct mirror *mirror, struct node *top)
{
    if (!top->start) return;
    for (size_t i = 0; i < mirror->name_count; i++) tell_tree(mirror, top, &mirror->names[i], false);
    for (struct node *node = top; node; node = next_below(top, node)) node->start = NULL;
}

void mirror_retell(struct mirror *mirror)
{
    batch_clear(mirror->batch, mirror->shape);
    for (size_t i = 0; i < mirror->name_count; i++) tell_name(mirror, &mirror->names[i], true);
}

/* ---- Following the cache */

static void attach(struct mirror *mirror, struct node *node, const struct entry *entry)
{
    memcpy(node->ids, entry->ids, sizeof node->ids);
    if (entry->is_first) {
        node->own_start = memory_allocate(1, sizeof *node->own_start + entry->text.size);
        *node->own_start = (struct start){entry->before, entry->text.size};
        memcpy(node->own_start->salt, entry->text.data, entry->text.size);
    } else {
        node->parent = find_or_add(mirror, &entry->before);
    }
    struct node_list *siblings = node->parent ? &node->parent->children : &mirror->firsts;
    LIST_INSERT_HEAD(siblings, node, link);
    node->has[PART_FULL] = true;
    show_tree(mirror, node);
}

/* Returns its former parent. */
static struct node *detach(struct mirror *mirror, struct node *node)
{
    struct node *parent = node->parent;
    hide_tree(mirror, node);
    LIST_REMOVE(node, link);
    free(node->own_start);
    node->own_start = NULL;
    node->parent = NULL;
    node->has[PART_FULL] = false;
    return parent;
}

/* If all layers slide, there are no full blocks. The way to whatever the cache holds then stands in for them.
 */
static bool lacks_full_pages(const struct mirror *mirror)
{
    return mirror->shape.full_pages == 0;
}

static void prune(struct mirror *mirror, struct node *node)
{
    while (node && LIST_EMPTY(&node->children) && !node->has[PART_SLIDING] && !node->has[PART_STATE]) {
        if (node->has[PART_FULL] && !lacks_full_pages(mirror)) return;
        struct node *parent = node->has[PART_FULL] ? detach(mirror, node) : NULL;
        free_node(mirror, link_to(mirror, &node->key));
        node = parent;
    }
}

static void store(struct mirror *mirror, const struct entry *entry)
{
    struct node *node = find_or_add(mirror, &entry->key);
    if (entry->has_content && !node->has[PART_FULL] && (entry->part == PART_FULL || lacks_full_pages(mirror)))
        attach(mirror, node, entry);
    if (node->has[entry->part]) return;
    node->has[entry->part] = true;
    tell_part_by_all_names(mirror, node, entry->part, true);
}

static void remove_part(struct mirror *mirror, const struct entry *entry)
{
    struct node *node = *link_to(mirror, &entry->key);
    if (!node || !node->has[entry->part]) return; /* It came before a loss. */
    if (entry->part == PART_FULL) {
        prune(mirror, detach(mirror, node));
    } else {
        tell_part_by_all_names(mirror, node, entry->part, false);
        node->has[entry->part] = false;
    }
    prune(mirror, node);
}

static const struct name *add_name(struct mirror *mirror, char *text, struct span hashed,
                                   struct block_key adapter)
{
    RESERVE(mirror->names, mirror->name_capacity, mirror->name_count + 1);
    mirror->names[mirror->name_count] = (struct name){text, adapter, XXH3_64bits(hashed.data, hashed.size)};
    return &mirror->names[mirror->name_count++];
}

static void rename_adapter(struct mirror *mirror, const struct entry *entry)
{
    for (struct name *name = mirror->names + 1; name < mirror->names + mirror->name_count; name++) {
        if (!span_is(entry->text, name->text)) continue;
        if (entry->kind == ENTRY_NAMED && same_key(&name->adapter, &entry->before)) return;
        tell_name(mirror, name, false);
        free(name->text);
        *name = mirror->names[--mirror->name_count];
        break;
    }
    if (entry->kind == ENTRY_UNNAMED) return;
    char *text = string_format("%.*s", (int)entry->text.size, entry->text.data);
    tell_name(mirror, add_name(mirror, text, entry->text, entry->before), true);
}

static void clear(struct mirror *mirror, struct cache_shape shape)
{
    free_nodes(mirror);
    mirror->shape = shape;
    batch_clear(mirror->batch, shape);
}

void mirror_follow(struct mirror *mirror, const struct entry *entry)
{
    switch (entry->kind) {
    case ENTRY_STORED: store(mirror, entry); break;
    case ENTRY_REMOVED: remove_part(mirror, entry); break;
    case ENTRY_CLEARED: clear(mirror, entry->shape); break;
    case ENTRY_LOST: clear(mirror, mirror->shape); break;
    case ENTRY_NAMED:
    case ENTRY_UNNAMED: rename_adapter(mirror, entry); break;
    }
}

struct mirror *mirror_create(struct batch *batch, struct span model)
{
    struct mirror *mirror = NEW(struct mirror);
    *mirror = (struct mirror){batch, FLAT_CACHE, .bucket_count = FIRST_BUCKETS};
    mirror->buckets = NEW_ARRAY(struct node *, FIRST_BUCKETS);
    add_name(mirror, NULL, model, (struct block_key){0});
    return mirror;
}

void mirror_destroy(struct mirror *mirror)
{
    free_nodes(mirror);
    for (size_t i = 0; i < mirror->name_count; i++) free(mirror->names[i].text);
    free(mirror->names);
    free(mirror->buckets);
    free(mirror);
}
