/* The part of pass.h that gives a gathered pass to the device. */
#include "common/check.h"
#include "common/numbers.h"
#include "worker/step/pass_parts.h"

/* ---- Padding */

/* The least of 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, ... and `most` that holds `count`. */
static uint32_t bucket(uint32_t count, uint32_t most)
{
    uint32_t power = 1;
    while (power < count) power *= 2;
    const uint32_t between = power / 4 * 3;
    return MIN(power > 16 && count <= between ? between : power, most);
}

/* The rows decide all other sizes, so that a pass has few records. Kernels pass over the padding, and find
 * the sequences' lengths on the device. */
static struct pass_sizes padded_sizes(const struct pass *pass, uint32_t rows)
{
    const uint32_t sequences = MIN(rows, pass->slots);
    return (struct pass_sizes){
        .rows = rows,
        .runs = rows,
        .samples = pass->output.accepted ? rows : sequences,
        .spans = pass->output.accepted ? sequences : 0,
        .position_limit = pass->decoder->model->context_tokens,
        .state_spans = pass->decoder->cache->states ? sequences : 0,
    };
}

static void pad(struct pass *pass, struct pass_sizes padded)
{
    const struct pass_arrays *added = &pass->added;
    CHECK(pass->sizes.samples <= padded.samples);
    for (uint32_t i = pass->sizes.rows; i < padded.rows; i++) {
        added->rows[i] = (struct batch_row){SLOT_NONE, 0};
        added->snapshots[i] = STATE_NONE;
    }
    for (uint32_t i = pass->sizes.state_spans; i < padded.state_spans; i++)
        added->state_spans[i] = (struct state_span){.slot = SLOT_NONE};
    for (uint32_t i = pass->sizes.runs; i < padded.runs; i++) added->runs[i] = (struct batch_run){0, 0};
    for (uint32_t i = pass->sizes.spans; i < padded.spans; i++)
        added->spans[i] = (struct draft_span){.slot = SLOT_NONE};
    for (uint32_t i = pass->sizes.samples; i < padded.samples; i++) {
        added->samples[i] = (struct sample_row){.slot = SLOT_NONE};
        added->sampled_rows[i] = 0;
    }
    pass->sizes = padded;
}

/* ---- Adapters */

static uint32_t adapter_of(const struct pass *pass, uint32_t slot)
{
    return slot == SLOT_NONE ? 0 : pass->sequences->slots[slot].adapter;
}

/* A draft model has no pool, and so runs without them. */
static bool finds_adapters(const struct pass *pass)
{
    if (!pass->decoder->model->adapters->pool) return false;
    for (uint32_t i = 0; i < pass->sizes.runs; i++)
        if (adapter_of(pass, pass->added.rows[pass->added.runs[i].first_row].slot)) return true;
    return false;
}

static void list_adapters(const struct pass *pass)
{
    const struct pass_arrays *added = &pass->added;
    for (uint32_t i = 0; i < pass->sizes.rows; i++)
        added->row_adapters[i] = adapter_of(pass, added->rows[i].slot);
    for (uint32_t i = 0; i < pass->sizes.samples; i++)
        added->sample_adapters[i] = adapter_of(pass, added->samples[i].slot);
}

/* ---- Running */

static uint32_t place_of(const struct pass *pass, uint32_t slot, uint32_t position)
{
    const uint32_t block = pass->sequences->slots[slot].blocks[position / TOKENS_PER_BLOCK];
    return block * pass->decoder->cache->pages.places_per_page + position % TOKENS_PER_BLOCK;
}

static void list_places(const struct pass *pass)
{
    const struct pass_arrays *added = &pass->added;
    for (uint32_t i = 0; i < pass->sizes.rows; i++) {
        const struct batch_row row = added->rows[i];
        added->own_places[i] = row.slot == SLOT_NONE ? UINT32_MAX : place_of(pass, row.slot, row.position);
        added->sampled_places[i] = UINT32_MAX;
        added->previous_places[i] = row.position ? place_of(pass, row.slot, row.position - 1) : 0;
    }
    for (uint32_t i = 0; i < pass->sizes.samples && added->samples[i].slot != SLOT_NONE; i++)
        added->sampled_places[added->sampled_rows[i]] = added->own_places[added->sampled_rows[i]];
}

/* Returns where the array will be on the device. */
static void *pack(struct pass *pass, size_t *used_bytes, const void *array, size_t bytes)
{
    const size_t start = *used_bytes;
    memcpy(pass->packed + start, array, bytes);
    *used_bytes += ROUND_UP(bytes, PASS_ARRAY_ALIGNMENT);
    return pass->device_packed + start;
}

static void send_arrays(struct pass *pass)
{
    const struct pass_arrays *added = &pass->added;
    const struct pass_sizes *sizes = &pass->sizes;
    size_t used = 0;
    pass->sent.rows = pack(pass, &used, added->rows, sizes->rows * sizeof *added->rows);
    pass->sent.runs = pack(pass, &used, added->runs, sizes->runs * sizeof *added->runs);
    pass->sent.samples = pack(pass, &used, added->samples, sizes->samples * sizeof *added->samples);
    pass->sent.sampled_rows = pack(pass, &used, added->sampled_rows, sizes->samples * sizeof(uint32_t));
    pass->sent.spans = pack(pass, &used, added->spans, sizes->spans * sizeof *added->spans);
    if (pass->decoder->cache->states) {
        pass->sent.state_spans =
            pack(pass, &used, added->state_spans, sizes->state_spans * sizeof *added->state_spans);
        pass->sent.snapshots = pack(pass, &used, added->snapshots, sizes->rows * sizeof(uint32_t));
    }
    if (pass->decoder->forward.run) {
        const size_t bytes = sizes->rows * sizeof(uint32_t);
        list_places(pass);
        pass->sent.own_places = pack(pass, &used, added->own_places, bytes);
        pass->sent.sampled_places = pack(pass, &used, added->sampled_places, bytes);
        pass->sent.previous_places = pack(pass, &used, added->previous_places, bytes);
    }
    if (pass->has_adapters) {
        list_adapters(pass);
        pass->sent.row_adapters = pack(pass, &used, added->row_adapters, sizes->rows * sizeof(uint32_t));
        pass->sent.sample_adapters =
            pack(pass, &used, added->sample_adapters, sizes->samples * sizeof(uint32_t));
    }
    device_send(pass->decoder->device, pass->device_packed, pass->packed, used);
}

/* Samples are taken in slices, for whose logits there is room. */
static uint32_t slice_rows(const struct pass *pass, uint32_t first)
{
    return MIN(pass->decoder->logit_rows, pass->sizes.samples - first);
}

static void compute_logits(const struct pass *pass, uint32_t first)
{
    const struct decoder *decoder = pass->decoder;
    const uint32_t *rows = pass->sent.sampled_rows + first, count = slice_rows(pass, first);
    if (pass->has_adapters) decoder->model->adapters->logit_places = pass->sent.sample_adapters + first;
    if (decoder->forward.compute_logits)
        decoder->forward.compute_logits(decoder->forward.context, rows, count);
    else
        decoder_compute_logits(decoder, rows, count);
}

static void sample_slice(const struct pass *pass, uint32_t first)
{
    const struct decoder *decoder = pass->decoder;
    const struct sample_args args = {
        .reports = pass->output.reports,
        .logits = decoder->logits,
        .logits_stride = spec_logits(&decoder->model->spec),
        .rows = pass->sent.samples + first,
        .lists = pass->sequences->lists,
        .row_count = slice_rows(pass, first),
        .vocabulary = pass->output.vocabulary,
        .tables = pass->sequences->tables,
    };
    decoder->device->ops->sample(decoder->device->backend, &args);
}

/* A pass with a long run, or with nothing to sample, belongs to a prompt. */
static bool is_replayed(const struct pass *pass)
{
    return pass->sizes.rows <= pass->most_replayed_rows && pass->sizes.samples > 0 && !pass->has_long_run;
}

/* As far as the first slice's logits. */
static void launch_model(void *context)
{
    const struct pass *pass = context;
    const struct decoder *decoder = pass->decoder;
    const struct pass_sizes *sizes = &pass->sizes;
    const struct batch batch = {pass->sent.rows, pass->sent.runs,       sizes->rows,
                                sizes->runs,     sizes->position_limit, pass->sequences->tables};
    const struct row_places places = {pass->sent.own_places, pass->sent.sampled_places,
                                      pass->sent.previous_places};
    if (pass->has_adapters) decoder->model->adapters->row_places = pass->sent.row_adapters;
    if (decoder->cache->states)
        state_cache_set_batch(decoder->cache->states,
                              (struct state_batch){pass->sent.state_spans, pass->sent.snapshots,
                                                   sizes->state_spans, sizes->rows});
    if (decoder->forward.run)
        decoder->forward.run(decoder->forward.context, &batch, places);
    else
        decoder_run(decoder, &batch, is_replayed(pass) ? all_rows(&batch) : pass->wanted);
    if (sizes->samples) compute_logits(pass, 0);
}

static void launch_sampling(const struct pass *pass)
{
    const struct decoder *decoder = pass->decoder;
    const struct pass_sizes *sizes = &pass->sizes;
    for (uint32_t first = 0; first < sizes->samples; first += decoder->logit_rows) {
        if (first > 0) compute_logits(pass, first);
        sample_slice(pass, first);
    }
    const struct accept_args args = {pass->output.accepted, pass->sent.spans, sizes->spans,
                                     pass->output.reports, pass->sequences->tables};
    if (sizes->spans) decoder->device->ops->accept(decoder->device->backend, &args);
}

static void launch_all(void *context)
{
    launch_model(context);
    launch_sampling(context);
}

enum extent { EXTENT_ALL, EXTENT_MODEL };

static void (*const LAUNCHES[])(void *) = {[EXTENT_ALL] = launch_all, [EXTENT_MODEL] = launch_model};

static void replay(struct pass *pass, uint32_t rows, enum extent extent)
{
    const struct device *device = pass->decoder->device;
    pad(pass, padded_sizes(pass, rows));
    send_arrays(pass);
    if (pass->has_adapters) adapters_touch_all(pass->decoder->model->adapters);
    const uint64_t key =
        (uint64_t)pass->id << 32 | (uint64_t)extent << 31 | (uint64_t)pass->has_adapters << 30 | rows;
    device->ops->replay(device->backend, key, LAUNCHES[extent], pass);
}

static void start(struct pass *pass, const struct sequences *sequences, enum extent extent)
{
    decoder_cover(pass->decoder, pass->sizes.position_limit);
    pass->sequences = sequences;
    pass->has_adapters = finds_adapters(pass);
    if (is_replayed(pass)) {
        replay(pass, bucket(pass->sizes.rows, pass->most_replayed_rows), extent);
    } else {
        send_arrays(pass);
        if (pass->has_adapters)
            adapters_touch_only(pass->decoder->model->adapters, pass->added.row_adapters, pass->sizes.rows);
        LAUNCHES[extent](pass);
    }
}

static void clear(struct pass *pass)
{
    pass->sizes = (struct pass_sizes){0};
    pass->has_long_run = pass->has_adapters = false;
    struct adapters *adapters = pass->decoder->model->adapters;
    adapters->row_places = adapters->logit_places = NULL;
    pass->wanted = (struct share){0};
}

bool pass_run(struct pass *pass, const struct sequences *sequences)
{
    if (pass->sizes.rows == 0) return false;
    start(pass, sequences, EXTENT_ALL);
    clear(pass);
    return true;
}

void pass_begin(struct pass *pass, const struct sequences *sequences)
{
    CHECK(pass->output.accepted && pass->sizes.samples > 0);
    start(pass, sequences, EXTENT_MODEL);
}

void pass_constrain(struct pass *pass, uint32_t sample, struct list_range mask)
{
    CHECK(sample < pass->sizes.samples);
    pass->added.samples[sample].constraint = mask;
}

void pass_abandon(struct pass *pass)
{
    clear(pass);
}

/* These few kernels need no record: they are launched while the model's still run. */
void pass_end(struct pass *pass)
{
    device_send(pass->decoder->device, pass->sent.samples, pass->added.samples,
                pass->sizes.samples * sizeof *pass->added.samples);
    launch_sampling(pass);
    clear(pass);
}

static void record(struct pass *pass, uint32_t rows, enum extent extent)
{
    replay(pass, rows, extent);
    clear(pass);
    pass->has_adapters = pass->decoder->model->adapters->pool != NULL;
    if (pass->has_adapters) replay(pass, rows, extent);
    clear(pass);
    device_catch_up(pass->decoder->device);
}

void pass_record(struct pass *pass, const struct sequences *sequences)
{
    CHECK(pass->sizes.rows == 0);
    pass->sequences = sequences;
    for (uint32_t rows = 0; rows < pass->most_replayed_rows;) {
        rows = bucket(rows + 1, pass->most_replayed_rows);
        record(pass, rows, EXTENT_ALL);
        if (pass->output.accepted) record(pass, rows, EXTENT_MODEL);
    }
}
