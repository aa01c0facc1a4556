#include "router/schedule/cursor.h"

#include "common/memory.h"
#include "router/grammar/matcher.h"

struct cursor {
    const struct request *request;
    struct matcher *matcher; /* NULL until the first seek. */
    uint32_t followed;       /* Tokens of the output that it has accepted. */
    uint32_t tried;          /* Draft tokens that it has accepted after those. */
    bool blocked;            /* It cannot go past the output's next token. */
    uint64_t taken_work;
    struct error error;
};

struct cursor *cursor_create(const struct request *request)
{
    struct cursor *cursor = NEW(struct cursor);
    cursor->request = request;
    return cursor;
}

void cursor_destroy(struct cursor *cursor)
{
    if (!cursor) return;
    matcher_destroy(cursor->matcher);
    free(cursor);
}

static bool advance(struct cursor *cursor, uint32_t id)
{
    return !ids_contain(cursor->request->ending_ids, id) && matcher_accept(cursor->matcher, id);
}

bool cursor_seek(struct cursor *cursor, struct ids output)
{
    const struct request *request = cursor->request;
    if (!cursor->matcher)
        cursor->matcher =
            matcher_create(request->grammar, request->ending_ids.ids, request->ending_ids.count);
    cursor_rewind(cursor);
    if (output.count < cursor->followed) { /* A scored item runs again the rows of a step that was dropped. */
        matcher_roll_back(cursor->matcher, cursor->followed - output.count);
        cursor->followed = output.count;
        cursor->blocked = false;
    }
    while (cursor->followed < output.count && !cursor->blocked) {
        cursor->blocked = !advance(cursor, output.ids[cursor->followed]);
        cursor->followed += !cursor->blocked;
    }
    return cursor->followed == output.count;
}

bool cursor_try(struct cursor *cursor, uint32_t id)
{
    if (!advance(cursor, id)) return false;
    cursor->tried++;
    return true;
}

void cursor_rewind(struct cursor *cursor)
{
    if (cursor->tried > 0) matcher_roll_back(cursor->matcher, cursor->tried);
    cursor->tried = 0;
}

bool cursor_fill_mask(struct cursor *cursor, uint32_t *words)
{
    cursor->error.kind = ERROR_NONE;
    return matcher_fill_mask(cursor->matcher, words, &cursor->error);
}

uint32_t cursor_forced_tokens(struct cursor *cursor, uint32_t *ids, uint32_t most)
{
    return matcher_forced_tokens(cursor->matcher, ids, most);
}

uint64_t cursor_take_work(struct cursor *cursor)
{
    const uint64_t earlier = cursor->taken_work;
    cursor->taken_work = matcher_work(cursor->matcher);
    return cursor->taken_work - earlier;
}

struct error cursor_error(const struct cursor *cursor)
{
    struct error error = cursor->error;
    if (error.kind == ERROR_NONE)
        error_set(&error, ERROR_INTERNAL, "a token of the output breaks its grammar");
    return error;
}
