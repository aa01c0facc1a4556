/* The kernels that read and write the table of tokens. */
#include "kernels/cuda/matrix.cuh"

namespace
{

constexpr uint32_t THREADS = 128;

DEVICE_INLINE uint32_t *tokens_of(const sequence_tables &tables, uint32_t slot)
{
    return tables.tokens + size_t{slot} * tables.token_stride;
}

/* `positions` counts only if args.positions is set. */
__global__ void embed_kernel(embed_args args, matrix table, matrix positions)
{
    take_turn();
    const batch_row row = args.batch.rows[blockIdx.x];
    const uint32_t input = blockIdx.y * THREADS + threadIdx.x;
    if (row.slot == SLOT_NONE || input >= table.shape.inputs) return;
    float value = weight_at(table, tokens_of(args.batch.tables, row.slot)[row.position], input);
    if (args.positions) value += weight_at(positions, row.position, input);
    args.out[size_t{blockIdx.x} * args.out_stride + input] = value;
}

__global__ void accept_kernel(accept_args args)
{
    take_turn();
    const uint32_t index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= args.span_count) return;
    const draft_span span = args.spans[index];
    args.accepted[index] = 0;
    if (span.slot == SLOT_NONE) return;

    uint32_t *drafts = tokens_of(args.tables, span.slot) + span.position + 1;
    const uint32_t *words = args.reports + span.report_first;
    for (uint32_t accepted = 0;; accepted++, words += span.row_words) {
        const auto *report = reinterpret_cast<const report_row *>(words);
        if (accepted < span.drafted && report->valid && report->token == drafts[accepted]) continue;
        drafts[accepted] = report->token;
        args.accepted[index] = accepted;
        return;
    }
}

__global__ void update_kernel(update_args args)
{
    take_turn();
    const uint32_t index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= args.count) return;
    const word_update update = args.updates[index];
    if (update.index != UINT32_MAX) args.words[update.index] = update.value;
}

} // namespace

void cuda_embed(backend *backend, const embed_args *args)
{
    CHECK(!args->table->coding.reordered);
    const dim3 grid(args->batch.row_count, DIVIDE_UP(args->table->shape.inputs, THREADS));
    device_launch(device_of(backend), "embed", embed_kernel, {grid, THREADS}, *args, *args->table,
                  args->positions ? *args->positions : matrix{});
}

void cuda_accept(backend *backend, const accept_args *args)
{
    device_launch(device_of(backend), "accept", accept_kernel,
                  {dim3(DIVIDE_UP(args->span_count, THREADS)), THREADS}, *args);
}

void cuda_update(backend *backend, const update_args *args)
{
    device_launch(device_of(backend), "update", update_kernel,
                  {dim3(DIVIDE_UP(args->count, THREADS)), THREADS}, *args);
}
