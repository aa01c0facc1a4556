#include "worker/peft/base_copy.h"

#include "common/memory.h"
#include "common/numbers.h"
#include "kernels/math/formats.h"
#include "worker/model/overlay.h"
#include "worker/model/stored_check.h"

enum { PIECE_NUMBERS = 4096 };

/* A trainer may have loaded the base in a narrower type, and saved that in any. */
static bool is_copy_of(float copy, float base)
{
    return copy == base || copy == bf16_to_float(bf16_from_float(base)) ||
           copy == f16_to_float(f16_from_float(base));
}

static bool has_same_numbers(struct stored_matrix copy, struct stored_matrix base)
{
    struct float_reader reader = {0};
    struct error ignored;
    const size_t total = copy.tensor->shape[0] * copy.tensor->shape[1];
    bool same = true;
    for (size_t first = 0; same && first < total; first += PIECE_NUMBERS) {
        float copied[PIECE_NUMBERS], original[PIECE_NUMBERS];
        const size_t count = MIN(total - first, (size_t)PIECE_NUMBERS);
        same = floats_read(&reader, copy, first, count, copied, &ignored) &&
               floats_read(&reader, base, first, count, original, &ignored);
        if (!same || memcmp(copied, original, count * sizeof *copied) == 0) continue;
        for (size_t i = 0; i < count; i++) same &= is_copy_of(copied[i], original[i]);
    }
    float_reader_free(&reader);
    return same;
}

static bool folder_has(const char *folder, const struct model_spec *spec, const char *name,
                       struct stored_matrix copy)
{
    struct shards *shards = NEW(struct shards);
    struct catalog catalog = {0};
    struct error ignored = {0};
    const struct catalog_item *item = shards_open(shards, folder, &ignored) &&
                                              catalog_list(&catalog, shards, spec->names.aliases, &ignored) &&
                                              overlay_apply(&catalog, shards, spec, NULL, &ignored)
                                          ? catalog_find(&catalog, spec->names.prefix, name)
                                          : NULL;
    const bool same = item && item->stored->usable && stored_has_shape(item->stored, copy.tensor->shape, 2) &&
                      has_same_numbers(copy, (struct stored_matrix){item->shard, item->stored});
    shards_close(shards);
    free(shards);
    return same;
}

static bool is_named(const char *module, const char *prefix, const char *name)
{
    if (span_starts_with(span_of(module), span_of(prefix))) module += strlen(prefix);
    return name && strcmp(module, name) == 0;
}

bool base_copy_check(const struct peft_model *model, const char *module, struct stored_matrix copy,
                     struct error *err)
{
    const struct tensor_names *names = &model->spec->names;
    const bool is_head = is_named(module, names->prefix, names->head);
    if (!is_head && !is_named(module, names->prefix, names->embedding))
        return error_set(err, ERROR_UNSUPPORTED,
                         "a module's own weight, as modules_to_save would save it, is not supported");
    char *name = is_head && !model->spec->tied_head
                     ? string_format("%s.weight", names->head)
                     : string_format("%s%s.weight", names->prefix, names->embedding);
    bool same = model->passed_before;
    for (size_t i = 0; !same && i < COUNT_OF(model->base_folders); i++)
        same = model->base_folders[i] && copy.tensor->usable && copy.tensor->dimensions == 2 &&
               folder_has(model->base_folders[i], model->spec, name, copy);
    free(name);
    return same ||
           error_set(err, ERROR_UNSUPPORTED,
                     "would replace the model's own weight, and is not the same as that in its "
                     "folder; unless it was trained or resized, save with save_embedding_layers=False");
}
