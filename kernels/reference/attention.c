#include "common/bounds.h"
#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "kernels/math/numbers.h"
#include "kernels/reference/kernels.h"
#include "kernels/reference/sums.h"

/* ---- The KV cache */

size_t reference_kv_block_bytes(struct backend *backend, struct head_shape heads, struct error *err)
{
    (void)err;
    return (size_t)TOKENS_PER_BLOCK * 2 * heads.keys * heads.size * number_bytes(backend->operand_type);
}

/* One sequence's part of one layer. */
struct kv_view {
    struct kv_layer cache;
    struct head_shape heads;
    enum number_type type;
    const uint32_t *blocks;
};

static struct kv_view kv_view_of(struct kv_layer cache, struct head_shape heads, enum number_type type,
                                 const struct sequence_tables *tables, uint32_t slot)
{
    return (struct kv_view){cache, heads, type, tables->blocks + (size_t)slot * tables->block_stride};
}

/* Value heads are numbered after the key heads. */
static void *kv_head(const struct kv_view *view, uint32_t position, uint32_t head)
{
    const char *block = (char *)view->cache.blocks +
                        view->blocks[position / TOKENS_PER_BLOCK] * view->cache.block_stride_bytes;
    const size_t heads_before = position % TOKENS_PER_BLOCK * 2 * view->heads.keys + head;
    return number_at(block, view->type, heads_before * view->heads.size);
}

/* `weight` and `rotation` may be NULL. */
static void store_head(void *out, enum number_type type, const float *in, const float *weight,
                       const float *rotation, const struct store_kv_args *args)
{
    const uint32_t size = args->heads.size, half = size / 2;
    const double spread = spread_around(0, in, size, args->epsilon);
    for (uint32_t i = 0; i < half; i++) {
        const double x = weight ? in[i] / spread * weight[i] : in[i];
        const double y = weight ? in[i + half] / spread * weight[i + half] : in[i + half];
        const double cosine = rotation ? rotation[i] : 1, sine = rotation ? rotation[i + half] : 0;
        number_write(out, type, i, (float)(x * cosine - y * sine));
        number_write(out, type, i + half, (float)(y * cosine + x * sine));
    }
}

void reference_store_kv(struct backend *backend, const struct store_kv_args *args)
{
    const enum number_type type = backend->operand_type;
    const struct head_shape heads = args->heads;
    CHECK(heads.size % 2 == 0);
    for (size_t r = 0; r < args->batch.row_count; r++) {
        const struct batch_row row = args->batch.rows[r];
        if (row.slot == SLOT_NONE) continue;
        const struct kv_view view = kv_view_of(args->cache, heads, type, &args->batch.tables, row.slot);
        const float *rotation =
            args->rope_cache ? args->rope_cache + (size_t)row.position * heads.size : NULL;
        const float *in = args->qkv + r * (heads.queries + 2 * heads.keys) * heads.size;
        for (uint32_t head = 0; head < heads.queries; head++, in += heads.size) {
            void *query = number_at(args->queries, type, (r * heads.queries + head) * heads.size);
            store_head(query, type, in, args->query_norm, rotation, args);
        }
        for (uint32_t head = 0; head < heads.keys; head++, in += heads.size)
            store_head(kv_head(&view, row.position, head), type, in, args->key_norm, rotation, args);
        for (uint32_t head = 0; head < heads.keys; head++, in += heads.size)
            store_head(kv_head(&view, row.position, heads.keys + head), type, in, NULL, NULL, args);
    }
}

/* ---- Attention */

static void softmax(double *scores, uint32_t count)
{
    double greatest = -INFINITY, total = 0;
    for (uint32_t i = 0; i < count; i++) greatest = fmax(greatest, scores[i]);
    for (uint32_t i = 0; i < count; i++) total += exp(scores[i] - greatest);
    for (uint32_t i = 0; i < count; i++) scores[i] = exp(scores[i] - greatest) / total;
}

static void attend(const struct attention_args *args, enum number_type type, size_t r, uint32_t head)
{
    const struct batch_row row = args->batch.rows[r];
    const struct head_shape heads = args->heads;
    CHECK(row.position >= args->first_key && row.position < args->batch.position_limit);
    const struct kv_view view = kv_view_of(args->cache, heads, type, &args->batch.tables, row.slot);
    const void *query = number_at(args->queries, type, (r * heads.queries + head) * heads.size);
    const uint32_t key_head = head / (heads.queries / heads.keys), reach = row.position + 1 - args->first_key;
    const uint32_t count = args->window ? MIN(args->window, reach) : reach, first = row.position + 1 - count;

    double *shares = NEW_ARRAY(double, count), *sums = NEW_ARRAY(double, heads.size);
    for (uint32_t k = 0; k < count; k++)
        shares[k] = args->scale * dot(query, kv_head(&view, first + k, key_head), type, heads.size);
    softmax(shares, count);
    for (uint32_t k = 0; k < count; k++) {
        const void *value = kv_head(&view, first + k, heads.keys + key_head);
        for (uint32_t i = 0; i < heads.size; i++) sums[i] += shares[k] * number_read(value, type, i);
    }
    for (uint32_t i = 0; i < heads.size; i++)
        number_write(args->out, type, r * args->out_stride + head * heads.size + i, (float)sums[i]);
    free(shares);
    free(sums);
}

void reference_attention(struct backend *backend, const struct attention_args *args)
{
    for (uint32_t r = 0; r < args->batch.row_count; r++) {
        if (args->batch.rows[r].slot == SLOT_NONE) continue;
        for (uint32_t head = 0; head < args->heads.queries; head++)
            attend(args, backend->operand_type, r, head);
    }
}
