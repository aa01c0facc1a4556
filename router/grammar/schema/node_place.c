/* Where a node lies in its document, and which node a JSON pointer names. */
#include <ctype.h>
#include <stdlib.h>

#include "router/grammar/schema/node.h"

enum { MAX_PLACE_BYTES = 240 }; /* Leaves room in an error for the reason. */

struct node *node_at(struct document *document, struct json_object *json, const struct node *parent,
                     const char *keyword, const char *name)
{
    struct work *work = document->terms->work;
    void *unshared = NULL; /* json-c has no object for null. */
    void **place = json ? table_place(work, &document->nodes, BYTES_OF(json)) : &unshared;
    if (*place) return *place;
    struct node *node = *place = ARENA_NEW(&work->arena, struct node);
    *node = (struct node){.json = json, .parent = parent, .keyword = keyword, .name = name};
    node->types = TYPE_ANY;
    node->range = range_of_all();
    node->length.max = node->item_count.max = node->property_count.max = UNBOUNDED;
    const struct span id = json_span(json_member(json, "$id"));
    node->is_under_id = parent && (parent->is_under_id || (id.size > 0 && id.data[0] != '#'));
    return node;
}

static void write_step(struct buffer *out, const char *step)
{
    if (!step) return;
    buffer_append_byte(out, '/');
    for (; *step && out->size < MAX_PLACE_BYTES; step++) {
        if (*step == '~' || *step == '/')
            buffer_append_string(out, *step == '~' ? "~0" : "~1");
        else
            buffer_append_byte(out, *step);
    }
}

static void write_place(struct buffer *out, const struct node *node)
{
    if (node->parent) write_place(out, node->parent);
    write_step(out, node->keyword);
    write_step(out, node->name);
}

bool node_refuse(struct document *document, const struct node *node, const char *keyword,
                 enum error_kind kind, const char *reason)
{
    struct buffer place = {0};
    buffer_append_byte(&place, '#');
    write_place(&place, node);
    error_set(document->err, kind, "%s at %s: %s", keyword, place.data, reason);
    buffer_free(&place);
    return false;
}

static char *decode_percents(struct work *work, struct span text)
{
    const char *at = arena_copy(&work->arena, text).data;
    char *decoded = arena_allocate(&work->arena, text.size + 1, 1);
    for (char *out = decoded; *at; at++) {
        const bool is_encoded = at[0] == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2]);
        *out++ = (char)(is_encoded ? strtol((char[]){at[1], at[2], '\0'}, NULL, 16) : *at);
        if (is_encoded) at += 2;
    }
    return decoded;
}

static void decode_tildes(char *step)
{
    for (const char *at = step; (*step = *at) != '\0'; at++, step++)
        if (at[0] == '~' && (at[1] == '0' || at[1] == '1')) *step = *++at == '0' ? '~' : '/';
}

static struct json_object *step_into(struct json_object *json, const char *step)
{
    if (!json_object_is_type(json, json_type_array)) return json_member(json, step);
    if (*step == '\0' || step[strspn(step, "0123456789")] != '\0') return NULL;
    return json_object_array_get_idx(json, strtoul(step, NULL, 10));
}

struct node *node_resolve(struct document *document, const struct node *node, struct span reference)
{
    if (!span_is(reference, "#") && !span_starts_with(reference, span_of("#/"))) {
        node_refuse(document, node, "$ref", ERROR_UNSUPPORTED,
                    "only \"#\" and pointers that begin with \"#/\" can be enforced");
        return NULL;
    }
    if (node->is_under_id) {
        node_refuse(document, node, "$ref", ERROR_UNSUPPORTED, "cannot be enforced within a nested $id");
        return NULL;
    }
    struct node *target = document->root;
    char *rest = decode_percents(document->terms->work, reference);
    for (strsep(&rest, "/"); rest;) {
        char *step = strsep(&rest, "/");
        decode_tildes(step);
        struct json_object *json = step_into(target->json, step);
        if (!json) {
            node_refuse(document, node, "$ref", ERROR_INVALID, "points to nothing");
            return NULL;
        }
        target = node_at(document, json, target, NULL, step);
    }
    return target;
}
