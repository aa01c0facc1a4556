#include "worker/eagle/head.h"

#include "common/memory.h"
#include "worker/model/loader.h"

static struct linear load_matrix(struct loader *loader, const struct eagle_head *head,
                                 struct weight_mapping mapping)
{
    struct linear linear = {0};
    struct matrix **weights = &linear.weights[head->precision];
    const bool low_bit = head->precision == PRECISION_LOW_BIT;
    loader_load_matrix(loader, &mapping, low_bit ? NULL : weights, low_bit ? weights : NULL);
    return linear;
}

static void load_eagle_1(struct loader *loader, struct eagle_head *head, const struct eagle_spec *spec,
                         struct eagle_target target)
{
    const uint32_t hidden = spec->model.hidden;
    const struct weight_mapping fc = whole_module("fc", hidden, 2 * hidden);
    head->fc = load_matrix(loader, head, fc);
    if (spec->fc_bias) head->fc.bias = loader_load_vector(loader, &fc, ".bias");
    if (head->precision == PRECISION_EXACT) return;

    /* The lm_head is most of what a guess reads, so low bits would gain little without it. */
    const struct tensor_names *names = &target.model->spec.names;
    char *embedding = string_format("%s%s", names->prefix, names->embedding);
    const char *module = target.model->spec.tied_head ? embedding : names->head;
    loader->source = target.source;
    head->lm_head = load_matrix(loader, head, whole_module(module, spec->model.vocabulary, hidden));
    free(embedding);
}

static void load_eagle_3(struct loader *loader, struct eagle_head *head, const struct eagle_spec *spec)
{
    const uint32_t hidden = spec->model.hidden, count = spec->draft_vocabulary;
    const struct weight_mapping hidden_norm = whole_module("layers.0.hidden_norm", hidden, 0);
    head->hidden_norm = head->model->layers[0].before_mixer;
    head->hidden_norm.weight = loader_load_vector(loader, &hidden_norm, ".weight");
    head->lm_head = load_matrix(loader, head, whole_module("lm_head", count, hidden));
    head->fc = load_matrix(loader, head, whole_module("fc", hidden, EAGLE_3_TAPS * hidden));
    if (!spec->draft_ids) return;
    uint32_t *ids = device_allocate(loader->device, count, sizeof *ids);
    device_send(loader->device, ids, spec->draft_ids, count * sizeof *ids);
    head->draft_ids = ids;
    head->draft_vocabulary = count;
}

const struct eagle_head *eagle_head_load(struct device *device, const struct eagle_spec *spec,
                                         struct tensor_source *source, struct eagle_target target,
                                         enum precision precision, struct error *err)
{
    const struct model_options options = {.context_tokens = target.model->context_tokens,
                                          .exact = precision == PRECISION_EXACT,
                                          .low_bit = precision == PRECISION_LOW_BIT,
                                          .replicated = true};
    struct eagle_head *head = ARENA_NEW(&device->arena, struct eagle_head);
    head->kind = spec->kind;
    head->precision = precision;
    head->model = model_load(device, &spec->model, source, options, err);
    if (!head->model) return NULL;
    struct loader loader = {.device = device, .source = source};
    if (spec->kind == EAGLE_1)
        load_eagle_1(&loader, head, spec, target);
    else
        load_eagle_3(&loader, head, spec);
    return loader_finish(&loader, err) ? head : NULL;
}
