#include "router/draft/lookup.h"

#include <wchar.h>

#include "common/memory.h"
#include "common/numbers.h"

static const uint32_t INDEXED_LENGTHS[] = {2, 4};

enum {
    SHORTEST_MATCH = 2,
    LONG_MATCH = 8, /* A follower with this much stops searching. */
    /* An edit most often resumes a little after the place where it broke off. */
    SEARCH_BEHIND = 2,
    SEARCH_AHEAD = 64,
    SEARCH_PATIENCE = 48,
};

void text_index_init(struct text_index *index, uint32_t expected_tokens)
{
    uint32_t size = 16;
    while (size < 4 * (uint64_t)expected_tokens && size < 1U << 20) size *= 2;
    *index = (struct text_index){.ends = NEW_ARRAY(uint32_t, size), .mask = size - 1};
}

void text_index_free(struct text_index *index)
{
    free(index->ends);
}

static uint32_t *entry_of(const struct text_index *index, const uint32_t *run, uint32_t length)
{
    uint64_t hash = length;
    for (uint32_t i = 0; i < length; i++) hash = (hash + run[i]) * 0x9e3779b97f4a7c15;
    return &index->ends[(hash >> 40) & index->mask];
}

void text_index_extend(struct text_index *index, struct ids text)
{
    /* A run at the very end has nothing after it to guess, so it waits for the next call. */
    for (; index->indexed < text.count; index->indexed++)
        for (size_t i = 0; i < COUNT_OF(INDEXED_LENGTHS) && INDEXED_LENGTHS[i] <= index->indexed; i++)
            *entry_of(index, text.ids + index->indexed - INDEXED_LENGTHS[i], INDEXED_LENGTHS[i]) =
                index->indexed;
}

static void consider(struct follower *follower, struct ids text, struct ids history, uint32_t end)
{
    const uint32_t most = MIN(MIN(end, history.count), 2 * LONG_MATCH);
    uint32_t matched = 0;
    while (matched < most && text.ids[end - 1 - matched] == history.ids[history.count - 1 - matched])
        matched++;
    if (matched < SHORTEST_MATCH || matched <= follower->matched) return;
    follower->next = end;
    follower->matched = matched;
}

/* The first place from `first` to `end` that has `id`, or else `end`. */
static uint32_t find_id(struct ids text, uint32_t first, uint32_t end, uint32_t id)
{
    _Static_assert(sizeof(wchar_t) == sizeof id, "the C library's vector search is one of wide characters");
    const wchar_t *ids = (const wchar_t *)text.ids;
    const wchar_t *found = first < end ? wmemchr(ids + first, (wchar_t)id, end - first) : NULL;
    return found ? (uint32_t)(found - ids) : end;
}

/* Considers the places around the lost one that come after the history's last token. */
static void search_near_loss(struct follower *follower, struct ids text, struct ids history)
{
    const uint32_t id = history.ids[history.count - 1];
    const uint32_t first = follower->lost_at - MIN(follower->lost_at, SEARCH_BEHIND + 1);
    const uint32_t end = MIN(follower->lost_at + SEARCH_AHEAD, text.count) - 1;
    for (uint32_t at = find_id(text, first, end, id); at < end; at = find_id(text, at + 1, end, id))
        consider(follower, text, history, at + 1);
}

void follower_search(struct follower *follower, const struct text_index *index, struct ids text,
                     struct ids history)
{
    if (follower->patience > 0) { /* First, so that it wins a tie. */
        follower->patience--;
        search_near_loss(follower, text, history);
    }
    for (size_t i = 0; i < COUNT_OF(INDEXED_LENGTHS) && INDEXED_LENGTHS[i] <= history.count; i++)
        consider(follower, text, history,
                 *entry_of(index, history.ids + history.count - INDEXED_LENGTHS[i], INDEXED_LENGTHS[i]));
}

bool follower_resumes_copy(const struct follower *follower)
{
    return follower->patience > 0 && follower->next + SEARCH_BEHIND >= follower->lost_at &&
           follower->next <= follower->lost_at + SEARCH_AHEAD;
}

void follower_advance(struct follower *follower, const struct text_index *index, struct ids text,
                      struct ids history)
{
    const bool hit =
        follower->next < text.count && text.ids[follower->next] == history.ids[history.count - 1];
    if (!hit && follower->matched >= LONG_MATCH) {
        follower->lost_at = follower->next;
        follower->patience = SEARCH_PATIENCE;
    }
    follower->matched = hit ? follower->matched + 1 : 0;
    follower->next++;
    if (follower->next >= text.count) follower->matched = 0;
    if (follower->matched < LONG_MATCH) follower_search(follower, index, text, history);
}
