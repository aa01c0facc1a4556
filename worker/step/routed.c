#include "worker/step/routed.h"

struct routed_row {
    uint32_t row, report_word;
};

struct routed {
    const struct decoder *decoder;
    struct routed_row *rows;
    uint32_t count;
    /* [layers, the rows from the first asked for to the last, top_k], so that one download brings all. */
    uint32_t *device_picks, *picks;
};

struct routed *routed_create(const struct decoder *decoder)
{
    struct device *device = decoder->device;
    const struct sparsity sparsity = decoder->model->sparsity;
    struct routed *routed = ARENA_NEW(&device->arena, struct routed);
    routed->decoder = decoder;
    if (sparsity.layers == 0) return routed;
    const size_t bytes = sizeof(uint32_t) * sparsity.layers * decoder->rows * sparsity.top_k;
    routed->rows = ARENA_ARRAY(&device->arena, struct routed_row, decoder->rows);
    routed->device_picks = device_allocate(device, bytes, 1);
    routed->picks = device_allocate_staging(device, bytes);
    return routed;
}

void routed_add(struct routed *routed, uint32_t row, uint32_t report_word)
{
    routed->rows[routed->count++] = (struct routed_row){row, report_word};
}

void routed_forget(struct routed *routed)
{
    routed->count = 0;
}

static size_t picks_per_layer(const struct routed *routed)
{
    const size_t rows = routed->rows[routed->count - 1].row + 1 - routed->rows[0].row;
    return rows * routed->decoder->model->sparsity.top_k;
}

void routed_download(const struct routed *routed)
{
    if (routed->count == 0) return;
    const struct decoder *decoder = routed->decoder;
    const struct device *device = decoder->device;
    const struct sparsity sparsity = decoder->model->sparsity;
    const size_t layer_bytes = picks_per_layer(routed) * sizeof(uint32_t);
    const struct copy_args copy = {
        .to = routed->device_picks,
        .from = decoder->routed_experts + (size_t)routed->rows[0].row * sparsity.top_k,
        .to_stride_bytes = layer_bytes,
        .from_stride_bytes = sizeof(uint32_t) * decoder->rows * sparsity.top_k,
        .row_bytes = layer_bytes,
        .rows = sparsity.layers,
    };
    device->ops->copy(device->backend, &copy, 1);
    device->ops->download(device->backend, routed->picks, routed->device_picks,
                          sparsity.layers * layer_bytes);
}

void routed_write(struct routed *routed, uint32_t *reports)
{
    const struct sparsity sparsity = routed->decoder->model->sparsity;
    for (uint32_t i = 0; i < routed->count; i++) {
        const struct routed_row row = routed->rows[i];
        const uint32_t *picks = routed->picks + (size_t)(row.row - routed->rows[0].row) * sparsity.top_k;
        uint32_t *words = reports + row.report_word;
        words[sparsity_report_words(sparsity) - 1] = 0; /* An odd count leaves half of it over. */
        char *to = (char *)words;
        for (uint32_t layer = 0; layer < sparsity.layers; layer++, picks += picks_per_layer(routed))
            for (uint32_t k = 0; k < sparsity.top_k; k++, to += sizeof(uint16_t))
                memcpy(to, &(uint16_t){(uint16_t)picks[k]}, sizeof(uint16_t));
    }
    routed->count = 0;
}
