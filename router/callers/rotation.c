#include "router/callers/rotation.h"

/* One caller's entries; never empty. */
struct rotation_line {
    uint64_t id;
    size_t bytes;
    TAILQ_HEAD(, rotation_entry) entries;
    TAILQ_ENTRY(rotation_line) link;
};

void rotation_init(struct rotation *rotation)
{
    rotation->lines = (struct id_tree){0};
    TAILQ_INIT(&rotation->turns);
}

void rotation_push(struct rotation *rotation, struct rotation_entry *entry, uint64_t caller_id)
{
    struct rotation_line *line = id_tree_find(&rotation->lines, caller_id);
    if (!line) {
        line = id_tree_add(&rotation->lines, caller_id, sizeof *line);
        TAILQ_INIT(&line->entries);
        TAILQ_INSERT_TAIL(&rotation->turns, line, link);
    }
    TAILQ_INSERT_TAIL(&line->entries, entry, link);
    line->bytes += entry->bytes;
    entry->line = line;
}

void rotation_remove(struct rotation *rotation, struct rotation_entry *entry)
{
    struct rotation_line *line = entry->line;
    TAILQ_REMOVE(&line->entries, entry, link);
    line->bytes -= entry->bytes;
    entry->line = NULL;
    if (!TAILQ_EMPTY(&line->entries)) return;
    TAILQ_REMOVE(&rotation->turns, line, link);
    id_tree_remove(&rotation->lines, line);
}

void *rotation_pop(struct rotation *rotation)
{
    struct rotation_line *line = TAILQ_FIRST(&rotation->turns);
    if (!line) return NULL;
    TAILQ_REMOVE(&rotation->turns, line, link);
    TAILQ_INSERT_TAIL(&rotation->turns, line, link);
    struct rotation_entry *entry = TAILQ_FIRST(&line->entries);
    rotation_remove(rotation, entry);
    return entry->owner;
}

size_t rotation_bytes(const struct rotation *rotation, uint64_t caller_id)
{
    const struct rotation_line *line = id_tree_find(&rotation->lines, caller_id);
    return line ? line->bytes : 0;
}
