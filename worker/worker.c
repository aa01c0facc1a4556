#include "worker/worker.h"

#include "common/bounds.h"
#include "common/file.h"
#include "common/hosts.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "worker/agreement.h"
#include "worker/caches.h"
#include "worker/device_choice.h"
#include "worker/draft/eagle_drafter.h"
#include "worker/draft/model_drafter.h"
#include "worker/draft/self_drafter.h"
#include "worker/eagle/folder.h"
#include "worker/model/config/match.h"
#include "worker/model/folder.h"
#include "worker/sizing.h"

/* A model's files, opened before the slow work begins so that a faulty folder is refused at once. */
struct folders {
    struct checkpoint *target, *draft; /* `draft` may be NULL. */
    struct model_config draft_config;
    struct eagle_folder head;
    uint32_t context_tokens;
};

static bool open_draft_folder(struct folders *folders, const char *path, const struct model_config *target,
                              struct error *err)
{
    if (!eagle_folder_open(&folders->head, path, &target->spec, err)) return false;
    if (folders->head.checkpoint) return true;
    if (!config_read(path, target->longrope, &folders->draft_config, err)) return false;
    if (folders->draft_config.spec.classifier.labels)
        return error_set(err, ERROR_INVALID, "%s is a classifier, which cannot guess tokens", path);
    folders->draft = checkpoint_open(path, &folders->draft_config.spec, (struct checkpoint_options){0}, err);
    return folders->draft != NULL;
}

static bool check_longrope(const struct settings *settings, const struct model_spec *spec, struct error *err)
{
    bool has_longrope = false;
    for (size_t i = 0; i < MAX_ROPES; i++) has_longrope |= spec->ropes[i].kind == ROPE_LONG;
    if (settings->longrope == LONGROPE_LONG)
        return has_longrope ||
               error_set(err, ERROR_INVALID, "--longrope: long needs a model whose rope_type is longrope");
    return !has_longrope || settings->max_context <= spec->positions ||
           error_set(err, ERROR_INVALID,
                     "--max-context: %u is more than the %u tokens of the model's short factors; add "
                     "--longrope long",
                     settings->max_context, spec->positions);
}

/* Some trainers write new weights with nothing beside them. */
static bool lacks_config(const char *folder)
{
    return folder_exists(folder) && !folder_has_file(folder, "config.json");
}

static bool read_config(struct worker *worker, const struct assignment *assignment, struct error *err)
{
    const struct settings *settings = worker->settings;
    const char *folder = assignment->folder;
    /* The adapter that --adapter names may lie beside the weights. */
    return (settings->adapter || folder_check_no_adapter(folder, err)) &&
           config_read(assignment->again && lacks_config(folder) ? settings->model : folder,
                       settings->longrope, &worker->config, err);
}

static bool open_folders(struct worker *worker, const struct assignment *assignment, struct folders *folders,
                         struct error *err)
{
    const char *path = assignment->folder, *types = assignment->served_types;
    const struct settings *settings = worker->settings;
    struct model_spec *spec = &worker->config.spec;
    if (!read_config(worker, assignment, err) || !check_longrope(settings, spec, err) ||
        !split_check_ranks(spec, settings->tensor_parallel, err) ||
        !sizing_context(settings, spec, &folders->context_tokens, err))
        return false;
    spec_set_context(spec, folders->context_tokens);
    worker->config.other_eos =
        (struct special_ids){{assignment->tokenizer_eos_id}, assignment->tokenizer_eos_id < spec->vocabulary};
    const struct checkpoint_options options = {.rank = local_rank(settings),
                                               .ranks = ranks_per_host(settings),
                                               .types = *types ? types : settings_dtype(settings)};
    folders->target = checkpoint_open(path, spec, options, err);
    if (!folders->target) return false;
    if (assignment->again && !config_fits_description(&worker->config, assignment->configuration, err))
        return error_prefix(err, "%s", path);
    if (spec->classifier.labels &&
        (settings_draft_is_model(settings) || strcmp(settings->draft, "self") == 0))
        return error_set(err, ERROR_INVALID, "--draft: the model is a classifier, which generates nothing");
    if (!settings_draft_is_model(settings))
        return !settings->draft_low_bit ||
               error_set(err, ERROR_INVALID,
                         "--draft-low-bit: needs a draft model or an EAGLE head in --draft");
    return open_draft_folder(folders, settings->draft, &worker->config, err) || error_prefix(err, "--draft");
}

static bool takes_low_bit_inputs(const struct device *device, uint32_t inputs)
{
    const struct matrix_shape shape = {MATRIX_FILL_UNIT, inputs, MATRIX_FILL_UNIT, NUMBER_BF16,
                                       .format = MATRIX_DRAFT};
    struct error refusal;
    struct matrix *matrix = device->ops->matrix_create(device->backend, &shape, &refusal);
    if (matrix) device->ops->matrix_destroy(device->backend, matrix);
    return matrix != NULL;
}

static bool has_low_bit_shapes(const struct device *device, const struct model_spec *spec)
{
    bool fits = takes_low_bit_inputs(device, spec->hidden);
    for (const struct layer_spec *layer = spec->layers; fits && layer < spec->layers + spec->layer_count;
         layer++) {
        const uint32_t inputs[] = {layer->attention.heads.queries * layer->attention.heads.size,
                                   layer->delta_net.shape.value_heads * layer->delta_net.shape.value_size,
                                   layer->feed_forward.dense.width, layer->feed_forward.experts.each.width};
        for (size_t i = 0; i < COUNT_OF(inputs); i++)
            fits &= !inputs[i] || takes_low_bit_inputs(device, inputs[i]);
    }
    return fits;
}

static bool drafts_with_self(const struct worker *worker, struct resources resources)
{
    const struct device *device = worker->device;
    const struct model_spec *spec = &worker->config.spec;
    const struct span draft = span_of(worker->settings->draft);
    if (!span_is(draft, "auto")) return span_is(draft, "self");
    return !spec->classifier.labels &&
           sizing_wants_self_drafter(spec, mode_weight_bits(&worker->mode), device->ranks, resources) &&
           has_low_bit_shapes(device, spec);
}

static bool load_target(struct worker *worker, const struct folders *folders, struct error *err)
{
    struct resources resources;
    if (!caches_measure(worker, &resources, err)) return false;
    const struct model_options options = {.context_tokens = folders->context_tokens,
                                          .exact = true,
                                          .format = mode_format(&worker->mode),
                                          .low_bit = drafts_with_self(worker, resources)};
    const struct model *model =
        model_load(worker->device, &worker->config.spec, checkpoint_source(folders->target), options, err);
    if (!model || !checkpoint_hash(folders->target, &worker->weights_hash, err)) return false;
    worker->runner = model_runner_create(worker->device, model, worker->settings->max_sequences,
                                         sizing_batch_rows(worker->settings, resources), err);
    if (worker->runner && options.low_bit)
        worker->drafter =
            self_drafter_create(model_runner_decoder(worker->runner), model_runner_limits(worker->runner));
    return worker->runner != NULL;
}

static bool load_draft_model(struct worker *worker, const struct folders *folders, struct error *err)
{
    struct model_spec spec = folders->draft_config.spec;
    const uint32_t context_tokens = MIN(folders->context_tokens, spec_longest_context(&spec));
    spec_set_context(&spec, context_tokens);
    const bool low_bit = worker->settings->draft_low_bit;
    const struct model_options options = {
        .context_tokens = context_tokens, .exact = !low_bit, .low_bit = low_bit, .replicated = true};
    const struct model *model =
        model_load(worker->device, &spec, checkpoint_source(folders->draft), options, err);
    if (model)
        worker->drafter =
            model_drafter_create(worker->device, model, low_bit ? PRECISION_LOW_BIT : PRECISION_EXACT,
                                 model_runner_limits(worker->runner), err);
    return worker->drafter || error_prefix(err, "--draft");
}

static bool load_head(struct worker *worker, const struct folders *folders, struct error *err)
{
    struct decoder *decoder = model_runner_decoder(worker->runner);
    const struct eagle_target target = {decoder->model, checkpoint_source(folders->target)};
    const struct eagle_head *head =
        eagle_head_load(worker->device, &folders->head.spec, checkpoint_source(folders->head.checkpoint),
                        target, worker->settings->draft_low_bit ? PRECISION_LOW_BIT : PRECISION_EXACT, err);
    if (head) worker->drafter = eagle_drafter_create(decoder, head, model_runner_limits(worker->runner), err);
    return worker->drafter || error_prefix(err, "--draft");
}

/* A GPU rounds matrices to its operands' type as it packs them. */
static bool has_bf16_matrices(const struct device *device)
{
    return device->backend->operand_type == NUMBER_BF16;
}

static bool check_dtype(const struct worker *worker, struct error *err)
{
    const char *dtype = settings_dtype(worker->settings);
    return !dtype || strcmp(dtype, "bf16") == 0 || !has_bf16_matrices(worker->device) ||
           error_set(
               err, ERROR_UNSUPPORTED,
               "--dtype: %s is not supported on CUDA, whose weights are bf16; use bf16, or --device cpu",
               dtype);
}

static bool join_and_open_device(struct worker *worker, void *context, struct channel **remote,
                                 struct error *err)
{
    const struct settings *settings = worker->settings;
    worker->group =
        group_join(context, settings->link_dir, settings->rank, settings->tensor_parallel, remote, err);
    if (worker->group && agree_on_configuration(worker, err))
        worker->device = device_choose(settings, worker->group, err);
    return worker->device && check_dtype(worker, err);
}

static bool choose_mode(struct worker *worker, const struct folders *folders, struct error *err)
{
    const struct stored_weights stored = stored_weights_of(folders->target, &worker->config.spec);
    return mode_choose(worker->settings, worker->device->backend->shares_host_memory, stored, &worker->mode,
                       err) &&
           agree_on_arithmetic(worker, err);
}

/* A tensor is hashed by one rank of each host and loaded by all, so the hash holds only if they have read the
 * same files. */
static bool check_files(struct worker *worker, const struct folders *folders, struct error *err)
{
    const uint32_t rank = worker->settings->rank;
    uint64_t stamps[MAX_RANKS];
    if (!checkpoint_stamp(folders->target, &stamps[rank], err) ||
        !group_gather(worker->group, stamps, sizeof *stamps, err))
        return false;
    if (stamps[rank] != stamps[rank - local_rank(worker->settings)])
        return error_set(err, ERROR_UNAVAILABLE, "the model's files changed while the ranks read them");
    return agree_on_weights(worker, err) &&
           agree_on_drafter(worker, folders->draft ? folders->draft : folders->head.checkpoint, err);
}

bool worker_start(struct worker *worker, const struct settings *settings, const struct assignment *assignment,
                  void *context, struct error *err)
{
    *worker = (struct worker){.settings = settings, .adapter_mib = assignment->adapter_mib};
    struct folders folders = {0};
    const bool ok = open_folders(worker, assignment, &folders, err) &&
                    join_and_open_device(worker, context, assignment->remote, err) &&
                    choose_mode(worker, &folders, err) && load_target(worker, &folders, err) &&
                    (!folders.draft || load_draft_model(worker, &folders, err)) &&
                    (!folders.head.checkpoint || load_head(worker, &folders, err)) &&
                    check_files(worker, &folders, err) && device_connect_ranks(worker->device, err) &&
                    caches_open(worker, folders.context_tokens, assignment->again, err);
    if (ok && !assignment->again) device_log_faster_flags(worker->device, settings, &worker->mode);
    if (ok) worker->destinations = checkpoint_source(folders.target)->destinations;
    if (ok) worker->base_stamp = checkpoint_base_stamp(folders.target);
    if (ok) worker->served_types = checkpoint_served_types(folders.target);
    checkpoint_close(folders.target);
    checkpoint_close(folders.draft);
    eagle_folder_close(&folders.head);
    return ok;
}

struct checkpoint *worker_open_weights(const struct worker *worker, const char *folder, struct error *err)
{
    const struct mode *mode = &worker->mode;
    const struct checkpoint_options options = {.rank = local_rank(worker->settings),
                                               .ranks = ranks_per_host(worker->settings),
                                               .types = worker->served_types,
                                               .counts_rounding = true,
                                               .bf16_matrices = mode->quantize == QUANTIZE_NONE &&
                                                                mode->activations != CHOOSE_ACTIVATIONS_F32};
    struct model_config config = worker->config;
    if (!folder_check_no_adapter(folder, err) ||
        !(lacks_config(folder) || config_read(folder, worker->config.longrope, &config, err)))
        return NULL;
    struct checkpoint *checkpoint = checkpoint_open(folder, &config.spec, options, err);
    if (!checkpoint || config_agrees(&config, &worker->config, err)) return checkpoint;
    error_prefix(err, "%s", folder);
    checkpoint_close(checkpoint);
    return NULL;
}

void worker_stop(struct worker *worker)
{
    free(worker->served_types);
    device_destroy(worker->device);
    group_leave(worker->group);
}
