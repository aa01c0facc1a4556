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

/* What follows a weight's name in those of its codes and scales. The scales of a fused expert stay whole,
 * since a block of them may span its halves. */
static const struct ending {
    const char *text;
    bool is_scale;
} endings[] = {{"", false}, {"_blocks", false}, {"_scale", true}, {"_scale_inv", true}, {"_scales", true}};

/* A name is its scope, an alias and an ending. */
struct aliased_name {
    struct span scope;
    const struct tensor_alias *alias;
    const struct ending *ending;
};

static bool drop_end(struct span *name, const char *end)
{
    if (name->size < strlen(end) || !span_is(span_from(*name, name->size - strlen(end)), end)) return false;
    name->size -= strlen(end);
    return true;
}

static bool find_alias(const struct tensor_alias *alias, struct span name, struct aliased_name *found)
{
    if (name.size > MAX_ALIASED_BYTES) return false;
    for (; alias && alias->stored; alias++)
        for (const struct ending *ending = endings; ending < endings + COUNT_OF(endings); ending++) {
            *found = (struct aliased_name){name, alias, ending};
            struct span *scope = &found->scope;
            if (drop_end(scope, ending->text) && drop_end(scope, alias->stored) && scope->size > 0 &&
                scope->data[scope->size - 1] == '.')
                return true;
        }
    return false;
}

static const char *usual_name(const struct aliased_name *name, uint32_t expert, uint32_t half,
                              struct arena *arena)
{
    char *rest = expert_tensor_name(name->alias->names[half], expert, name->ending->text);
    const char *usual = arena_format(arena, "%.*s%s", (int)name->scope.size, name->scope.data, rest);
    free(rest);
    return usual;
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

static bool append(struct buffer *items, struct catalog_item item, struct error *err)
{
    buffer_append(items, (struct span){(const char *)&item, sizeof item});
    return items->size <= MAX_ITEMS * sizeof item ||
           error_set(err, ERROR_UNSUPPORTED, "%s: more than %d tensors, counting each expert's",
                     item.shard->path, MAX_ITEMS);
}

static struct catalog_item expert_item(struct catalog_item item, const struct aliased_name *name,
                                       uint32_t expert, uint32_t half, struct arena *arena)
{
    const bool is_halved = name->alias->names[1] && !name->ending->is_scale;
    struct stored_tensor *view = ARENA_NEW(arena, struct stored_tensor);
    *view = part_of(*item.aliased, expert, is_halved ? half : 0, is_halved ? 2 : 1);
    const char *which = half ? ", second half" : ", first half";
    view->name = arena_format(arena, "%.150s[%u]%s", item.aliased->name, expert, is_halved ? which : "");
    item.name = usual_name(name, expert, half, arena);
    item.stored = view;
    item.of_both_halves = name->alias->names[1] && !is_halved;
    item.is_second_half = half == 1;
    return item;
}

static bool add_stack(struct buffer *items, struct catalog_item item, const struct aliased_name *name,
                      struct arena *arena, struct error *err)
{
    const struct stored_tensor *stack = item.aliased;
    const uint32_t halves = name->alias->names[1] ? 2 : 1;
    const bool has_entries = name->ending->is_scale ? stack->dimensions >= 1
                                                    : stack->dimensions >= 2 && stack->shape[1] % halves == 0;
    if (!has_entries || stack->bytes == 0 || stack->shape[0] > MAX_EXPERTS)
        return error_set(err, ERROR_INVALID,
                         "%s: %.200s: must be a stack of at most %d experts; if FSDP or ZeRO "
                         "sharded it, gather the weights before saving them",
                         item.shard->path, stack->name, MAX_EXPERTS);
    for (uint32_t i = 0; i < stack->shape[0] * halves; i++)
        if (!append(items, expert_item(item, name, i / halves, i % halves, arena), err)) return false;
    return true;
}

/* Appends the item to a list of such, under its usual name or as all that it holds. */
static bool add_item(struct buffer *items, struct catalog_item item, const struct tensor_alias *aliases,
                     struct arena *arena, struct error *err)
{
    struct aliased_name name;
    if (!find_alias(aliases, span_of(item.name), &name)) return append(items, item, err);
    item.aliased = item.stored;
    if (strchr(name.alias->names[0], '*')) return add_stack(items, item, &name, arena, err);
    item.name = usual_name(&name, 0, 0, arena);
    return append(items, item, err);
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

bool catalog_list_in_order(struct catalog *catalog, struct shards *shards, size_t first, size_t end,
                           const struct tensor_alias *aliases, struct error *err)
{
    struct buffer items = {0};
    bool ok = true;
    catalog->adapter_tensor = find_adapter_tensor(shards);
    for (const struct shard *shard = shards->items + first; shard < shards->items + end; shard++)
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
    return ok;
}

bool catalog_list(struct catalog *catalog, struct shards *shards, const struct tensor_alias *aliases,
                  struct error *err)
{
    if (!catalog_list_in_order(catalog, shards, 0, shards->count - shards->overlay_count, aliases, err))
        return false;
    qsort(catalog->items, catalog->count, sizeof *catalog->items, compare_items);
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

const struct catalog_item *catalog_find_for_expert(const struct catalog *catalog, const char *prefix,
                                                   const char *name, uint32_t expert)
{
    static const char experts[] = ".experts.";
    const char *number = strstr(name, experts);
    if (!number) return NULL;
    number += strlen(experts);
    char *other =
        string_format("%.*s%u%s", (int)(number - name), name, expert, number + strspn(number, "0123456789"));
    const struct catalog_item *item = catalog_find(catalog, prefix, other);
    free(other);
    return item;
}

const struct stored_tensor *catalog_find_stack(const struct catalog *catalog, const char *prefix,
                                               const char *name)
{
    const struct catalog_item *item = catalog_find_for_expert(catalog, prefix, name, 0);
    return item ? item->aliased : NULL;
}
