#include "worker/peft/pairs.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>

#include "common/log.h"
#include "worker/model/stored_check.h"
#include "worker/peft/base_copy.h"
#include "worker/peft/saved_name.h"

struct half {
    struct saved_name name;
    const struct stored_tensor *tensor;
};

struct pairing {
    struct peft_config *config;
    const struct module_index *index;
};

static const char untargeted[] =
    "PEFT would not apply it, as the configuration's target_modules, target_parameters, exclude_modules or "
    "layers_to_transform leave it out";

/* ---- One pair */

static const char *key_of(const struct pairing *pairing, const struct saved_name *name, const char *parameter)
{
    return arena_format(pairing->index->arena, "%s.%s", name->key, parameter);
}

/* PEFT wraps fused experts once for each targeted stack, gate_up_proj first, so only the depth tells which
 * one a tensor is for. prime-rl targets their module instead, and means both. NULL if there is none. */
static const char *stack_at_depth(const struct pairing *pairing, const struct saved_name *name)
{
    const char *const outermost_first[] = {"down_proj", "gate_up_proj"}, *targeted[2];
    uint32_t count = 0;
    for (size_t i = 0; i < 2; i++)
        if (peft_config_targets_parameter(pairing->config, key_of(pairing, name, outermost_first[i])))
            targeted[count++] = outermost_first[i];
    if (count) return name->depth < count ? targeted[name->depth] : NULL;
    return name->depth < 2 && peft_config_targets_module(pairing->config, name->key)
               ? outermost_first[name->depth]
               : NULL;
}

static bool locate_stack(const struct pairing *pairing, const struct saved_name *name, const char **parameter,
                         const char **key, struct error *err)
{
    if (peft_config_targets_parameter(pairing->config, key_of(pairing, name, "gate_up_proj_bias")) ||
        peft_config_targets_parameter(pairing->config, key_of(pairing, name, "down_proj_bias")))
        return error_set(err, ERROR_UNSUPPORTED, "target_parameters: an adapter on a bias is not supported");
    *parameter = stack_at_depth(pairing, name);
    if (!*parameter) return error_set(err, ERROR_INVALID, "%s", untargeted);
    *key = key_of(pairing, name, *parameter);
    return true;
}

/* prime-rl targets single experts by the module that holds them. */
static bool targets_its_block(const struct pairing *pairing, const char *key)
{
    const char *block = strstr(key, ".experts.");
    return block &&
           peft_config_targets_module(
               pairing->config, arena_format(pairing->index->arena, "%.*s.experts", (int)(block - key), key));
}

static bool locate_matrix(const struct pairing *pairing, const struct saved_name *name, const char **key,
                          struct error *err)
{
    *key = key_of(pairing, name, "weight");
    if (name->depth) return error_set(err, ERROR_UNSUPPORTED, "an adapter within another is not supported");
    if (peft_config_targets_parameter(pairing->config, *key))
        return !pairing->index->model->spec->names.mlp.transposed ||
               error_set(err, ERROR_UNSUPPORTED,
                         "target_parameters: not supported on Conv1D; use target_modules");
    *key = name->key;
    return peft_config_targets_module(pairing->config, *key) || targets_its_block(pairing, *key) ||
           error_set(err, ERROR_INVALID, "%s", untargeted);
}

/* Finds the pair's module, and the key by which the configuration knows it. */
static bool locate(const struct pairing *pairing, const struct saved_name *name, struct found_module *found,
                   const char **key, struct error *err)
{
    const bool is_fused = fnmatch("*.experts", name->module, 0) == 0;
    const char *parameter = "weight";
    if (is_fused && !locate_stack(pairing, name, &parameter, key, err)) return false;
    if (!modules_find(pairing->index, name->module, parameter, found))
        return error_set(
            err, ERROR_INVALID,
            "the model has no such matrix that an adapter can change; is it the adapter's base?");
    return is_fused || locate_matrix(pairing, name, key, err);
}

static bool check_factor(const struct stored_tensor *tensor, const char *which, uint64_t rows,
                         uint64_t columns, struct peft_scaling scaling, struct error *err)
{
    if (!tensor->usable)
        return error_set(err, ERROR_UNSUPPORTED,
                         "%s: dtype: %.40s is not supported, only BF16, F16, F32 and F64", which,
                         tensor->type_name);
    if (stored_has_shape(tensor, (const uint64_t[]){rows, columns}, 2)) return true;
    if (tensor->dimensions != 2 || tensor->bytes == 0)
        return error_set(
            err, ERROR_INVALID,
            "%s: its shape is not a matrix's; gather the weights of FSDP or ZeRO before saving them", which);
    return error_set(
        err, ERROR_INVALID,
        "%s: its shape is [%" PRIu64 ", %" PRIu64 "], but the model and a rank of %u, from %s, make "
        "it [%" PRIu64 ", %" PRIu64 "]",
        which, tensor->shape[0], tensor->shape[1], scaling.rank, scaling.rank_setting, rows, columns);
}

static bool check_pair(const struct pairing *pairing, const struct saved_name *name, struct factor_pair *pair,
                       struct error *err)
{
    const char *key = NULL;
    if (!locate(pairing, name, &pair->module, &key, err)) return false;
    const struct peft_scaling scaling = peft_config_scaling(pairing->config, key);
    const uint32_t most = pairing->index->model->max_rank;
    if (scaling.rank > most)
        return error_set(err, ERROR_UNSUPPORTED, "%s: a rank of %u, but --max-lora-rank is %u",
                         scaling.rank_setting, scaling.rank, most);
    pair->rank = scaling.rank;
    pair->scale = scaling.scale;
    pair->is_scaled_otherwise_if_fused =
        pair->module.is_one_expert && (scaling.is_stabilised || scaling.has_own_alpha);
    const struct lora_target *target = pair->module.targets[0];
    const uint64_t packed = (uint64_t)pair->rank * pair->module.expert_count,
                   outputs = (uint64_t)target->outputs * pair->module.target_count;
    return check_factor(pair->a, "lora_A", packed, target->inputs, scaling, err) &&
           check_factor(pair->b, "lora_B", outputs, packed, scaling, err);
}

/* ---- The file */

static int compare_modules(const struct half *a, const struct half *b)
{
    const int order = strcmp(a->name.key, b->name.key);
    return order ? order : (int)a->name.depth - (int)b->name.depth;
}

static int compare_halves(const void *left, const void *right)
{
    const struct half *a = left, *b = right;
    const int order = compare_modules(a, b);
    return order ? order : (int)a->name.role - (int)b->name.role;
}

/* Keeps the factors that text passes through, sorted so that each A comes before its B. */
static bool list_halves(const struct shard *file, const struct module_index *index, struct half *halves,
                        size_t *count, struct error *err)
{
    for (size_t i = 0; i < file->header.count; i++) {
        struct half half = {.tensor = &file->header.tensors[i]};
        const struct saved_name *name = &half.name;
        if (!saved_name_parse(half.tensor->name, index->arena, &half.name, err) ||
            (name->role == SAVED_WEIGHT &&
             !base_copy_check(index->model, name->module, (struct stored_matrix){file, half.tensor}, err)))
            return error_prefix(err, "%.150s", half.tensor->name);
        if ((name->role == SAVED_A || name->role == SAVED_B) && !modules_is_spare(index, name->module))
            halves[(*count)++] = half;
    }
    qsort(halves, *count, sizeof *halves, compare_halves);
    return true;
}

static bool check_halves(const struct half *halves, size_t count, struct error *err)
{
    for (size_t i = 1; i < count; i++)
        if (compare_halves(&halves[i - 1], &halves[i]) == 0)
            return error_set(err, ERROR_INVALID, "%.150s: also stored as %.150s; save one adapter alone",
                             halves[i - 1].tensor->name, halves[i].tensor->name);
    for (size_t i = 0; i < count; i += 2)
        if (i + 1 == count || compare_modules(&halves[i], &halves[i + 1]) != 0)
            return error_set(err, ERROR_INVALID, "%.150s: its lora_%c is missing", halves[i].tensor->name,
                             halves[i].name.role == SAVED_A ? 'B' : 'A');
    return count > 0 || error_set(err, ERROR_INVALID, "holds no lora_A and lora_B for the text model");
}

/* The trainer's scale counts, since its logprobs are the ones to match. */
static void warn_of_fusing(const struct shard *file, struct factor_pairs pairs)
{
    size_t i = 0;
    while (i < pairs.count && !pairs.items[i].is_scaled_otherwise_if_fused) i++;
    if (i < pairs.count)
        log_warning(
            "%s: single experts keep the scale that use_rslora and alpha_pattern gave them in training. "
            "With transformers 5, PEFT fuses them as it loads them, and may scale them otherwise",
            file->path);
}

static bool make_pairs(const struct shard *file, const struct pairing *pairing, struct factor_pairs *pairs,
                       struct error *err)
{
    struct arena *arena = pairing->index->arena;
    struct half *halves = ARENA_ARRAY(arena, struct half, file->header.count);
    size_t count = 0;
    if (!list_halves(file, pairing->index, halves, &count, err) || !check_halves(halves, count, err))
        return false;
    *pairs = (struct factor_pairs){ARENA_ARRAY(arena, struct factor_pair, count / 2), count / 2};
    for (size_t i = 0; i < pairs->count; i++) {
        const struct half *a = &halves[2 * i];
        pairs->items[i] = (struct factor_pair){.a = a->tensor, .b = a[1].tensor};
        if (!check_pair(pairing, &a->name, &pairs->items[i], err))
            return error_prefix(err, "%.150s", a->name.key);
    }
    warn_of_fusing(file, *pairs);
    return true;
}

bool pairs_find(const struct shard *file, struct peft_config *config, const struct module_index *index,
                struct factor_pairs *pairs, struct error *err)
{
    const bool ok =
        make_pairs(file, &(struct pairing){config, index}, pairs, err) || error_prefix(err, "%s", file->path);
    return peft_config_check(config, err) && ok;
}
