#include "router/draft/lookup.h"

#include <wchar.h>

#include "common/memory.h"
#include "common/numbers.h"
#include "common/prefetch.h"

static const uint32_t INDEXED_LENGTHS[] = {2, 4};

enum {
    SHORTEST_MATCH = 2,
    LONG_MATCH = 8, /* A follower with this much stops searching. */
    /* An edit most often resumes a little after the place where it broke off. */
    SEARCH_BEHIND = 2,
    SEARCH_AHEAD = 64,
    SEARCH_PATIENCE = 48,
};

static uint32_t entry_count(uint32_t expected_tokens)
{
    uint32_t count = 16;
    while (count < 4 * (uint64_t)expected_tokens && count < 1U << 20) count *= 2;
    return count;
}

void text_index_init(struct text_index *index, uint32_t expected_tokens)
{
    const uint32_t count = entry_count(expected_tokens);
    *index = (struct text_index){.ends = NEW_ARRAY(uint32_t, count), .mask = count - 1};
}

const struct text_index *text_index_of(struct ids text, struct arena *arena)
{
    const uint32_t count = entry_count(text.count);
    struct text_index *index = ARENA_NEW(arena, struct text_index);
    *index = (struct text_index){.ends = ARENA_ARRAY(arena, uint32_t, count), .mask = count - 1};
    text_index_extend(index, text);
    return index;
}

void text_index_free(struct text_index *index)
{
    free(index->ends);
}

/* An entry is a run's end, and a tag from its hash that spares a search most visits to the text. */
enum { END_BITS = 24, END_MASK = (1 << END_BITS) - 1 };

struct hashed_run {
    uint32_t *entry;
    uint32_t tag;
};

/* The run of `length` tokens that `text` ends with. */
static struct hashed_run hash_run(const struct text_index *index, struct ids text, uint32_t length)
{
    uint64_t hash = length;
    for (uint32_t i = text.count - length; i < text.count; i++)
        hash = (hash + text.ids[i]) * 0x9e3779b97f4a7c15;
    return (struct hashed_run){&index->ends[(hash >> 40) & index->mask], (uint32_t)(hash >> 32) << END_BITS};
}

void text_index_extend(struct text_index *index, struct ids text)
{
    /* A run at the very end has nothing after it to guess, so it waits for the next call. */
    for (; index->indexed < text.count; index->indexed++) {
        for (size_t i = 0; i < COUNT_OF(INDEXED_LENGTHS) && INDEXED_LENGTHS[i] <= index->indexed; i++) {
            const struct hashed_run run =
                hash_run(index, (struct ids){text.ids, index->indexed}, INDEXED_LENGTHS[i]);
            *run.entry = run.tag | (index->indexed & END_MASK);
        }
    }
}

void text_index_prefetch(const struct text_index *index, struct ids history)
{
    for (size_t i = 0; i < COUNT_OF(INDEXED_LENGTHS) && INDEXED_LENGTHS[i] <= history.count; i++)
        prefetch(hash_run(index, history, INDEXED_LENGTHS[i]).entry, 1);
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

/* The tokens after which a copy that broke off may go on. */
static struct ids near_loss(uint32_t lost_at, struct ids text)
{
    const uint32_t first = lost_at - MIN(lost_at, SEARCH_BEHIND + 1);
    const uint32_t end = MIN(lost_at + SEARCH_AHEAD, text.count) - 1;
    return (struct ids){text.ids + first, end - MIN(first, end)};
}

static void search_near_loss(struct follower *follower, struct ids text, struct ids history)
{
    _Static_assert(sizeof(wchar_t) == sizeof *text.ids, "the C library's vector search is for wchar_t");
    const struct ids near = near_loss(follower->lost_at, text);
    const wchar_t last = (wchar_t)history.ids[history.count - 1];
    const wchar_t *at = (const wchar_t *)near.ids, *end = at + near.count;
    while ((at = wmemchr(at, last, (size_t)(end - at))))
        consider(follower, text, history, (uint32_t)(++at - (const wchar_t *)text.ids));
}

void follower_search(struct follower *follower, const struct text_index *index, struct ids text,
                     struct ids history)
{
    if (follower->matched >= LONG_MATCH) return;
    if (follower->patience > 0) { /* First, so that it wins a tie. */
        follower->patience--;
        search_near_loss(follower, text, history);
    }
    for (size_t i = 0; i < COUNT_OF(INDEXED_LENGTHS) && INDEXED_LENGTHS[i] <= history.count; i++) {
        const struct hashed_run run = hash_run(index, history, INDEXED_LENGTHS[i]);
        if (*run.entry >> END_BITS == run.tag >> END_BITS)
            consider(follower, text, history, *run.entry & END_MASK);
    }
}

static void prefetch_near(uint32_t place, struct ids text)
{
    const struct ids near = near_loss(place, text);
    prefetch(near.ids, near.count * sizeof *near.ids);
}

void follower_prefetch(const struct follower *follower, struct ids text)
{
    if (follower->next < text.count) prefetch_near(follower->next, text);
    if (follower->patience > 0) prefetch_near(follower->lost_at, text);
}

bool follower_resumes_copy(const struct follower *follower)
{
    return follower->patience > 0 && follower->next + SEARCH_BEHIND >= follower->lost_at &&
           follower->next <= follower->lost_at + SEARCH_AHEAD;
}

void follower_advance(struct follower *follower, struct ids text, uint32_t token)
{
    const bool hit = follower->next < text.count && text.ids[follower->next] == token;
    if (!hit && follower->matched >= LONG_MATCH) {
        follower->lost_at = follower->next;
        follower->patience = SEARCH_PATIENCE;
    }
    follower->matched = hit ? follower->matched + 1 : 0;
    follower->next++;
    if (follower->next >= text.count) follower->matched = 0;
}
