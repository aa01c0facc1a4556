/* The merge rules of a BPE model, and their application to a row of symbols. */
#pragma once

#include "router/text/vocabulary.h"

enum { MAX_MERGES = 4 << 20 };

/* A hash table by pair of ids. It lives in the tokenizer's arena. */
struct merges {
    struct merge *slots;
    size_t slot_mask;
    uint32_t last_rank;
};

bool merges_load(struct merges *merges, const struct json_object *list, const struct vocabulary *vocabulary,
                 struct loading *loading);

/* Appends the two ids of each rule, by rank. A pair that the file lists twice has the later one. */
void merges_list(const struct merges *merges, struct id_list *out);

/* A symbol that survives merging has taken in all those from its own position up to `next`. */
struct symbol {
    uint32_t id; /* NO_TOKEN once merged into an earlier one. */
    uint32_t previous, next;
};

/* One thread's memory for merging. A zeroed one is ready for use. */
struct merger {
    struct symbol *symbols;
    uint64_t *queue; /* A heap of rank << 32 | position. */
    size_t symbol_capacity, queue_capacity, queue_count;
};

/* Merges `ids` into merger->symbols: the lowest rank first, and the leftmost among equals. */
void merges_apply(const struct merges *merges, const struct id_list *ids, struct merger *merger);
void merger_free(struct merger *merger);
