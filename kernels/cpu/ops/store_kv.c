/* Prepares each row's queries, and writes its keys and values into the cache. */
#include "common/check.h"
#include "kernels/cpu/kv_layout.h"
#include "kernels/cpu/ops/ops.h"
#include "kernels/cpu/ops/panel.h"

struct store_job {
    const struct store_kv_args *args;
    enum number_type type;
    uint32_t rotary_size;
    const float *value_norm; /* All ones, or NULL. */
};

/* `out` may equal `in`. */
static void rotate(float *out, const float *in, const float *rotation, uint32_t half)
{
    for (uint32_t i = 0; i < half; i += LANES) {
        const uint32_t count = half - i;
        const struct floats first = floats_load_first(in + i, count, 0),
                            second = floats_load_first(in + half + i, count, 0),
                            cosine = floats_load_first(rotation + i, count, 0),
                            sine = floats_load_first(rotation + half + i, count, 0);
        floats_store_first(out + i, count,
                           floats_subtract(floats_multiply(first, cosine), floats_multiply(second, sine)));
        floats_store_first(out + half + i, count,
                           floats_add(floats_multiply(second, cosine), floats_multiply(first, sine)));
    }
}

static void prepare_head(const struct store_job *job, float *out, const float *in, const float *weight,
                         size_t position)
{
    const struct store_kv_args *args = job->args;
    const uint32_t size = args->heads.size, rotated = args->rope_cache ? job->rotary_size : 0;
    if (weight)
        ISA(cpu_rms_norm_row)(out, in, weight, size, args->epsilon);
    else if (rotated < size)
        memcpy(out + rotated, in + rotated, (size - rotated) * sizeof *out);
    if (rotated) rotate(out, weight ? out : in, args->rope_cache + position * rotated, rotated / 2);
}

/* Each number is written by itself, since the other half of its word may be another thread's. */
INLINE void store_bf16(uint16_t *panel, size_t input, uint32_t lane, float operand)
{
    panel[panel_place(NUMBER_BF16, input, lane)] = (uint16_t)(float_to_bits(operand) >> 16);
}

/* Whole vectors are stored, for which the head's padding has room. */
static void store_key(char *panel, enum number_type type, uint32_t token, const float *key, uint32_t size)
{
    for (uint32_t i = 0; i < size; i += LANES, panel += kv_value_panel_bytes(type)) {
        const struct floats numbers = floats_load_first(key + i, size - i, 0);
        float floats[LANES];
        uint16_t halves[LANES];
        if (type == NUMBER_F32) {
            floats_store(floats, numbers);
            FOR_UNROLLED(j, LANES) ((float *)panel)[panel_place(type, j, token)] = floats[j];
        } else if (type == NUMBER_F16) {
            panel_store(halves, type, 0, numbers);
            FOR_UNROLLED(j, LANES) ((uint16_t *)panel)[panel_place(type, j, token)] = halves[j];
        } else {
            floats_store(floats, floats_operand(numbers));
            FOR_UNROLLED(j, LANES) store_bf16((uint16_t *)panel, j, token, floats[j]);
        }
    }
}

static void store_value(char *panel, enum number_type type, uint32_t token, const float *value, uint32_t size)
{
    for (uint32_t i = 0; i < size; i += LANES, panel += kv_value_panel_bytes(type)) {
        const struct floats numbers = floats_load_first(value + i, size - i, 0);
        if (type != NUMBER_BF16) {
            panel_store(panel, type, token, numbers);
            continue;
        }
        float floats[LANES];
        floats_store(floats, floats_operand(numbers));
        FOR_UNROLLED(lane, LANES) store_bf16((uint16_t *)panel, token, lane, floats[lane]);
    }
}

static void store_row(const void *argument, uint32_t index, uint32_t thread)
{
    (void)thread;
    const struct store_job *job = argument;
    const struct store_kv_args *args = job->args;
    const struct batch_row row = args->batch.rows[index];
    if (row.slot == SLOT_NONE) return;
    const uint32_t size = args->heads.size, token = row.position % TOKENS_PER_BLOCK;
    const size_t query_width = args->heads.queries * size, key_width = args->heads.keys * size;
    const float *queries = args->qkv + index * (query_width + 2 * key_width);
    const float *keys = queries + query_width, *values = keys + key_width;

    for (size_t at = 0; at < query_width; at += size)
        prepare_head(job, (float *)args->queries + index * query_width + at, queries + at, args->query_norm,
                     row.position);
    for (uint32_t h = 0; h < args->heads.keys; h++) {
        const struct kv_head head =
            kv_head_of(args->cache, &args->batch.tables, row.slot, h, kv_head_bytes(size, job->type));
        float key[MAX_HEAD_SIZE], normed[MAX_HEAD_SIZE];
        prepare_head(job, key, keys + h * size, args->key_norm, row.position);
        store_key(kv_keys(&head, row.position), job->type, token, key, size);
        const float *value = values + h * size;
        if (job->value_norm) ISA(cpu_rms_norm_row)(normed, value, job->value_norm, size, args->epsilon);
        store_value(kv_values(&head, row.position), job->type, token, job->value_norm ? normed : value, size);
    }
}

void ISA(cpu_store_kv)(const struct cpu_context *cpu, const struct store_kv_args *args)
{
    const uint32_t size = args->heads.size;
    CHECK(size <= MAX_HEAD_SIZE && args->rotary_size <= size && args->rotary_size % 2 == 0);
    struct store_job job = {args, cpu->kv_type, args->rotary_size ? args->rotary_size : size, NULL};
    float ones[MAX_HEAD_SIZE];
    if (args->norms_values) {
        for (uint32_t i = 0; i < size; i++) ones[i] = 1;
        job.value_norm = ones;
    }
    pool_run(cpu->pool, args->batch.row_count, store_row, &job);
}
