/* Texts from a JSON Lines file: {"text": ...} on each line, with "prompt" and "id" if wanted. */
#pragma once

#include "common/arena.h"
#include "common/error.h"

struct record {
    size_t line;
    struct span text, prompt; /* The prompt may be empty. */
    struct span id_json;      /* Empty if the line has no id. */
};

/* A zeroed one is empty. */
struct records {
    struct record *items;
    size_t count, capacity;
    struct arena arena;
};

/* Reads every line, so that a bad one is found before any work is done. Blank lines are skipped. */
bool records_parse(struct records *records, struct span content, struct error *err);

/* The record borrows its texts. */
void records_add(struct records *records, struct record record);
void records_free(struct records *records);
