/* The back end's table: its memory and threads, and the way to the chosen instruction set's kernels. */
#include "kernels/cpu/cpu.h"

#include <stdio.h>
#include <string.h>

#include "common/check.h"
#include "common/memory.h"
#include "kernels/cpu/bookkeeping.h"
#include "kernels/cpu/delta_layout.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/kv_layout.h"
#include "kernels/cpu/machine.h"
#include "kernels/cpu/pages.h"

/* Raise the number with any change to the bits of a kernel that is not for drafts alone. */
#define ARITHMETIC "cpu-1"
enum { LORA_ARITHMETIC = 1 };

enum { WEIGHT_MAPPING_BYTES = 256 << 20 };

struct cpu_backend {
    struct backend backend;
    const struct cpu_kernels *kernels;
    struct cpu_context context;
    uint32_t ranks;
    struct page_heap buffers, weights;
};

static struct cpu_backend *cpu_of(struct backend *backend)
{
    return (struct cpu_backend *)backend;
}

static void destroy(struct backend *backend)
{
    struct cpu_backend *cpu = cpu_of(backend);
    pool_destroy(cpu->context.pool);
    pages_release_all(&cpu->buffers);
    pages_release_all(&cpu->weights);
    free(cpu);
}

static void *allocate(struct backend *backend, size_t bytes, struct error *err)
{
    return pages_allocate(&cpu_of(backend)->buffers, bytes, err);
}

static void release(struct backend *backend, void *memory)
{
    pages_release(&cpu_of(backend)->buffers, memory);
}

static bool reserve(struct backend *backend, const struct backend_demand *demand, struct error *err)
{
    struct cpu_context *context = &cpu_of(backend)->context;
    const struct backend_demand raised = greater_demand(&context->demand, demand);
    void *scratch =
        allocate(backend, cpu_of(backend)->kernels->scratch_bytes(&raised, pool_threads(context->pool)), err);
    if (!scratch) return false;
    release(backend, context->scratch);
    context->scratch = scratch;
    context->demand = raised;
    return true;
}

/* The ranks share the host's memory, as they do its cores. */
static size_t free_bytes(struct backend *backend)
{
    return machine_free_bytes("") / cpu_of(backend)->ranks;
}

static void transfer(struct backend *backend, void *to, const void *from, size_t bytes)
{
    (void)backend;
    if (bytes) memcpy(to, from, bytes);
}

static bool finish(struct backend *backend, struct error *err)
{
    (void)backend;
    (void)err;
    return true;
}

static struct matrix *matrix_create(struct backend *backend, const struct matrix_shape *shape,
                                    struct error *err)
{
    struct matrix matrix = matrix_lay_out(shape, cpu_of(backend)->context.activations);
    const size_t groups = DIVIDE_UP((size_t)shape->outputs, GROUP_OUTPUTS) * MAX(shape->experts, 1);
    size_t bytes;
    if (__builtin_mul_overflow(groups * GROUP_PANELS, matrix.panel_bytes, &bytes)) bytes = SIZE_MAX;
    matrix.plane_bytes = bytes / GROUP_PANELS;
    matrix.panels = pages_allocate(&cpu_of(backend)->weights, bytes, err);
    if (!matrix.panels) return NULL;
    if (matrix.coding.reordered)
        matrix.order = NEW_ARRAY(uint32_t, (size_t)MAX(shape->experts, 1) * shape->inputs);
    return memory_duplicate(&matrix, sizeof matrix);
}

static void matrix_fill(struct backend *backend, struct matrix *matrix, uint32_t expert, uint32_t first,
                        uint32_t count, const void *numbers)
{
    CHECK(expert < MAX(matrix->shape.experts, 1));
    struct matrix filled = matrix_expert(matrix, expert);
    cpu_of(backend)->kernels->fill(&cpu_of(backend)->context, &filled, first, count, numbers);
}

static void matrix_reorder(struct backend *backend, struct matrix *matrix, uint32_t expert,
                           const uint32_t *order)
{
    (void)backend;
    uint32_t *to = matrix_expert(matrix, expert).order;
    CHECK(to && expert < MAX(matrix->shape.experts, 1));
    memcpy(to, order, matrix->shape.inputs * sizeof *order);
}

static void matrix_destroy(struct backend *backend, struct matrix *matrix)
{
    if (!matrix) return;
    pages_release(&cpu_of(backend)->weights, matrix->panels);
    free(matrix->order);
    free(matrix);
}

static size_t kv_block_bytes(struct backend *backend, struct head_shape heads, struct error *err)
{
    if (heads.size > 0 && heads.size % 2 == 0 && heads.size <= MAX_HEAD_SIZE)
        return 2 * kv_head_bytes(heads.size, cpu_of(backend)->context.kv_type) * heads.keys;
    error_set(err, ERROR_UNSUPPORTED, "head size: %u, but the CPU kernels take even sizes up to %d",
              heads.size, MAX_HEAD_SIZE);
    return 0;
}

static size_t delta_state_floats(struct backend *backend, struct delta_shape shape, struct error *err)
{
    (void)backend;
    if (MIN(shape.key_size, shape.value_size) > 0 && MAX(shape.key_size, shape.value_size) <= MAX_HEAD_SIZE)
        return shape.value_heads * delta_head_floats(shape);
    error_set(err, ERROR_UNSUPPORTED,
              "recurrent head sizes: %u for keys and %u for values, but the CPU kernels take from 1 to %d",
              shape.key_size, shape.value_size, MAX_HEAD_SIZE);
    return 0;
}

#define FORWARD(kernel)                                                           \
    static void kernel(struct backend *backend, const struct kernel##_args *args) \
    {                                                                             \
        cpu_of(backend)->kernels->kernel(&cpu_of(backend)->context, args);        \
    }

FORWARD(embed)
FORWARD(norm)
FORWARD(matmul)
FORWARD(pointwise)
FORWARD(route)
FORWARD(grouped_matmul)
FORWARD(combine)
FORWARD(lora)
FORWARD(store_kv)
FORWARD(attention)
FORWARD(convolve)
FORWARD(delta_rule)
FORWARD(sample)

static const struct backend_ops cpu_ops = {
    .destroy = destroy,
    .reserve = reserve,
    .free_bytes = free_bytes,
    .allocate = allocate,
    .release = release,
    .allocate_staging = allocate,
    .release_staging = release,
    .upload = transfer,
    .download = transfer,
    .finish = finish,
    .matrix_create = matrix_create,
    .matrix_fill = matrix_fill,
    .matrix_reorder = matrix_reorder,
    .matrix_destroy = matrix_destroy,
    .kv_block_bytes = kv_block_bytes,
    .delta_state_floats = delta_state_floats,
    .embed = embed,
    .norm = norm,
    .matmul = matmul,
    .pointwise = pointwise,
    .route = route,
    .grouped_matmul = grouped_matmul,
    .combine = combine,
    .lora = lora,
    .store_kv = store_kv,
    .attention = attention,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .sample = sample,
    .accept = cpu_accept,
    .update = cpu_update,
    .copy = cpu_copy,
    .move = cpu_move,
};

static void describe(struct cpu_backend *cpu)
{
    const uint32_t threads = pool_threads(cpu->context.pool);
    const bool kv_16_bit = cpu->context.kv_type != NUMBER_F32;
    static const char *const kv_types[] = {
        [NUMBER_F32] = "f32", [NUMBER_BF16] = "bf16", [NUMBER_F16] = "f16"};
    static const char *const activations[] = {[ACTIVATIONS_F32] = "",
                                              [ACTIVATIONS_BF16] = " activations-bf16",
                                              [ACTIVATIONS_INT8] = " activations-int8"};
    snprintf(cpu->backend.description, sizeof cpu->backend.description, "cpu (%s, %u thread%s%s)",
             cpu->kernels->label, threads, threads == 1 ? "" : "s", kv_16_bit ? ", 16-bit KV cache" : "");
    snprintf(cpu->backend.arithmetic, sizeof cpu->backend.arithmetic, ARITHMETIC " kv-%s%s",
             kv_types[cpu->context.kv_type], activations[cpu->context.activations]);
}

static enum number_type kv_type_of(const struct cpu_options *options)
{
    if (!options->kv_16_bit) return NUMBER_F32;
    return options->activations == ACTIVATIONS_F32 ? NUMBER_F16 : NUMBER_BF16;
}

struct backend *cpu_backend_create_with(const struct cpu_kernels *kernels, const struct cpu_options *options,
                                        struct error *err)
{
    const uint32_t ranks = MAX(options->ranks, 1);
    const uint32_t threads = options->threads ? options->threads : machine_cores("") / ranks;
    struct pool *pool = pool_create(MIN(MAX(threads, 1), POOL_MAX_THREADS), err);
    if (!pool) return NULL;
    struct cpu_backend *cpu = NEW(struct cpu_backend);
    *cpu = (struct cpu_backend){
        .backend = {.ops = &cpu_ops,
                    .operand_type = NUMBER_F32,
                    .shares_host_memory = true,
                    .lora_arithmetic = LORA_ARITHMETIC},
        .kernels = kernels,
        .context = {.pool = pool, .kv_type = kv_type_of(options), .activations = options->activations},
        .ranks = ranks,
        .weights.shared_bytes = WEIGHT_MAPPING_BYTES,
    };
    describe(cpu);
    return &cpu->backend;
}

struct backend *cpu_backend_create(const struct cpu_options *options, struct error *err)
{
    const struct cpu_kernels *kernels = cpu_kernels_find(options->kernels, err);
    return kernels ? cpu_backend_create_with(kernels, options, err) : NULL;
}

bool cpu_has_bf16_dot(const struct backend *backend)
{
    return ((const struct cpu_backend *)backend)->kernels->has_bf16_dot;
}
