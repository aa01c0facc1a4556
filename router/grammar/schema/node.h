/* One schema within a document, with its keywords checked. Only those that a value can reach are read. */
#pragma once

#include "router/grammar/schema/number.h"

enum {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_INTEGER = 4,
    TYPE_FRACTION = 8,
    TYPE_STRING = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_ANY = 127,
};

struct counts {
    uint32_t min, max;
};

struct nodes {
    struct node **items;
    size_t count;
};

struct pattern_property {
    struct pattern names;
    struct node *value;
};

struct node {
    struct json_object *json;
    const struct node *parent; /* With the next two, its place. NULL for the document. */
    const char *keyword, *name;
    bool is_under_id; /* An $id has changed what "#" means here. */
    enum { NODE_UNREAD, NODE_READING, NODE_READ } progress;

    /* These apply to the same value. `height` is the longest chain of such. */
    struct node *target;
    struct nodes all_of, any_of, one_of;
    uint32_t height;
    const char *discriminator;

    bool asserts; /* Whether any of the rest is there. What is absent is NULL, or allows all. */
    bool has_type, has_const, has_unique_items;
    unsigned types;
    unsigned hinted_types; /* Those that its keywords are about. */
    struct json_object *enumeration, *constant;

    struct range range;
    struct term *multiples;

    struct counts length;
    struct pattern pattern;
    struct span format; /* Empty unless it is enforced. */

    struct counts item_count;
    struct nodes prefix_items;
    struct node *items;

    struct counts property_count;
    struct json_object *properties, *required;
    struct pattern_property *patterns;
    size_t pattern_count;
    struct node *additional, *names;
};

/* Zeroed, but for the first two. */
struct document {
    struct terms *terms;
    struct error *err;
    struct node *root;
    struct table nodes;
};

/* The node of `json`, which lies at parent/keyword/name. Any of the three may be NULL. */
struct node *node_at(struct document *document, struct json_object *json, const struct node *parent,
                     const char *keyword, const char *name);

/* Also reads those that apply to the same value. */
bool node_read(struct document *document, struct node *node);

/* The node that a $ref names, or NULL. */
struct node *node_resolve(struct document *document, const struct node *node, struct span reference);

/* Fills the document's error with "KEYWORD at #/PLACE: REASON", and returns false. */
bool node_refuse(struct document *document, const struct node *node, const char *keyword,
                 enum error_kind kind, const char *reason);
