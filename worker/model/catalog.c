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
    "language_model.",             /* A multimodal model */
};

enum { MAX_ITEMS = 1 << 20, MAX_ALIASED_BYTES = 512 };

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
        else if (!last->aliased != !item->aliased)
            return error_set(err, ERROR_INVALID, "%s: %.150s: also stored as %.150s; keep one of the two",
                             item->shard->path, last->stored->name, item->stored->name);
        else if (is_wrapped(last) == is_wrapped(item))
            return error_set(err, ERROR_INVALID, "%s: %.200s: also in %s; the shards are not of one model",
                             item->shard->path, item->name, last->shard->path);
    }
    catalog->count = count;
    return true;
}

/* ---- Aliases */

/* Also gives the size of what comes before the alias in the name. */
static const struct tensor_alias *find_alias(const struct tensor_alias *alias, const char *name,
                                             int *scope_bytes)
{
    if (strlen(name) > MAX_ALIASED_BYTES) return NULL;
    for (; alias && alias->stored; alias++) {
        *scope_bytes = (int)strlen(name) - (int)strlen(alias->stored);
        if (*scope_bytes > 0 && name[*scope_bytes - 1] == '.' &&
            strcmp(name + *scope_bytes, alias->stored) == 0)
            return alias;
    }
    return NULL;
}

/* One expert's entry of a stack, or one of its `parts` along its first dimension. */
static struct stored_tensor part_of(struct stored_tensor stack, uint32_t expert, uint32_t part,
                                    uint32_t parts)
{
    struct stored_tensor view = stack;
    view.dimensions--;
    memcpy(view.shape, stack.shape + 1, view.dimensions * sizeof *view.shape);
    memcpy(view.strides, stack.strides + 1, view.dimensions * sizeof *view.strides);
    view.shape[0] /= parts;
    view.bytes = stack.bytes / stack.shape[0] / parts;
    view.offset_bytes += stack.strided
                             ? (expert * stack.strides[0] + part * view.shape[0] * view.strides[0]) *
                                   stored_number_bytes(&stack)
                             : (expert * parts + part) * view.bytes;
    return view;
}

static const char *keep(struct arena *arena, char *text)
{
    const char *kept = arena_copy(arena, span_of(text)).data;
    free(text);
    return kept;
}

/* Appends the item to a list of such, under its usual name or as all that it holds. */
static bool add_item(struct buffer *items, struct catalog_item item, const struct tensor_alias *aliases,
                     struct arena *arena, struct error *err)
{
    int scope_bytes = 0;
    const struct catalog_item whole = item;
    const struct stored_tensor *stored = item.stored;
    const struct tensor_alias *alias = find_alias(aliases, item.name, &scope_bytes);
    const bool is_stack = alias && strchr(alias->names[0], '*');
    const uint32_t parts = is_stack && alias->names[1] ? 2 : 1;
    if (is_stack && (stored->dimensions < 2 || stored->bytes == 0 || stored->shape[0] > MAX_EXPERTS ||
                     stored->shape[1] % parts))
        return error_set(err, ERROR_INVALID,
                         "%s: %.200s: must be a stack of at most %d experts; if FSDP or ZeRO "
                         "sharded it, gather the weights before saving them",
                         item.shard->path, stored->name, MAX_EXPERTS);
    for (uint32_t i = 0; i < (is_stack ? stored->shape[0] * parts : 1); i++) {
        if (alias) {
            item.aliased = stored;
            char *ending = expert_tensor_name(alias->names[i % parts], i / parts, "");
            item.name = keep(arena, string_format("%.*s%s", scope_bytes, whole.name, ending));
            free(ending);
        }
        if (is_stack) {
            struct stored_tensor *view = ARENA_NEW(arena, struct stored_tensor);
            *view = part_of(*stored, i / parts, i % parts, parts);
            view->name = keep(arena, string_format("%.150s[%u]%s", stored->name, i / parts,
                                                   parts == 1 ? ""
                                                   : i % 2    ? ", second half"
                                                              : ", first half"));
            item.stored = view;
        }
        buffer_append(items, (struct span){(const char *)&item, sizeof item});
    }
    return items->size <= MAX_ITEMS * sizeof item ||
           error_set(err, ERROR_UNSUPPORTED, "%s: more than %d tensors, counting each expert's",
                     item.shard->path, MAX_ITEMS);
}

/* ---- The list */

static const char *find_adapter_tensor(const struct shards *shards)
{
    const char *found = NULL;
    for (const struct shard *shard = shards->items; shard < shards->items + shards->count; shard++)
        for (size_t i = 0; i < shard->header.count; i++)
            if (strstr(shard->header.tensors[i].name, ".lora_")) found = shard->header.tensors[i].name;
    return found;
}

bool catalog_list(struct catalog *catalog, struct shards *shards, const struct tensor_alias *aliases,
                  struct error *err)
{
    struct buffer items = {0};
    bool ok = true;
    catalog->adapter_tensor = find_adapter_tensor(shards);
    for (const struct shard *shard = shards->items; shard < shards->items + shards->count; shard++)
        for (size_t i = 0; ok && i < shard->header.count; i++) {
            const struct stored_tensor *stored = &shard->header.tensors[i];
            const struct catalog_item item = {unwrap(catalog, stored->name, &shards->arena), stored,
                                              .shard = shard};
            ok = add_item(&items, item, aliases, &shards->arena, err);
        }
    catalog->count = items.size / sizeof *catalog->items;
    catalog->items = ARENA_ARRAY(&shards->arena, struct catalog_item, catalog->count);
    if (items.size) memcpy(catalog->items, items.data, items.size);
    buffer_free(&items);
    qsort(catalog->items, catalog->count, sizeof *catalog->items, compare_items);
    return ok && drop_twins(catalog, err);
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

const struct stored_tensor *catalog_find_stack(const struct catalog *catalog, const char *prefix,
                                               const char *name)
{
    static const char experts[] = ".experts.";
    const char *number = strstr(name, experts);
    if (!number) return NULL;
    number += strlen(experts);
    char *first = string_format("%.*s0%s", (int)(number - name), name, number + strspn(number, "0123456789"));
    const struct catalog_item *item = catalog_find(catalog, prefix, first);
    free(first);
    return item ? item->aliased : NULL;
}
