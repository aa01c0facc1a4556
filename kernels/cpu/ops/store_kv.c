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

static void rotate(float *restrict head, const float *restrict rotation, size_t half)
{
    for (size_t i = 0; i < half; i++) {
        const float first = head[i], second = head[half + i], cosine = rotation[i], sine = rotation[half + i];
        head[i] = first * cosine - second * sine;
        head[half + i] = second * cosine + first * sine;
    }
}

static void prepare_head(const struct store_job *job, float *out, const float *in, const float *weight,
                         size_t position)
{
    const struct store_kv_args *args = job->args;
    const uint32_t size = args->heads.size;
    if (weight)
        ISA(cpu_rms_norm_row)(out, in, weight, size, args->epsilon);
    else
        memcpy(out, in, size * sizeof *out);
    if (args->rope_cache) rotate(out, args->rope_cache + position * job->rotary_size, job->rotary_size / 2);
}

static void store_key(void *panel, enum number_type type, uint32_t token, const float *key, uint32_t size)
{
    if (type == NUMBER_F32) {
        for (uint32_t i = 0; i < size; i++) ((float *)panel)[panel_place(type, i, token)] = key[i];
        return;
    }
    uint16_t halves[MAX_HEAD_SIZE];
    for (uint32_t i = 0; i < size; i += LANES)
        panel_store(halves + i, type, 0, floats_load_first(key + i, size - i, 0));
    for (uint32_t i = 0; i < size; i++) ((uint16_t *)panel)[panel_place(type, i, token)] = halves[i];
}

static void store_value(char *panels, enum number_type type, uint32_t token, const float *value,
                        uint32_t size)
{
    for (uint32_t i = 0; i < size; i += LANES, panels += kv_value_panel_bytes(type))
        panel_store(panels, type, token, floats_load_first(value + i, size - i, 0));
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
