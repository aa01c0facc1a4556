/* The head's passes and the target's never overlap, so each borrows the other's activations as scratch. */
#include "worker/eagle/forward.h"

#include "common/memory.h"

/* Of an id that the head cannot guess. The sampler takes only finite logits. */
static const float ABSENT_LOGIT = -1e9F;

static uint32_t hidden_of(const struct eagle *eagle)
{
    return eagle->target->model->spec.hidden;
}

/* ---- Operations */

/* A norm that only copies hidden vectors, and so may change their format. */
static struct norm_args copying(const struct eagle *eagle, const float *in, const uint32_t *in_rows,
                                uint32_t rows)
{
    const uint32_t hidden = hidden_of(eagle);
    return (struct norm_args){.out_stride = hidden,
                              .in = in,
                              .in_stride = hidden,
                              .in_rows = in_rows,
                              .rows = rows,
                              .width = hidden,
                              .kind = NORM_NONE};
}

static struct norm_args normed_by(struct norm_args copy, const struct norm *norm)
{
    struct norm_args args = norm_of(norm, copy.in, copy.rows);
    args.in_rows = copy.in_rows;
    return args;
}

static void to_operands(const struct eagle *eagle, struct norm_args args, void *out)
{
    const struct device *device = eagle->target->device;
    args.out = out;
    device->ops->norm(device->backend, &args);
}

static void to_residual(const struct eagle *eagle, struct norm_args args)
{
    args.float_out = true;
    to_operands(eagle, args, eagle->decoder->residual);
}

static void to_joined(const struct eagle *eagle, struct norm_args args, uint32_t part, uint32_t parts)
{
    const size_t part_bytes = args.width * number_bytes(eagle->target->device->backend->operand_type);
    args.out_stride = parts * args.width;
    to_operands(eagle, args, (char *)eagle->joined + part * part_bytes);
}

static void multiply(const struct eagle *eagle, const struct linear *linear, const void *in, void *out,
                     uint32_t outputs, uint32_t rows)
{
    const struct decoder *decoder = eagle->decoder;
    const struct matmul_args args = {.out = out,
                                     .out_stride = outputs,
                                     .in = in,
                                     .weights = linear->weights[decoder->precision],
                                     .bias = linear->bias,
                                     .rows = rows,
                                     .epilogue = EPILOGUE_STORE};
    decoder->device->ops->matmul(decoder->device->backend, &args);
}

/* From `joined` to the head's residual stream. */
static void apply_fc(const struct eagle *eagle, uint32_t rows)
{
    multiply(eagle, &eagle->head->fc, eagle->joined, eagle->decoder->residual, hidden_of(eagle), rows);
}

/* From the head's residual stream to `features`. */
static void keep_features(const struct eagle *eagle, const uint32_t *places, uint32_t rows)
{
    const struct device *device = eagle->target->device;
    const uint32_t hidden = hidden_of(eagle);
    const struct move_args args = {.to = eagle->features,
                                   .from = eagle->decoder->residual,
                                   .to_index = places,
                                   .to_stride = hidden,
                                   .from_stride = hidden,
                                   .count = rows,
                                   .width = hidden};
    device->ops->move(device->backend, &args);
}

/* Returns the rows' embeddings. */
static const float *embed(const struct eagle *eagle, const struct batch *batch)
{
    const struct decoder *owner = eagle->head->model->embedding ? eagle->decoder : eagle->target;
    struct flow flow = decoder_flow(owner, batch);
    decoder_embed(&flow, owner->model);
    return owner->residual;
}

/* The head's layer, whose attention reads the operands `input`. */
static void run_layer(const struct eagle *eagle, const void *input, const struct batch *batch)
{
    struct flow flow = decoder_flow(eagle->decoder, batch);
    flow.input = input;
    decoder_finish_layer(&flow, &eagle->head->model->layers[0], all_rows(batch));
    flow_settle(&flow);
}

/* ---- EAGLE-1: the feature is the output of the target's final norm. */

static void run_target_1(const void *context, const struct batch *batch, struct row_places places)
{
    const struct eagle *eagle = context;
    const struct decoder *target = eagle->target;
    const uint32_t rows = batch->row_count;
    decoder_run(target, batch, all_rows(batch));
    to_residual(eagle, normed_by(copying(eagle, target->residual, NULL, rows), &target->model->final_norm));
    keep_features(eagle, places.own, rows);
}

static void run_head_1(const void *context, const struct batch *batch, struct row_places places)
{
    const struct eagle *eagle = context;
    const struct decoder *decoder = eagle->decoder;
    const uint32_t rows = batch->row_count;
    to_joined(eagle, copying(eagle, embed(eagle, batch), NULL, rows), 0, 2);
    to_joined(eagle, copying(eagle, eagle->features, places.previous, rows), 1, 2);
    apply_fc(eagle, rows);
    to_operands(eagle, copying(eagle, decoder->residual, NULL, rows), decoder->normed);
    run_layer(eagle, decoder->normed, batch);
    keep_features(eagle, places.sampled, rows);
}

static void compute_logits_1(const void *context, const uint32_t *batch_rows, uint32_t count)
{
    const struct eagle *eagle = context;
    const struct decoder *decoder = eagle->decoder, *target = eagle->target;
    const struct linear *lm_head = &eagle->head->lm_head;
    to_operands(eagle, copying(eagle, decoder->residual, batch_rows, count), target->normed);
    if (lm_head->weights[decoder->precision])
        multiply(eagle, lm_head, target->normed, decoder->logits, decoder->model->spec.vocabulary, count);
    else
        decoder_apply_head(target, count);
}

/* ---- EAGLE-3: the feature is fc of what enters three of the target's layers. */

static void tap_target_3(const void *context, uint32_t layer, uint32_t rows)
{
    const struct eagle *eagle = context;
    const uint32_t layers = eagle->target->model->spec.layer_count;
    const uint32_t taps[EAGLE_3_TAPS] = {2, layers / 2, layers - 3};
    for (uint32_t tap = 0; tap < EAGLE_3_TAPS; tap++)
        if (layer == taps[tap])
            to_joined(eagle, copying(eagle, eagle->target->residual, NULL, rows), tap, EAGLE_3_TAPS);
}

static void run_target_3(const void *context, const struct batch *batch, struct row_places places)
{
    const struct eagle *eagle = context;
    decoder_run(eagle->target, batch, all_rows(batch));
    apply_fc(eagle, batch->row_count);
    keep_features(eagle, places.own, batch->row_count);
}

static void run_head_3(const void *context, const struct batch *batch, struct row_places places)
{
    const struct eagle *eagle = context;
    const struct decoder *decoder = eagle->decoder;
    const uint32_t rows = batch->row_count;
    const struct norm_args embeddings = copying(eagle, embed(eagle, batch), NULL, rows);
    const struct norm_args features = copying(eagle, eagle->features, places.previous, rows);
    to_joined(eagle, normed_by(embeddings, &decoder->model->layers[0].before_mixer), 0, 2);
    to_joined(eagle, normed_by(features, &eagle->head->hidden_norm), 1, 2);
    to_residual(eagle, features);
    run_layer(eagle, eagle->joined, batch);
    keep_features(eagle, places.sampled, rows);
}

static void compute_logits_3(const void *context, const uint32_t *batch_rows, uint32_t count)
{
    const struct eagle *eagle = context;
    const struct eagle_head *head = eagle->head;
    const struct decoder *decoder = eagle->decoder;
    const uint32_t vocabulary = decoder->model->spec.vocabulary;
    const struct norm_args states = copying(eagle, decoder->residual, batch_rows, count);
    to_operands(eagle, normed_by(states, &decoder->model->final_norm), decoder->normed);
    if (!head->draft_ids) {
        multiply(eagle, &head->lm_head, decoder->normed, decoder->logits, vocabulary, count);
        return;
    }
    /* Under the target's ids, a guess gets the request's penalties and the noise of the target's own draw. */
    multiply(eagle, &head->lm_head, decoder->normed, eagle->draft_logits, head->draft_vocabulary, count);
    const struct move_args spread = {.to = decoder->logits,
                                     .from = eagle->draft_logits,
                                     .to_index = head->draft_ids,
                                     .to_stride = vocabulary,
                                     .from_stride = head->draft_vocabulary,
                                     .count = head->draft_vocabulary,
                                     .width = count,
                                     .columns = true};
    decoder->device->ops->move(decoder->device->backend, &spread);
}

/* ---- Memory */

/* Sets the logits of absent ids once and for all. */
static void allocate_spread_logits(struct eagle *eagle)
{
    struct decoder *decoder = eagle->decoder;
    const uint32_t vocabulary = decoder->model->spec.vocabulary, rows = decoder->logit_rows;
    eagle->draft_logits =
        device_allocate(decoder->device, rows, eagle->head->draft_vocabulary * sizeof(float));
    decoder->logits = device_allocate(decoder->device, rows, vocabulary * sizeof(float));
    if (!decoder->logits) return;
    float *absent = NEW_ARRAY(float, vocabulary);
    for (uint32_t id = 0; id < vocabulary; id++) absent[id] = ABSENT_LOGIT;
    for (size_t row = 0; row < rows; row++)
        device_send(decoder->device, decoder->logits + row * vocabulary, absent, vocabulary * sizeof *absent);
    free(absent);
}

void eagle_init(struct eagle *eagle, const struct eagle_head *head, struct decoder *target,
                const struct kv_cache *cache)
{
    struct device *device = target->device;
    struct decoder *decoder = decoder_create(device, head->model, head->precision, cache, target->rows);
    *eagle = (struct eagle){.head = head, .target = target, .decoder = decoder};
    const bool third = head->kind == EAGLE_3;
    const uint32_t widest = (third ? EAGLE_3_TAPS : 2) * hidden_of(eagle);
    device_reserve(device, (struct backend_demand){.matmul_inputs = widest,
                                                   .matmul_outputs = head->model->spec.vocabulary});
    eagle->joined =
        device_allocate(device, target->rows, widest * number_bytes(device->backend->operand_type));

    if (head->draft_ids)
        allocate_spread_logits(eagle);
    else
        decoder->logits = target->logits;
    decoder->forward = (struct forward){eagle, third ? run_head_3 : run_head_1,
                                        .compute_logits = third ? compute_logits_3 : compute_logits_1};
    target->forward = (struct forward){
        .context = eagle, .run = third ? run_target_3 : run_target_1, .tap = third ? tap_target_3 : NULL};
}
