#include "worker/model/overlay.h"

#include "worker/model/unused.h"

struct overlay {
    struct catalog *catalog;
    const struct model_spec *spec;
    const char *embedding_name, *head_name; /* NULL unless they are tied. */
    const struct catalog_item *twin;
};

static bool is_named(const struct overlay *overlay, const struct catalog_item *item, const char *name)
{
    const struct catalog alone = {.items = (struct catalog_item *)item, .count = 1};
    return name && catalog_find(&alone, overlay->spec->names.prefix, name);
}

/* The item that is to be replaced, or NULL. */
static struct catalog_item *find_place(const struct overlay *overlay, const struct catalog_item *item)
{
    const bool is_tied =
        is_named(overlay, item, overlay->embedding_name) || is_named(overlay, item, overlay->head_name);
    const struct catalog_item *place = catalog_find(overlay->catalog, overlay->spec->names.prefix,
                                                    is_tied ? overlay->embedding_name : item->name);
    if (!place && is_tied)
        place = catalog_find(overlay->catalog, overlay->spec->names.prefix, overlay->head_name);
    return (struct catalog_item *)place;
}

/* A short stack does not say which experts it holds. It may be any rank's shard. */
static bool check_stack(const struct overlay *overlay, const struct catalog_item *item, struct error *err)
{
    const struct stored_tensor *stack = item->aliased;
    if (!stack || stack == item->stored) return true;
    const uint32_t count = (uint32_t)stack->shape[0];
    return !catalog_find_for_expert(overlay->catalog, overlay->spec->names.prefix, item->name, count) ||
           error_set(err, ERROR_INVALID,
                     "%s: %.200s: holds %u experts, but the served model has more; send all of them",
                     item->shard->path, stack->name, count);
}

static bool lay_item(struct overlay *overlay, const struct catalog_item *item, struct error *err)
{
    if (!check_stack(overlay, item, err)) return false;
    struct catalog_item *place = find_place(overlay, item);
    if (!place)
        return unused_is_harmless(overlay->catalog, item->name, overlay->spec) ||
               error_set(err, ERROR_INVALID, "%s: %.200s: the served model has no such tensor",
                         item->shard->path, item->stored->name);
    if (item->shard->origin == SHARD_UPLOADED && place->shard == item->shard) {
        if (!overlay->twin && is_named(overlay, item, overlay->head_name)) {
            overlay->twin = item;
            return true;
        }
        return error_set(err, ERROR_INVALID, "%s: %.150s: also sent as %.150s; keep one of the two",
                         item->shard->path, place->stored->name, item->stored->name);
    }
    const char *name = place->name;
    *place = *item;
    place->name = name;
    return true;
}

static bool lay_shard(struct overlay *overlay, const struct catalog *sent, struct error *err)
{
    /* A tied head that was sent with its embedding must find that in place. */
    for (int heads = 0; heads < 2; heads++)
        for (const struct catalog_item *item = sent->items; item < sent->items + sent->count; item++) {
            const bool waits =
                item->shard->origin == SHARD_UPLOADED && is_named(overlay, item, overlay->head_name);
            if (waits == heads && !lay_item(overlay, item, err)) return false;
        }
    return true;
}

bool overlay_apply(struct catalog *catalog, struct shards *shards, const struct model_spec *spec,
                   const struct catalog_item **twin, struct error *err)
{
    const struct tensor_names *names = &spec->names;
    struct overlay overlay = {.catalog = catalog, .spec = spec};
    if (spec->tied_head) {
        overlay.embedding_name = arena_format(&shards->arena, "%s%s.weight", names->prefix, names->embedding);
        overlay.head_name = arena_format(&shards->arena, "%s.weight", names->head);
    }
    for (size_t i = shards->count - shards->overlay_count; i < shards->count; i++) {
        struct catalog sent = {0};
        if (!catalog_list_in_order(&sent, shards, i, i + 1, names->aliases, err) ||
            !lay_shard(&overlay, &sent, err))
            return false;
    }
    if (twin) *twin = overlay.twin;
    return true;
}
