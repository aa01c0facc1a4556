#include "worker/model/catalog.h"

#include "common/buffer.h"
#include "common/memory.h"
#include "common/numbers.h"

static const char *const wrappers[] = {
    "_orig_mod.",                  /* torch.compile */
    "module.",                     /* DDP and DeepSpeed */
    "_fsdp_wrapped_module.",       /* FSDP */
    "_fpw_module.",                /* Its first versions */
    "_checkpoint_wrapped_module.", /* Activation checkpointing */
    "_forward_module.",            /* Lightning */
    "pretrained_model.",           /* TRL's value head */
};

static const char peft_wrapper[] = "base_model.model.";

/* The size of the wrapper that `name` begins with, or 0. */
static size_t wrapper_bytes(const struct catalog *catalog, struct span name)
{
    for (size_t i = 0; i < COUNT_OF(wrappers); i++)
        if (span_starts_with(name, span_of(wrappers[i]))) return strlen(wrappers[i]);
    /* Beside an adapter's tensors, those of PEFT's base model are not the whole model. */
    return !catalog->adapter_tensor && span_starts_with(name, span_of(peft_wrapper)) ? strlen(peft_wrapper)
                                                                                     : 0;
}

static const char *unwrap(const struct catalog *catalog, const char *name, struct arena *arena)
{
    struct buffer bare = {0};
    for (struct span rest = span_of(name); rest.size > 0;) {
        size_t bytes = wrapper_bytes(catalog, rest);
        if (bytes == 0) {
            bytes = MIN(strcspn(rest.data, ".") + 1, rest.size);
            buffer_append(&bare, (struct span){rest.data, bytes});
        }
        rest = span_from(rest, bytes);
    }
    if (bare.size != strlen(name)) name = arena_copy(arena, buffer_span(&bare)).data;
    buffer_free(&bare);
    return name;
}

static bool is_wrapped(const struct catalog_item *item)
{
    return item->name != item->stored->name;
}

static int compare_names(const void *left, const void *right)
{
    return strcmp(((const struct catalog_item *)left)->name, ((const struct catalog_item *)right)->name);
}

static int compare_items(const void *left, const void *right)
{
    const int order = compare_names(left, right);
    return order ? order : is_wrapped(left) - is_wrapped(right);
}

/* A tensor with the very name wins over one in a wrapper, which transformers would not see. */
static bool drop_twins(struct catalog *catalog, struct error *err)
{
    size_t count = 0;
    for (const struct catalog_item *item = catalog->items; item < catalog->items + catalog->count; item++) {
        const struct catalog_item *last = count ? &catalog->items[count - 1] : NULL;
        if (!last || compare_names(last, item) != 0)
            catalog->items[count++] = *item;
        else if (is_wrapped(last) == is_wrapped(item))
            return error_set(err, ERROR_INVALID, "%s: %.200s: also in %s; the shards are not of one model",
                             item->shard->path, item->name, last->shard->path);
    }
    catalog->count = count;
    return true;
}

bool catalog_list(struct catalog *catalog, struct shards *shards, struct error *err)
{
    const struct shard *end = shards->items + shards->count;
    size_t capacity = 0;
    for (const struct shard *shard = shards->items; shard < end; shard++) capacity += shard->header.count;
    struct catalog_item *items = catalog->items = ARENA_ARRAY(&shards->arena, struct catalog_item, capacity);
    for (const struct shard *shard = shards->items; shard < end; shard++)
        for (size_t i = 0; i < shard->header.count; i++) {
            const struct stored_tensor *stored = &shard->header.tensors[i];
            items[catalog->count++] = (struct catalog_item){.stored = stored, .shard = shard};
            if (strstr(stored->name, ".lora_")) catalog->adapter_tensor = stored->name;
        }
    for (size_t i = 0; i < catalog->count; i++)
        items[i].name = unwrap(catalog, items[i].stored->name, &shards->arena);
    qsort(items, catalog->count, sizeof *items, compare_items);
    return drop_twins(catalog, err);
}

static const struct catalog_item *item_named(const struct catalog *catalog, const char *start,
                                             const char *rest)
{
    char *name = string_format("%s%s", start, rest);
    const struct catalog_item key = {.name = name};
    const struct catalog_item *item =
        bsearch(&key, catalog->items, catalog->count, sizeof key, compare_names);
    free(name);
    return item;
}

const struct catalog_item *catalog_find(const struct catalog *catalog, const char *prefix, const char *name)
{
    static const char first_layer[] = "layers.0.";
    const struct catalog_item *item = item_named(catalog, "", name);
    if (!item && span_starts_with(span_of(name), span_of(prefix)))
        item = item_named(catalog, "", name + strlen(prefix));
    if (!item) item = item_named(catalog, prefix, name);
    /* EAGLE-3's authors have another name for its only layer. */
    if (!item && span_starts_with(span_of(name), span_of(first_layer)))
        item = item_named(catalog, "midlayer.", name + strlen(first_layer));
    return item;
}

bool catalog_is_derived(const struct catalog_item *item)
{
    return strstr(item->name, "rotary_emb.") || strstr(item->name, ".attn.bias") ||
           strstr(item->name, ".attn.masked_bias");
}
