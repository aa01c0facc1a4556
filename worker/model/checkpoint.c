#include "worker/model/checkpoint.h"

#include <xxhash.h>

#include "common/check.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "common/progress.h"
#include "worker/model/cast.h"
#include "worker/model/catalog.h"
#include "worker/model/overlay.h"
#include "worker/model/quantized/unpack.h"
#include "worker/model/served_types.h"
#include "worker/model/stored_check.h"
#include "worker/model/strided.h"
#include "worker/model/unused.h"

enum { SCAN_BYTES = 1 << 20 };

struct entry {
    const struct stored_tensor *stored;
    const struct shard *shard;
    bool found;
    enum number_type type; /* As it is served, unless it is `raw`. */
    bool raw;              /* It belongs to a quantised module, so it is read and hashed as it is stored. */
    struct coded_weights codes; /* For a module's codes, once they have been found. */
    XXH3_state_t *hash;         /* NULL unless this rank hashes it. */
    uint64_t hashed_bytes;
};

struct checkpoint {
    struct tensor_source source;
    struct shards shards;
    struct catalog catalog;
    struct strided_reader strided;
    struct entry *entries; /* For each item of the catalog. */
    size_t count;
    const struct model_spec *spec; /* A copy. NULL for an EAGLE head. */
    const char *prefix;
    char *embedding_name, *head_name; /* NULL for an EAGLE head. */
    bool tied_head;
    struct quantization quantization;
    struct unpacker unpacker;
    struct checkpoint_options options;
    struct served_types types;
    uint32_t found_count;
    uint64_t rounded_values;
    void *uncast; /* Room for SCAN_BYTES. */
    char *scan;   /* Room for two pieces of SCAN_BYTES. */
};

/* ---- Names */

static struct entry fresh_entry(const struct catalog_item *item)
{
    return (struct entry){.stored = item->stored, .shard = item->shard, .type = item->stored->type};
}

static bool list_entries(struct checkpoint *checkpoint, const char *folder, struct error *err)
{
    const struct tensor_alias *aliases = checkpoint->spec ? checkpoint->spec->names.aliases : NULL;
    const struct catalog *catalog = &checkpoint->catalog;
    if (!shards_open(&checkpoint->shards, folder, err) ||
        !catalog_list(&checkpoint->catalog, &checkpoint->shards, aliases, err))
        return false;
    checkpoint->entries = NEW_ARRAY(struct entry, catalog->count);
    for (const struct catalog_item *item = catalog->items; item < catalog->items + catalog->count; item++)
        checkpoint->entries[checkpoint->count++] = fresh_entry(item);
    return true;
}

static struct entry *look_up(const struct checkpoint *checkpoint, const char *name)
{
    const struct catalog *catalog = &checkpoint->catalog;
    const struct catalog_item *item = catalog_find(catalog, checkpoint->prefix, name);
    /* Of two tied tensors, the safetensors library may keep either. */
    if (!item && checkpoint->tied_head && strcmp(name, checkpoint->embedding_name) == 0)
        item = catalog_find(catalog, checkpoint->prefix, checkpoint->head_name);
    return item ? &checkpoint->entries[item - catalog->items] : NULL;
}

static struct entry *entry_of(const struct checkpoint *checkpoint, const struct catalog_item *item)
{
    return &checkpoint->entries[item - checkpoint->catalog.items];
}

static struct module_search search_of(const struct checkpoint *checkpoint)
{
    return (struct module_search){&checkpoint->catalog, checkpoint->prefix, &checkpoint->quantization};
}

bool checkpoint_has(const struct checkpoint *checkpoint, const char *name)
{
    return look_up(checkpoint, name) != NULL;
}

bool checkpoint_has_matrix(const struct checkpoint *checkpoint, const char *module)
{
    const struct module_search search = search_of(checkpoint);
    return module_exists(&search, module);
}

bool checkpoint_has_codes(const struct checkpoint *checkpoint, const char *module)
{
    const struct module_search search = search_of(checkpoint);
    return module_codes(&search, module) != NULL;
}

/* ---- Reading and hashing */

static uint64_t served_bytes(const struct entry *entry)
{
    if (entry->raw) return entry->stored->bytes;
    return entry->stored->bytes / stored_number_bytes(entry->stored) * number_bytes(entry->type);
}

static bool read_stored(struct checkpoint *checkpoint, const struct entry *entry, uint64_t offset_bytes,
                        size_t bytes, void *to, struct error *err)
{
    CHECK(offset_bytes + bytes <= entry->stored->bytes);
    if (entry->stored->strided)
        return strided_read(&checkpoint->strided, entry->shard, entry->stored, offset_bytes, bytes, to, err);
    if (!shard_read(entry->shard, entry->stored->offset_bytes + offset_bytes, bytes, to, err)) return false;
    progress_note();
    return true;
}

/* Reads the numbers for `cast` from number `first` on, a piece at a time. */
static bool read_and_cast(struct checkpoint *checkpoint, const struct entry *entry, uint64_t first,
                          struct cast_args cast, struct error *err)
{
    const size_t stored_bytes = stored_number_bytes(entry->stored);
    const bool stays = !entry->stored->doubles && entry->stored->type == entry->type;
    const bool rounds_later = cast.rounded && cast.then_bf16 && entry->type != NUMBER_BF16;
    for (const uint64_t end = first + cast.count; first < end; first += cast.count) {
        void *from = stays ? cast.to : checkpoint->uncast;
        cast.from = from;
        cast.count = MIN(end - first, SCAN_BYTES / stored_bytes);
        if (!read_stored(checkpoint, entry, first * stored_bytes, cast.count * stored_bytes, from, err))
            return false;
        if ((!stays || rounds_later) && !cast_numbers(&cast, err))
            return error_prefix(err, "%s: %.200s", entry->shard->path, entry->stored->name);
        cast.to = (char *)cast.to + cast.count * number_bytes(entry->type);
    }
    return true;
}

/* Reads bytes of the tensor as it is served. */
static bool read_entry(struct checkpoint *checkpoint, struct entry *entry, uint64_t offset_bytes,
                       size_t bytes, void *to, struct error *err)
{
    /* Most tensors are read once from start to end, which hashes them on the way. Each value is hashed once
     * among all ranks, so that is also where it is counted. */
    const bool hashes = entry->hash && offset_bytes == entry->hashed_bytes;
    const struct cast_args cast = {
        .stored = entry->stored,
        .to = to,
        .type = entry->type,
        .count = bytes / number_bytes(entry->type),
        .rounded = hashes && checkpoint->options.counts_rounding ? &checkpoint->rounded_values : NULL,
        .then_bf16 = checkpoint->options.bf16_matrices && entry->stored->dimensions == 2};
    if (!(entry->raw ? read_stored(checkpoint, entry, offset_bytes, bytes, to, err)
                     : read_and_cast(checkpoint, entry, offset_bytes / number_bytes(entry->type), cast, err)))
        return false;
    if (hashes) {
        XXH3_128bits_update(entry->hash, to, bytes);
        entry->hashed_bytes += bytes;
    }
    return true;
}

static bool read_tensor(struct tensor_source *source, const struct tensor *tensor, size_t offset_bytes,
                        size_t bytes, void *to, struct error *err)
{
    return read_entry((struct checkpoint *)source, tensor->handle, offset_bytes, bytes, to, err);
}

/* Marks it as found. `label` says what its bytes mean, and is freed. */
static void adopt(struct checkpoint *checkpoint, struct entry *entry, char *label)
{
    const struct checkpoint_options *options = &checkpoint->options;
    entry->found = true;
    /* Every rank finds the same tensors in the same order, so they can take turns. */
    if (options->ranks && checkpoint->found_count++ % options->ranks == options->rank) {
        entry->hash = XXH3_createState();
        CHECK(entry->hash);
        XXH3_128bits_reset(entry->hash);
        XXH3_128bits_update(entry->hash, label, strlen(label) + 1);
    }
    free(label);
}

/* AutoGPTQ gives every module a bias, which is all zeros where the model has none. */
static bool is_idle_bias(struct checkpoint *checkpoint, const struct catalog_item *item)
{
    const struct stored_tensor *stored = item->stored;
    const char *suffix = strrchr(item->name, '.');
    struct error ignored;
    return checkpoint->quantization.method && suffix && strcmp(suffix, ".bias") == 0 && stored->usable &&
           !stored->strided && stored->bytes <= SCAN_BYTES &&
           read_stored(checkpoint, entry_of(checkpoint, item), 0, stored->bytes, checkpoint->scan,
                       &ignored) &&
           (stored->bytes == 0 || (checkpoint->scan[0] == 0 &&
                                   memcmp(checkpoint->scan, checkpoint->scan + 1, stored->bytes - 1) == 0));
}

static bool check_unused(struct checkpoint *checkpoint, struct error *err)
{
    const struct entry *head = look_up(checkpoint, checkpoint->head_name);
    struct unused_tally tally = {0};
    for (size_t i = 0; i < checkpoint->count; i++) {
        const struct entry *entry = &checkpoint->entries[i];
        const struct catalog_item *item = &checkpoint->catalog.items[i];
        if (!entry->found && entry != head && !is_idle_bias(checkpoint, item))
            unused_count(&tally, &checkpoint->catalog, item, checkpoint->spec);
    }
    return unused_judge(&tally, checkpoint->shards.listing, checkpoint->spec, checkpoint->options.rank == 0,
                        err);
}

bool checkpoint_hash(struct checkpoint *checkpoint, struct weights_hash *hash, struct error *err)
{
    *hash = (struct weights_hash){0};
    if (!check_unused(checkpoint, err)) return false;
    for (size_t i = 0; i < checkpoint->count; i++) {
        struct entry *entry = &checkpoint->entries[i];
        if (!entry->hash) continue;
        while (entry->hashed_bytes < served_bytes(entry)) {
            const size_t bytes = MIN(served_bytes(entry) - entry->hashed_bytes, (uint64_t)SCAN_BYTES);
            if (!read_entry(checkpoint, entry, entry->hashed_bytes, bytes, checkpoint->scan, err))
                return false;
        }
        const XXH128_hash_t digest = XXH3_128bits_digest(entry->hash);
        hash->low += digest.low64;
        hash->high += digest.high64;
    }
    return true;
}

bool checkpoint_hash_stored(struct checkpoint *checkpoint, struct weights_hash *hash, struct error *err)
{
    *hash = (struct weights_hash){0};
    for (size_t i = 0; i < checkpoint->count; i++) {
        const struct entry *entry = &checkpoint->entries[i];
        if (entry->stored->strided && !entry->found) continue; /* It may not be readable. */
        const char *name = checkpoint->catalog.items[i].name;
        XXH128_hash_t digest = XXH3_128bits(name, strlen(name));
        for (uint64_t offset = 0; offset < entry->stored->bytes; offset += SCAN_BYTES) {
            const size_t bytes = MIN(entry->stored->bytes - offset, (uint64_t)SCAN_BYTES);
            if (!read_stored(checkpoint, entry, offset, bytes, checkpoint->scan, err)) return false;
            digest = XXH3_128bits_withSeed(checkpoint->scan, bytes, digest.low64);
        }
        hash->low += digest.low64;
        hash->high += digest.high64;
    }
    return true;
}

uint64_t checkpoint_rounded_values(const struct checkpoint *checkpoint)
{
    return checkpoint->rounded_values;
}

static uint64_t stamp_first(const struct shards *shards, size_t count)
{
    uint64_t stamp = 0;
    for (const struct shard *shard = shards->items; shard < shards->items + count; shard++)
        stamp = XXH3_64bits_withSeed(&shard->version, sizeof shard->version, stamp);
    return stamp;
}

uint64_t checkpoint_base_stamp(const struct checkpoint *checkpoint)
{
    return stamp_first(&checkpoint->shards, checkpoint->shards.count - checkpoint->shards.overlay_count);
}

bool checkpoint_check_base(const struct checkpoint *checkpoint, uint64_t base_stamp, struct error *err)
{
    return checkpoint->shards.overlay_count == 0 || checkpoint_base_stamp(checkpoint) == base_stamp ||
           error_set(err, ERROR_PRECONDITION,
                     "the files beside %s have changed since they were loaded, so a partial upload cannot "
                     "take the other tensors from them; send the whole model",
                     checkpoint->shards.items[0].path);
}

bool checkpoint_stamp(const struct checkpoint *checkpoint, uint64_t *stamp, struct error *err)
{
    *stamp = stamp_first(&checkpoint->shards, checkpoint->shards.count);
    for (size_t i = 0; i < checkpoint->shards.count; i++) {
        const struct shard *shard = &checkpoint->shards.items[i];
        if (!shard_is_unchanged(shard))
            return error_set(err, ERROR_UNAVAILABLE, "%s: changed while it was read", shard->path);
    }
    return true;
}

/* ---- Finding */

static bool explain_missing(const struct checkpoint *checkpoint, const char *name, struct error *err)
{
    if (checkpoint->catalog.adapter_tensor)
        return error_set(err, ERROR_UNSUPPORTED,
                         "%s: %.200s: PEFT adapters load apart from the weights; load it as an adapter, or "
                         "save the model after merge_and_unload()",
                         checkpoint->shards.listing, checkpoint->catalog.adapter_tensor);
    const struct stored_tensor *stack = catalog_find_stack(&checkpoint->catalog, checkpoint->prefix, name);
    if (stack)
        return error_set(err, ERROR_INVALID, "%s: %.200s: holds %ju experts, but config.json says more",
                         checkpoint->shards.listing, stack->name, (uintmax_t)stack->shape[0]);
    if (checkpoint->shards.items[0].origin == SHARD_UPLOADED)
        return error_set(err, ERROR_INVALID, "%s: %s: missing; send the whole model, or set partial",
                         checkpoint->shards.listing, name);
    const bool may_be_tied = checkpoint->head_name && strcmp(name, checkpoint->head_name) == 0;
    return error_set(err, ERROR_INVALID, "%s: %s: missing; %s", checkpoint->shards.listing, name,
                     may_be_tied
                         ? "if the embedding is the head too, set tie_word_embeddings to true in config.json"
                         : "the weights and config.json must be of one model");
}

bool checkpoint_read_integers(struct checkpoint *checkpoint, const char *name, uint32_t count, int64_t *to,
                              struct error *err)
{
    struct entry *entry = look_up(checkpoint, name);
    if (!entry) return explain_missing(checkpoint, name, err);
    const struct stored_tensor *stored = entry->stored;
    if (!stored_check_shape(stored, (struct tensor_shape){count, 0}, false, err))
        return error_prefix(err, "%s: %s", entry->shard->path, name);
    if (strcmp(stored->type_name, "I64") != 0 || stored->bytes != count * sizeof *to || stored->strided)
        return error_set(err, ERROR_INVALID, "%s: %s: must hold 64-bit integers, one after another",
                         entry->shard->path, name);
    return read_stored(checkpoint, entry, 0, stored->bytes, to, err);
}

/* As in transformers: rounding a router's bias would change which experts it picks. */
static bool stays_f32(const struct checkpoint *checkpoint, const char *name)
{
    const char *bias = checkpoint->spec ? checkpoint->spec->names.router.choice_bias : NULL;
    return bias && strstr(name, bias);
}

static bool find_tensor(struct tensor_source *source, const char *name, struct tensor *tensor,
                        struct error *err)
{
    struct checkpoint *checkpoint = (struct checkpoint *)source;
    struct entry *entry = look_up(checkpoint, name);
    if (!entry) return explain_missing(checkpoint, name, err);
    const bool by_token = checkpoint->head_name && (strcmp(name, checkpoint->head_name) == 0 ||
                                                    strcmp(name, checkpoint->embedding_name) == 0);
    if (!stored_check_weights(entry->stored, tensor, by_token, err))
        return error_prefix(err, "%s: %s", entry->shard->path, entry->stored->name);
    if (!entry->found) {
        entry->type = served_types_take(&checkpoint->types, entry->stored->type, stays_f32(checkpoint, name));
        adopt(checkpoint, entry,
              string_format("%s %s %u %u", name, safetensors_type_name(entry->type), tensor->shape.rows,
                            tensor->shape.columns));
    }
    tensor->type = entry->type;
    tensor->handle = entry;
    return true;
}

/* ---- Quantised modules */

static bool read_raw(void *context, const struct catalog_item *item, uint64_t offset_bytes, size_t bytes,
                     void *to, struct error *err)
{
    return read_entry(context, entry_of(context, item), offset_bytes, bytes, to, err);
}

/* New codes mean nothing with the old scales. */
static bool check_sent_together(const struct quantized_module *module, struct error *err)
{
    const struct stored_grid *sent = NULL, *kept = NULL;
    for (const struct stored_grid *grid = module->tensors; grid < module->tensors + MODULE_SHAPE; grid++)
        if (grid->item) *(grid->item->shard->origin == SHARD_UPLOADED ? &sent : &kept) = grid;
    return !sent || !kept ||
           grid_refuse(sent, err, "was sent without the module's %s", kept->suffix + strlen("."));
}

static bool adopt_module(struct checkpoint *checkpoint, const struct module_request *request,
                         struct coded_weights *codes, struct error *err)
{
    const struct module_search search = search_of(checkpoint);
    struct quantized_module *module = ARENA_NEW(&checkpoint->shards.arena, struct quantized_module);
    if (!module_find(&search, request, module, err) || !check_sent_together(module, err)) return false;
    for (const struct stored_grid *grid = module->tensors; grid < module->tensors + MODULE_TENSORS; grid++) {
        if (!grid->item) continue;
        struct entry *entry = entry_of(checkpoint, grid->item);
        entry->raw = true;
        if (!entry->found) adopt(checkpoint, entry, module_label(module, request->module, grid));
    }
    if (!unpack_coding(&checkpoint->unpacker, module, codes, err)) return false;
    codes->handle = module;
    return true;
}

static bool find_codes(struct tensor_source *source, const struct module_request *request,
                       struct coded_weights *codes, struct error *err)
{
    struct checkpoint *checkpoint = (struct checkpoint *)source;
    const struct module_search search = search_of(checkpoint);
    const struct catalog_item *item = module_codes(&search, request->module);
    if (!item) return module_check_plain(&search, request->module, err);
    struct entry *entry = entry_of(checkpoint, item);
    if (!entry->codes.handle && !adopt_module(checkpoint, request, &entry->codes, err)) return false;
    *codes = entry->codes;
    return true;
}

static bool read_order(struct tensor_source *source, const struct coded_weights *codes, uint32_t *order,
                       struct error *err)
{
    return unpack_order(&((struct checkpoint *)source)->unpacker, codes->handle, order, err);
}

static bool read_records(struct tensor_source *source, const struct coded_weights *codes,
                         const struct records_args *args, struct error *err)
{
    return unpack_records(&((struct checkpoint *)source)->unpacker, codes->handle, args, err);
}

void checkpoint_set_quantization(struct checkpoint *checkpoint, const struct quantization *quantization)
{
    checkpoint->quantization = *quantization;
}

/* ---- Opening */

static bool is_matrix(const struct entry *entry)
{
    return entry->stored->usable && entry->stored->dimensions == 2;
}

static bool compare_contents(struct checkpoint *checkpoint, struct entry *a, struct entry *b, bool *equal,
                             struct error *err)
{
    const uint64_t total_bytes = served_bytes(a);
    *equal = is_matrix(a) && is_matrix(b) && a->type == b->type && total_bytes == served_bytes(b);
    for (uint64_t offset = 0; *equal && offset < total_bytes; offset += SCAN_BYTES) {
        const size_t bytes = MIN(total_bytes - offset, (uint64_t)SCAN_BYTES);
        char *first = checkpoint->scan, *second = first + SCAN_BYTES;
        if (!read_entry(checkpoint, a, offset, bytes, first, err) ||
            !read_entry(checkpoint, b, offset, bytes, second, err))
            return false;
        *equal = memcmp(first, second, bytes) == 0;
    }
    return true;
}

static bool settle_head(struct checkpoint *checkpoint, struct model_spec *spec, struct error *err)
{
    struct entry *embedding = look_up(checkpoint, checkpoint->embedding_name);
    struct entry *head = look_up(checkpoint, checkpoint->head_name);
    const struct module_search search = search_of(checkpoint);
    if (module_codes(&search, spec->names.head)) spec->tied_head = false;
    if (!spec->tied_head || !head || head == embedding) return true;
    if (checkpoint->types.given) embedding->type = head->type = checkpoint->types.usual;
    if (!compare_contents(checkpoint, embedding, head, &spec->tied_head, err)) return false;
    if (!spec->tied_head && checkpoint->options.rank == 0)
        log_warning("%s: %s: differs from the embedding, so it is used in spite of tie_word_embeddings",
                    head->shard->path, checkpoint->head_name);
    return true;
}

/* Whether the head is tied has been settled by the model underneath. */
static bool lay_uploads_over(struct checkpoint *checkpoint, const struct model_spec *spec, struct error *err)
{
    const struct catalog_item *twin;
    if (checkpoint->shards.overlay_count == 0) return true;
    if (!overlay_apply(&checkpoint->catalog, &checkpoint->shards, spec, &twin, err)) return false;
    for (size_t i = 0; i < checkpoint->count; i++)
        checkpoint->entries[i] = fresh_entry(&checkpoint->catalog.items[i]);
    if (!twin) return true;
    struct entry head = fresh_entry(twin), embedding = *look_up(checkpoint, checkpoint->embedding_name);
    if (checkpoint->types.given) embedding.type = head.type = checkpoint->types.usual;
    bool equal;
    return compare_contents(checkpoint, &embedding, &head, &equal, err) &&
           (equal ||
            error_set(err, ERROR_INVALID, "%s: %.200s: differs from the embedding, to which it is tied",
                      twin->shard->path, twin->stored->name));
}

static struct checkpoint *create(const char *prefix)
{
    struct checkpoint *checkpoint = NEW(struct checkpoint);
    checkpoint->source = (struct tensor_source){.find = find_tensor,
                                                .read = read_tensor,
                                                .find_codes = find_codes,
                                                .read_order = read_order,
                                                .read_records = read_records};
    checkpoint->unpacker = (struct unpacker){.read = read_raw, .context = checkpoint};
    checkpoint->prefix = prefix;
    checkpoint->scan = NEW_ARRAY(char, 2 * (size_t)SCAN_BYTES);
    checkpoint->uncast = NEW_ARRAY(char, SCAN_BYTES);
    return checkpoint;
}

struct checkpoint *checkpoint_open(const char *folder, struct model_spec *spec,
                                   struct checkpoint_options options, struct error *err)
{
    struct checkpoint *checkpoint = create(spec->names.prefix);
    checkpoint->embedding_name = string_format("%s%s.weight", spec->names.prefix, spec->names.embedding);
    checkpoint->head_name = string_format("%s.weight", spec->names.head);
    checkpoint->spec = memory_duplicate(spec, sizeof *spec);
    checkpoint->tied_head = spec->tied_head;
    checkpoint->quantization = spec->quantization;
    checkpoint->options = options;
    if (served_types_parse(&checkpoint->types, options.types, err) && list_entries(checkpoint, folder, err) &&
        settle_head(checkpoint, spec, err) && lay_uploads_over(checkpoint, spec, err))
        return checkpoint;
    checkpoint_close(checkpoint);
    return NULL;
}

struct checkpoint *checkpoint_open_head(const char *folder, struct error *err)
{
    struct checkpoint *checkpoint = create("");
    if (list_entries(checkpoint, folder, err)) return checkpoint;
    checkpoint_close(checkpoint);
    return NULL;
}

void checkpoint_close(struct checkpoint *checkpoint)
{
    if (!checkpoint) return;
    for (size_t i = 0; i < checkpoint->count; i++) XXH3_freeState(checkpoint->entries[i].hash);
    shards_close(&checkpoint->shards);
    strided_free(&checkpoint->strided);
    unpacker_free(&checkpoint->unpacker);
    free(checkpoint->entries);
    free((void *)checkpoint->spec);
    free(checkpoint->embedding_name);
    free(checkpoint->head_name);
    free(checkpoint->scan);
    free(checkpoint->uncast);
    served_types_free(&checkpoint->types);
    free(checkpoint);
}

struct tensor_source *checkpoint_source(struct checkpoint *checkpoint)
{
    return &checkpoint->source;
}

static enum number_type embedding_type(const struct checkpoint *checkpoint)
{
    if (checkpoint->types.given) return checkpoint->types.usual;
    const struct entry *embedding = look_up(checkpoint, checkpoint->embedding_name);
    return embedding ? embedding->type : NUMBER_F32;
}

size_t checkpoint_number_bytes(const struct checkpoint *checkpoint)
{
    return number_bytes(embedding_type(checkpoint));
}

char *checkpoint_served_types(const struct checkpoint *checkpoint)
{
    return served_types_spell(&checkpoint->types, embedding_type(checkpoint));
}
