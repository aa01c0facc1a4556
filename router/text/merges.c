#include "router/text/merges.h"

#include "common/memory.h"

struct merge {
    uint32_t left, right, result;
    uint32_t rank; /* From 1; 0 in an empty slot. */
};

static struct merge *find_slot(const struct merges *merges, uint32_t left, uint32_t right)
{
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    for (size_t at = ((uint64_t)left << 20 | right) * golden_ratio >> 40;; at++) {
        struct merge *slot = &merges->slots[at & merges->slot_mask];
        if (slot->rank == 0 || (slot->left == left && slot->right == right)) return slot;
    }
}

/* A merge is written "a b", or ["a", "b"] so that its parts may hold spaces. */
static bool read_parts(struct json_object *entry, struct span parts[2])
{
    if (json_object_is_type(entry, json_type_array)) {
        if (json_object_array_length(entry) != 2) return false;
        for (size_t i = 0; i < 2; i++) parts[i] = json_span(json_object_array_get_idx(entry, i));
    } else {
        const struct span line = json_span(entry);
        const char *space = memchr(line.data, ' ', line.size);
        if (!space) return false;
        parts[0] = (struct span){line.data, (size_t)(space - line.data)};
        parts[1] = span_from(line, parts[0].size + 1);
    }
    return parts[0].size > 0 && parts[1].size > 0;
}

static bool find_token(const struct vocabulary *vocabulary, struct span spelling, uint32_t *id,
                       struct error *err)
{
    *id = vocabulary_find(vocabulary, spelling);
    return *id != NO_TOKEN ||
           error_set(err, ERROR_INVALID, "\"%.*s\" is not in the vocabulary", SPAN_EXCERPT(spelling));
}

static bool read_merge(struct json_object *entry, const struct vocabulary *vocabulary, struct merge *merge,
                       struct error *err)
{
    struct span parts[2];
    if (!read_parts(entry, parts)) return error_set(err, ERROR_INVALID, "must be a pair of tokens");
    struct buffer joined = {0};
    buffer_append(&joined, parts[0]);
    buffer_append(&joined, parts[1]);
    const bool ok = find_token(vocabulary, parts[0], &merge->left, err) &&
                    find_token(vocabulary, parts[1], &merge->right, err) &&
                    find_token(vocabulary, buffer_span(&joined), &merge->result, err);
    buffer_free(&joined);
    return ok;
}

bool merges_load(struct merges *merges, const struct json_object *list, const struct vocabulary *vocabulary,
                 struct loading *loading)
{
    const size_t count = json_object_array_length(list);
    if (count > MAX_MERGES)
        return error_set(loading->err, ERROR_UNSUPPORTED, "merges: more than the limit of %d", MAX_MERGES);
    merges->slot_mask = table_slots_for(count) - 1;
    merges->slots = ARENA_ARRAY(loading->arena, struct merge, merges->slot_mask + 1);
    struct merge merge = {0};
    for (size_t i = 0; i < count; i++) {
        struct json_object *entry = json_object_array_get_idx(list, i);
        if (span_starts_with(json_span(entry), span_of("#version"))) continue;
        if (!read_merge(entry, vocabulary, &merge, loading->err))
            return error_prefix(loading->err, "merges[%zu]", i);
        merge.rank++;
        *find_slot(merges, merge.left, merge.right) = merge;
        digest_number(loading, (uint64_t)merge.left << 32 | merge.right);
    }
    merges->last_rank = merge.rank;
    digest_number(loading, merge.rank);
    return true;
}

void merges_list(const struct merges *merges, struct id_list *out)
{
    struct merge *by_rank = NEW_ARRAY(struct merge, merges->last_rank + 1);
    for (size_t i = 0; i <= merges->slot_mask; i++) by_rank[merges->slots[i].rank] = merges->slots[i];
    for (uint32_t rank = 1; rank <= merges->last_rank; rank++)
        if (by_rank[rank].rank) id_list_append(out, (uint32_t[]){by_rank[rank].left, by_rank[rank].right}, 2);
    free(by_rank);
}

static void queue_push(struct merger *merger, uint64_t entry)
{
    size_t at = merger->queue_count++;
    for (; at > 0 && merger->queue[(at - 1) / 2] > entry; at = (at - 1) / 2)
        merger->queue[at] = merger->queue[(at - 1) / 2];
    merger->queue[at] = entry;
}

static uint64_t queue_pop(struct merger *merger)
{
    uint64_t *queue = merger->queue;
    const size_t count = --merger->queue_count;
    const uint64_t least = queue[0], moved = queue[count];
    size_t at = 0;
    for (size_t child = 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && queue[child + 1] < queue[child];
        if (queue[child] >= moved) break;
        queue[at] = queue[child];
    }
    queue[at] = moved;
    return least;
}

/* The rule for the symbol at `position` and the one after it; NULL if there is none. */
static const struct merge *rule_at(const struct merges *merges, const struct symbol *symbols, size_t count,
                                   uint32_t position)
{
    const struct symbol *left = &symbols[position];
    if (left->id == NO_TOKEN || left->next == count) return NULL;
    const struct merge *rule = find_slot(merges, left->id, symbols[left->next].id);
    return rule->rank ? rule : NULL;
}

static void offer(const struct merges *merges, struct merger *merger, size_t count, uint32_t position)
{
    const struct merge *rule = rule_at(merges, merger->symbols, count, position);
    if (rule) queue_push(merger, (uint64_t)rule->rank << 32 | position);
}

static void join_next(struct symbol *symbols, size_t count, uint32_t position, uint32_t result)
{
    struct symbol *left = &symbols[position], *right = &symbols[left->next];
    left->id = result;
    left->next = right->next;
    right->id = NO_TOKEN;
    if (left->next < count) symbols[left->next].previous = position;
}

void merges_apply(const struct merges *merges, const struct id_list *ids, struct merger *merger)
{
    const size_t count = ids->count;
    RESERVE(merger->symbols, merger->symbol_capacity, count);
    /* Each merge takes one entry from the queue and adds at most two. */
    RESERVE(merger->queue, merger->queue_capacity, 2 * count);
    struct symbol *symbols = merger->symbols;
    for (uint32_t i = 0; i < count; i++) symbols[i] = (struct symbol){ids->ids[i], i - 1, i + 1};
    for (uint32_t i = 0; i < count; i++) offer(merges, merger, count, i);

    while (merger->queue_count > 0) {
        const uint64_t entry = queue_pop(merger);
        const uint32_t position = (uint32_t)entry;
        const struct merge *rule = rule_at(merges, symbols, count, position);
        if (!rule || rule->rank != entry >> 32) continue; /* The pair has changed since it was queued. */
        join_next(symbols, count, position, rule->result);
        if (position > 0) offer(merges, merger, count, symbols[position].previous);
        offer(merges, merger, count, position);
    }
}

void merger_free(struct merger *merger)
{
    free(merger->symbols);
    free(merger->queue);
}
