/* On the host, each expert has its order of inputs if it needs one, and then its outputs. */
#include "worker/model/destination.h"

#include "common/memory.h"
#include "common/progress.h"
#include "kernels/math/codes.h"
#include "worker/model/assembly.h"
#include "worker/model/tensor_names.h"

static size_t order_bytes(const struct matrix_shape *shape)
{
    return shape->coding.reordered ? shape->inputs * sizeof(uint32_t) : 0;
}

static size_t expert_bytes(const struct matrix_shape *shape)
{
    return order_bytes(shape) + matrix_output_bytes(shape) * shape->outputs;
}

size_t destination_bytes(const struct destination *destination)
{
    return expert_bytes(&destination->shape) * stack_height(&destination->mapping);
}

/* ---- Filling */

static void fill_matrix(const struct filling *filling, struct matrix *matrix, struct share piece,
                        const void *numbers)
{
    const struct device *device = filling->device;
    device->ops->matrix_fill(device->backend, matrix, filling->expert, piece.first, piece.count, numbers);
}

static const float *dequantize(const struct filling *filling, uint32_t count, const uint8_t *records)
{
    const struct matrix_shape *shape = &filling->destination->shape;
    float *floats = (float *)buffer_at_least(filling->floats, sizeof(float) * count * shape->inputs);
    for (size_t i = 0; i < count; i++)
        dequantize_record(records + i * matrix_output_bytes(shape), &shape->coding, shape->inputs,
                          filling->order, floats + i * shape->inputs);
    return floats;
}

void destination_fill_piece(const struct filling *filling, struct share piece, const void *numbers)
{
    const struct destination *destination = filling->destination;
    const struct matrix_shape *shape = &destination->shape;
    struct device *device = filling->device;
    if (destination->vector)
        device_send(device, destination->vector + (size_t)filling->expert * shape->outputs + piece.first,
                    numbers, piece.count * sizeof(float));
    if (destination->matrix && shape->coding.reordered && piece.first == 0)
        device->ops->matrix_reorder(device->backend, destination->matrix, filling->expert, filling->order);
    if (destination->matrix) fill_matrix(filling, destination->matrix, piece, numbers);
    if (destination->draft)
        fill_matrix(filling, destination->draft, piece,
                    shape->format == MATRIX_CODED ? dequantize(filling, piece.count, numbers) : numbers);
    progress_note();
}

void destination_fill(const struct destination *destination, struct device *device, const void *contents)
{
    const struct matrix_shape *shape = &destination->shape;
    const uint32_t piece_outputs = outputs_in(LARGE_PIECE_BYTES, shape);
    struct buffer floats = {0};
    for (uint32_t expert = 0; expert < stack_height(&destination->mapping); expert++) {
        const char *from = (const char *)contents + expert * expert_bytes(shape);
        const struct filling filling = {device, destination, expert,
                                        shape->coding.reordered ? (const uint32_t *)from : NULL, &floats};
        for (uint32_t first = 0; first < shape->outputs; first += piece_outputs)
            destination_fill_piece(&filling,
                                   (struct share){first, MIN(piece_outputs, shape->outputs - first)},
                                   from + order_bytes(shape) + first * matrix_output_bytes(shape));
    }
    buffer_free(&floats);
}

/* ---- Reading */

/* NaN and infinity have every bit of the exponent set, so adding its lowest bit carries into the sign. */
static bool are_finite(const char *numbers, enum number_type type, size_t bytes)
{
    static const struct {
        uint64_t exponents, lowest, signs;
    } masks[] = {
        [NUMBER_F32] = {0x7f8000007f800000, 0x0080000000800000, 0x8000000080000000},
        [NUMBER_BF16] = {0x7f807f807f807f80, 0x0080008000800080, 0x8000800080008000},
        [NUMBER_F16] = {0x7c007c007c007c00, 0x0400040004000400, 0x8000800080008000},
    };
    uint64_t word, carries = 0;
    size_t at = 0;
    for (; at + sizeof word <= bytes; at += sizeof word) {
        memcpy(&word, numbers + at, sizeof word);
        carries |= (word & masks[type].exponents) + masks[type].lowest;
    }
    word = 0;
    memcpy(&word, numbers + at, bytes - at);
    carries |= (word & masks[type].exponents) + masks[type].lowest;
    return (carries & masks[type].signs) == 0;
}

static void refuse(struct loader *loader, const struct destination *destination, uint32_t expert,
                   const char *fault)
{
    struct buffer names = {0};
    for (uint32_t i = 0; i < destination->mapping.part_count; i++) {
        char *name = expert_tensor_name(destination->mapping.parts[i].module, expert, destination->suffix);
        buffer_printf(&names, "%s%s", i ? " or " : "", name);
        free(name);
    }
    error_set(&loader->failure, ERROR_INVALID, "%s: %s", names.data, fault);
    buffer_free(&names);
}

static bool are_equal(struct coding a, struct coding b)
{
    return a.code == b.code && a.scale == b.scale && a.group_inputs == b.group_inputs &&
           a.has_zeros == b.has_zeros && a.reordered == b.reordered;
}

/* Whether a fresh start would make the same matrix of these parts, and so give the same bits. */
static bool is_quantised_alike(struct loader *loader, const struct destination *destination)
{
    struct weight_mapping mapping = destination->mapping;
    struct coding coding;
    const bool coded = mapping_agreement(loader, &mapping, &coding) == ALL_CODED_ALIKE;
    if (coded != (destination->shape.format == MATRIX_CODED)) return false;
    if (coded && !are_equal(coding, destination->shape.coding)) return false;
    mapping.part_count += mapping.stops_short;
    return loader_fusible_parts(loader, &mapping) == destination->mapping.part_count;
}

static void refuse_quantisation(struct loader *loader, const struct destination *destination, uint32_t expert)
{
    if (!loader_has_failed(loader))
        refuse(loader, destination, expert,
               "not quantised as the served model is there; the codes, groups, type of scales, zero points "
               "and use of g_idx must stay");
}

static void read_expert(struct loader *loader, const struct destination *destination, uint32_t expert,
                        char *to)
{
    const struct matrix_shape *shape = &destination->shape;
    struct assembly assembly = {destination->mapping, destination->suffix, .shape = *shape};
    if (!assembly_find_expert(loader, &assembly, expert)) return;
    for (uint32_t i = 0; i < assembly.mapping.part_count; i++)
        if (shape->type != NUMBER_F32 && assembly.tensors[i].type != shape->type)
            refuse_quantisation(loader, destination, expert);
    if (shape->coding.reordered) assembly_read_order(loader, &assembly, (uint32_t *)to);
    const uint32_t piece_outputs = outputs_in(assembly_piece_bytes(&assembly), shape);
    const size_t output_bytes = matrix_output_bytes(shape);
    for (uint32_t first = 0; first < shape->outputs && !loader_has_failed(loader); first += piece_outputs) {
        const struct share piece = {first, MIN(piece_outputs, shape->outputs - first)};
        char *numbers = to + order_bytes(shape) + first * output_bytes;
        assembly_read(loader, &assembly, piece, numbers);
        if (shape->format == MATRIX_PLAIN && !loader_has_failed(loader) &&
            !are_finite(numbers, shape->type, piece.count * output_bytes))
            refuse(loader, destination, expert, "holds NaN or infinity");
    }
}

bool destination_read(const struct destination *destination, struct tensor_source *source, void *to,
                      struct error *err)
{
    struct loader loader = {.source = source};
    if (!is_quantised_alike(&loader, destination)) refuse_quantisation(&loader, destination, 0);
    for (uint32_t expert = 0; expert < stack_height(&destination->mapping); expert++)
        read_expert(&loader, destination, expert, (char *)to + expert * expert_bytes(&destination->shape));
    return loader_finish(&loader, err);
}
