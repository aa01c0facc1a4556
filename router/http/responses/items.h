/* Spells an output as the items of a response: reasoning, messages and calls, in the order in which the model
 * wrote them. Every token belongs to one item. It goes a token at a time, so neither the items nor their
 * events depend on how steps grouped the tokens. One thread at a time. */
#pragma once

#include "router/http/choice_json.h"
#include "router/http/responses/events.h"

enum item_kind { ITEM_NONE, ITEM_REASONING, ITEM_MESSAGE, ITEM_CALL };

/* Each holds the items of a JSON list, without its brackets. */
struct token_lists {
    struct rope logprobs, ids;
    uint32_t count;
};

/* Set the first three, which must outlive it, and zero the rest. */
struct items {
    const struct writer *writer;
    struct events *events; /* NULL unless it is streamed. */
    const char *id_stem;

    struct rope closed; /* The items of "output" so far. */
    uint32_t closed_count;

    /* The last item stays open, since tokens that release nothing may still join it. */
    enum item_kind kind;
    struct buffer call_members;
    struct rope text; /* Escaped, without its quotes. */
    struct token_lists own;

    struct token_lists waiting; /* Tokens whose item is not known yet. */
};

void items_add(struct items *items, const struct chunk *chunk, size_t token);

/* Closes the last item. */
void items_end(struct items *items, bool was_cut);

size_t items_bytes(const struct items *items);
void items_free(struct items *items);

/* What the events of items_add and of items_end would copy of the JSON so far, at most. */
size_t items_add_copied_bytes(const struct items *items, const struct chunk *chunk, size_t token);
size_t items_end_copied_bytes(const struct items *items);

/* In the units of turn.h, without those copies. */
size_t items_add_work(const struct chunk *chunk, size_t token);
