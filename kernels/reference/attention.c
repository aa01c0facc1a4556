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

/* What is done to a head on its way. The pointers may be NULL. */
struct head_steps {
    bool normed;
    const float *weight, *rotation;
};

static uint32_t rotary_size_of(const struct store_kv_args *args)
{
    return args->rotary_size ? args->rotary_size : args->heads.size;
}

static void store_head(void *out, enum number_type type, const float *in, struct head_steps steps,
                       const struct store_kv_args *args)
{
    const uint32_t size = args->heads.size, half = steps.rotation ? rotary_size_of(args) / 2 : 0;
    const double spread = steps.normed ? spread_around(0, in, size, args->epsilon) : 1;
    double *head = NEW_ARRAY(double, size);
    for (uint32_t i = 0; i < size; i++) head[i] = in[i] / spread * (steps.weight ? steps.weight[i] : 1);
    for (uint32_t i = 0; i < half; i++) {
        const double x = head[i], y = head[i + half];
        const double cosine = steps.rotation[i], sine = steps.rotation[i + half];
        head[i] = x * cosine - y * sine;
        head[i + half] = y * cosine + x * sine;
    }
    for (uint32_t i = 0; i < size; i++) number_write(out, type, i, (float)head[i]);
    free(head);
}

static void store_row(const struct store_kv_args *args, enum number_type type, size_t r)
{
    const struct head_shape heads = args->heads;
    const struct batch_row row = args->batch.rows[r];
    const float *rotation =
        args->rope_cache ? args->rope_cache + (size_t)row.position * rotary_size_of(args) : NULL;
    const struct head_steps query = {args->query_norm != NULL, args->query_norm, rotation},
                            key = {args->key_norm != NULL, args->key_norm, rotation},
                            value = {.normed = args->norms_values};
    const float *in = args->qkv + r * (heads.queries + 2 * heads.keys) * heads.size;
    for (uint32_t head = 0; head < heads.queries; head++, in += heads.size)
        store_head(number_at(args->queries, type, (r * heads.queries + head) * heads.size), type, in, query,
                   args);
    for (uint32_t head = 0; head < 2 * heads.keys; head++, in += heads.size) {
        const struct kv_view view = kv_view_of(args->cache, heads, type, &args->batch.tables, row.slot);
        store_head(kv_head(&view, row.position, head), type, in, head < heads.keys ? key : value, args);
    }
}

void reference_store_kv(struct backend *backend, const struct store_kv_args *args)
{
    CHECK(rotary_size_of(args) % 2 == 0 && args->rotary_size <= args->heads.size);
    for (size_t r = 0; r < args->batch.row_count; r++)
        if (args->batch.rows[r].slot != SLOT_NONE) store_row(args, backend->operand_type, r);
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

    double *shares = NEW_ARRAY(double, count + 1), *sums = NEW_ARRAY(double, heads.size);
    for (uint32_t k = 0; k < count; k++)
        shares[k] = args->scale * dot(query, kv_head(&view, first + k, key_head), type, heads.size);
    shares[count] = args->sinks ? args->sinks[head] : -INFINITY;
    softmax(shares, count + 1);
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
