#include "router/events/journal.h"

#include <pthread.h>

#include "common/memory.h"

struct journal {
    size_t most_bytes;
    pthread_mutex_t mutex; /* For the next two. The reader holds it only to swap the buffers. */
    struct buffer unread;  /* Entries, each followed by its text. */
    bool is_dropping;
    struct buffer taken;
};

struct journal *journal_create(size_t most_bytes)
{
    struct journal *journal = NEW(struct journal);
    journal->most_bytes = most_bytes;
    pthread_mutex_init(&journal->mutex, NULL);
    return journal;
}

void journal_destroy(struct journal *journal)
{
    if (!journal) return;
    pthread_mutex_destroy(&journal->mutex);
    buffer_free(&journal->unread);
    buffer_free(&journal->taken);
    free(journal);
}

static void add(struct journal *journal, const struct entry *entry)
{
    const bool is_of_block = entry->kind == ENTRY_STORED || entry->kind == ENTRY_REMOVED;
    pthread_mutex_lock(&journal->mutex);
    if (is_of_block && journal->unread.size >= journal->most_bytes) {
        journal->is_dropping = true;
    } else {
        buffer_append(&journal->unread, (struct span){(const char *)entry, sizeof *entry});
        buffer_append(&journal->unread, entry->text);
    }
    pthread_mutex_unlock(&journal->mutex);
}

void journal_stored(struct journal *journal, enum cache_part part, const struct block_key *key,
                    const struct block_content *content)
{
    if (!journal) return;
    struct entry entry = {ENTRY_STORED, part, .has_content = content != NULL, .key = *key};
    if (content) {
        memcpy(entry.ids, content->ids, sizeof entry.ids);
        entry.is_first = !content->parent;
        const struct block_key *before = entry.is_first ? content->adapter : content->parent;
        if (before) entry.before = *before;
        if (entry.is_first) entry.text = content->salt;
    }
    add(journal, &entry);
}

void journal_removed(struct journal *journal, enum cache_part part, const struct block_key *key)
{
    if (journal) add(journal, &(struct entry){ENTRY_REMOVED, part, .key = *key});
}

void journal_cleared(struct journal *journal, struct cache_shape shape)
{
    if (journal) add(journal, &(struct entry){ENTRY_CLEARED, .shape = shape});
}

void journal_named(struct journal *journal, const char *name, const struct block_key *adapter)
{
    if (!journal) return;
    struct entry entry = {adapter ? ENTRY_NAMED : ENTRY_UNNAMED, .text = span_of(name)};
    if (adapter) entry.before = *adapter;
    add(journal, &entry);
}

void journal_read(struct journal *journal, void (*read)(void *context, const struct entry *entry),
                  void *context)
{
    pthread_mutex_lock(&journal->mutex);
    const struct buffer taken = journal->unread;
    const bool has_dropped = journal->is_dropping;
    journal->unread = journal->taken;
    journal->is_dropping = false;
    pthread_mutex_unlock(&journal->mutex);

    journal->taken = taken;
    struct entry entry;
    for (size_t at = 0; at < taken.size; at += sizeof entry + entry.text.size) {
        memcpy(&entry, taken.data + at, sizeof entry);
        entry.text.data = taken.data + at + sizeof entry;
        read(context, &entry);
    }
    buffer_truncate(&journal->taken, 0);
    if (has_dropped) read(context, &(struct entry){.kind = ENTRY_LOST});
}
