#include "worker/model/loader.h"

#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "common/progress.h"
#include "kernels/math/numbers.h"
#include "worker/model/tensor_names.h"

/* A small piece stays in a cache between reading, hashing and packing. A large one is for where each
 * piece has a price: a wait for the device, or a read for each input of a transposed tensor. */
enum { SMALL_PIECE_BYTES = 1 << 20, LARGE_PIECE_BYTES = 8 << 20 };

/* A mapping whose tensors have been found: in a stack, those of one expert. A vector is a matrix with one
 * input. */
struct assembly {
    struct weight_mapping mapping;
    struct tensor tensors[MAX_PARTS];
    struct matrix_shape shape;
};

/* Numbers on the host. Strides count elements. */
struct grid {
    char *numbers;
    enum number_type type;
    size_t output_stride, input_stride;
};

static bool has_failed(const struct loader *loader)
{
    return loader->failure.kind != ERROR_NONE;
}

static char *resize(struct buffer *buffer, size_t bytes)
{
    if (bytes > buffer->size) buffer_extend(buffer, bytes - buffer->size);
    return buffer->data;
}

static uint32_t stack_height(const struct weight_mapping *mapping)
{
    return MAX(mapping->experts, 1);
}

/* With no inputs, the tensors are vectors. */
static bool find_tensors(struct loader *loader, struct assembly *assembly, const char *suffix,
                         uint32_t expert)
{
    const struct weight_mapping *mapping = &assembly->mapping;
    for (uint32_t i = 0; i < mapping->part_count && !has_failed(loader); i++) {
        const struct weight_part *part = &mapping->parts[i];
        struct tensor *tensor = &assembly->tensors[i];
        tensor->shape = mapping->transposed ? (struct tensor_shape){mapping->inputs, part->outputs}
                                            : (struct tensor_shape){part->outputs, mapping->inputs};
        char *name = expert_tensor_name(part->module, expert, suffix);
        loader->source->find(loader->source, name, tensor, &loader->failure);
        free(name);
    }
    return !has_failed(loader);
}

static bool find_shape(struct loader *loader, struct assembly *assembly, const char *suffix)
{
    const struct weight_mapping *mapping = &assembly->mapping;
    struct matrix_shape *shape = &assembly->shape;
    shape->inputs = mapping->columns.count;
    shape->experts = mapping->experts;
    shape->whole_outputs = mapping->whole_outputs ? mapping->whole_outputs : mapping->parts[0].outputs;
    for (uint32_t i = 0; i < mapping->part_count; i++) shape->outputs += mapping->parts[i].taken.count;
    for (uint32_t expert = 0; expert < stack_height(mapping); expert++) {
        if (!find_tensors(loader, assembly, suffix, expert)) return false;
        if (expert == 0) shape->type = assembly->tensors[0].type;
        /* Tensors of different types meet in the one that holds them all exactly. */
        for (uint32_t i = 0; i < mapping->part_count; i++)
            if (assembly->tensors[i].type != shape->type) shape->type = NUMBER_F32;
    }
    return true;
}

/* Reads a rectangle of a tensor to `to`, without gaps. */
static void read_rectangle(struct loader *loader, const struct tensor *tensor, struct share rows,
                           struct share columns, char *to)
{
    const size_t element_bytes = number_bytes(tensor->type);
    const size_t stride_bytes = MAX(tensor->shape.columns, 1) * element_bytes;
    const size_t row_bytes = columns.count * element_bytes;
    const size_t start = rows.first * stride_bytes + columns.first * element_bytes;
    const uint32_t rows_per_read = row_bytes == stride_bytes ? rows.count : 1;
    for (uint32_t row = 0; row < rows.count && !has_failed(loader); row += rows_per_read)
        loader->source->read(loader->source, tensor, start + row * stride_bytes, rows_per_read * row_bytes,
                             to + row * row_bytes, &loader->failure);
}

static void copy_number(struct grid to, size_t to_index, struct grid from, size_t from_index)
{
    if (to.type == NUMBER_F32)
        ((float *)to.numbers)[to_index] = number_read(from.numbers, from.type, from_index);
    else
        ((uint16_t *)to.numbers)[to_index] = ((const uint16_t *)from.numbers)[from_index];
}

/* `to` has the type of `from`, or floats. */
static void copy_grid(struct grid to, struct grid from, uint32_t outputs, uint32_t inputs)
{
    const size_t element_bytes = number_bytes(to.type);
    for (size_t output = 0; output < outputs; output++) {
        const size_t to_row = output * to.output_stride, from_row = output * from.output_stride;
        if (to.type == from.type && from.input_stride == 1)
            memcpy(to.numbers + to_row * element_bytes, from.numbers + from_row * element_bytes,
                   inputs * element_bytes);
        else
            for (size_t input = 0; input < inputs; input++)
                copy_number(to, to_row + input, from, from_row + input * from.input_stride);
    }
}

static void read_outputs(struct loader *loader, const struct weight_mapping *mapping,
                         const struct tensor *tensor, struct share outputs, struct grid to)
{
    const struct share inputs = mapping->columns;
    if (!mapping->transposed && to.type == tensor->type && to.output_stride == inputs.count) {
        read_rectangle(loader, tensor, outputs, inputs, to.numbers);
        return;
    }
    char *stored = resize(&loader->stored, number_bytes(tensor->type) * outputs.count * inputs.count);
    if (mapping->transposed) {
        read_rectangle(loader, tensor, inputs, outputs, stored);
        copy_grid(to, (struct grid){stored, tensor->type, 1, outputs.count}, outputs.count, inputs.count);
    } else {
        read_rectangle(loader, tensor, outputs, inputs, stored);
        copy_grid(to, (struct grid){stored, tensor->type, inputs.count, 1}, outputs.count, inputs.count);
    }
}

/* How many of a part's outputs come before `output` of the matrix. They lie `step` apart from `start`. */
static uint32_t outputs_before(const struct weight_part *part, uint32_t start, uint32_t step, uint32_t output)
{
    return output <= start ? 0 : MIN(DIVIDE_UP(output - start, step), part->taken.count);
}

static size_t output_bytes(const struct matrix_shape *shape)
{
    return shape->inputs * number_bytes(shape->type);
}

/* Fills `numbers` with the matrix's [piece.count, inputs]. */
static void assemble(struct loader *loader, const struct assembly *assembly, struct share piece,
                     char *numbers)
{
    const struct weight_mapping *mapping = &assembly->mapping;
    const struct matrix_shape *shape = &assembly->shape;
    const size_t row_bytes = output_bytes(shape);
    const uint32_t step = mapping->interleaved ? mapping->part_count : 1;
    for (uint32_t i = 0, start = 0; i < mapping->part_count; i++) {
        const struct weight_part *part = &mapping->parts[i];
        const uint32_t first = outputs_before(part, start, step, piece.first);
        const uint32_t end = outputs_before(part, start, step, piece.first + piece.count);
        if (first < end) {
            char *row = numbers + (start + first * step - piece.first) * row_bytes;
            read_outputs(loader, mapping, &assembly->tensors[i],
                         (struct share){part->taken.first + first, end - first},
                         (struct grid){row, shape->type, (size_t)step * shape->inputs, 1});
        }
        start += mapping->interleaved ? 1 : part->taken.count;
    }
    float *vector = (float *)numbers;
    for (uint32_t i = 0; mapping->factor && i < piece.count; i++)
        vector[i] = vector[i] * mapping->factor + mapping->addend;
}

/* The result is valid until the next call. */
static const void *assemble_piece(struct loader *loader, const struct assembly *assembly, struct share piece)
{
    char *numbers = resize(&loader->piece, piece.count * output_bytes(&assembly->shape));
    assemble(loader, assembly, piece, numbers);
    return numbers;
}

static struct matrix *create_matrix(struct loader *loader, const struct assembly *assembly,
                                    enum matrix_format format)
{
    struct matrix_shape shape = assembly->shape;
    shape.format = format;
    struct matrix *matrix = device_create_matrix(loader->device, &shape);
    if (!matrix && !device_finish(loader->device, &loader->failure))
        error_prefix(&loader->failure, "%s", assembly->mapping.parts[0].module);
    return matrix;
}

static struct destination *add_destination(struct loader *loader, const struct assembly *assembly,
                                           const char *suffix)
{
    struct arena *arena = &loader->device->arena;
    struct destination *added = ARENA_NEW(arena, struct destination);
    *added = (struct destination){.mapping = assembly->mapping,
                                  .suffix = arena_copy(arena, span_of(suffix)).data,
                                  .shape = assembly->shape};
    for (uint32_t i = 0; i < added->mapping.part_count; i++)
        added->mapping.parts[i].module = arena_copy(arena, span_of(added->mapping.parts[i].module)).data;
    struct tensor_source *source = loader->source;
    *(source->destinations ? &source->last_destination->next : &source->destinations) = added;
    return source->last_destination = added;
}

static uint32_t outputs_in(size_t piece_bytes, const struct matrix_shape *shape)
{
    return (uint32_t)DIVIDE_UP(piece_bytes, output_bytes(shape) * MATRIX_FILL_UNIT) * MATRIX_FILL_UNIT;
}

static void fill_piece(struct device *device, const struct destination *destination, uint32_t expert,
                       struct share piece, const void *numbers)
{
    if (destination->vector)
        device_send(device, destination->vector + (size_t)expert * destination->shape.outputs + piece.first,
                    numbers, piece.count * sizeof(float));
    for (size_t i = 0; i < COUNT_OF(destination->matrices); i++)
        if (destination->matrices[i])
            device->ops->matrix_fill(device->backend, destination->matrices[i], expert, piece.first,
                                     piece.count, numbers);
    progress_note();
}

static void fill(struct loader *loader, struct assembly *assembly, const struct destination *destination)
{
    const struct matrix_shape *shape = &assembly->shape;
    const bool small = loader->device->backend->shares_host_memory && !assembly->mapping.transposed;
    const uint32_t piece_outputs = outputs_in(small ? SMALL_PIECE_BYTES : LARGE_PIECE_BYTES, shape);
    for (uint32_t expert = 0; expert < stack_height(&assembly->mapping); expert++) {
        if (!find_tensors(loader, assembly, destination->suffix, expert)) return;
        for (uint32_t first = 0; first < shape->outputs; first += piece_outputs) {
            const struct share piece = {first, MIN(piece_outputs, shape->outputs - first)};
            const void *numbers = assemble_piece(loader, assembly, piece);
            if (has_failed(loader)) return;
            fill_piece(loader->device, destination, expert, piece, numbers);
        }
    }
}

void loader_load_matrix(struct loader *loader, const struct weight_mapping *mapping, struct matrix **exact,
                        struct matrix **low_bit)
{
    struct assembly assembly = {.mapping = *mapping};
    if (mapping->columns.count == 0) assembly.mapping.columns.count = mapping->inputs;
    if (!find_shape(loader, &assembly, ".weight")) return;
    struct destination *destination = add_destination(loader, &assembly, ".weight");
    if (exact) *exact = destination->matrices[0] = create_matrix(loader, &assembly, mapping->format);
    if (low_bit && exact && mapping->format == MATRIX_INT4)
        *low_bit = *exact;
    else if (low_bit)
        *low_bit = destination->matrices[1] = create_matrix(loader, &assembly, MATRIX_DRAFT);
    fill(loader, &assembly, destination);
}

const float *loader_load_vector(struct loader *loader, const struct weight_mapping *mapping,
                                const char *suffix)
{
    struct assembly assembly = {.mapping = *mapping};
    assembly.mapping.transposed = false;
    assembly.mapping.inputs = 0;
    assembly.mapping.columns = (struct share){0, 1};
    if (!find_shape(loader, &assembly, suffix)) return NULL;
    assembly.shape.type = NUMBER_F32;
    struct destination *destination = add_destination(loader, &assembly, suffix);
    destination->vector = device_allocate(loader->device, destination_bytes(destination), 1);
    fill(loader, &assembly, destination);
    return destination->vector;
}

bool loader_finish(struct loader *loader, struct error *err)
{
    buffer_free(&loader->piece);
    buffer_free(&loader->stored);
    if (has_failed(loader)) *err = loader->failure;
    return !has_failed(loader) && device_finish(loader->device, err);
}

/* ---- Loading again */

size_t destination_bytes(const struct destination *destination)
{
    return output_bytes(&destination->shape) * destination->shape.outputs *
           stack_height(&destination->mapping);
}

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

static void read_expert(struct loader *loader, const struct destination *destination, uint32_t expert,
                        char *to)
{
    const struct matrix_shape *shape = &destination->shape;
    struct assembly assembly = {.mapping = destination->mapping, .shape = *shape};
    if (!find_tensors(loader, &assembly, destination->suffix, expert)) return;
    for (uint32_t i = 0; i < assembly.mapping.part_count; i++)
        CHECK(shape->type == NUMBER_F32 || assembly.tensors[i].type == shape->type);
    const uint32_t piece_outputs =
        outputs_in(assembly.mapping.transposed ? LARGE_PIECE_BYTES : SMALL_PIECE_BYTES, shape);
    for (uint32_t first = 0; first < shape->outputs && !has_failed(loader); first += piece_outputs) {
        const struct share piece = {first, MIN(piece_outputs, shape->outputs - first)};
        char *numbers = to + first * output_bytes(shape);
        assemble(loader, &assembly, piece, numbers);
        if (!has_failed(loader) && !are_finite(numbers, shape->type, piece.count * output_bytes(shape)))
            refuse(loader, destination, expert, "holds NaN or infinity");
    }
}

bool destination_read(const struct destination *destination, struct tensor_source *source, void *to,
                      struct error *err)
{
    struct loader loader = {.source = source};
    const size_t expert_bytes = output_bytes(&destination->shape) * destination->shape.outputs;
    for (uint32_t expert = 0; expert < stack_height(&destination->mapping); expert++)
        read_expert(&loader, destination, expert, (char *)to + expert * expert_bytes);
    buffer_free(&loader.stored);
    if (has_failed(&loader)) *err = loader.failure;
    return !has_failed(&loader);
}

void destination_fill(const struct destination *destination, struct device *device, const void *numbers)
{
    const struct matrix_shape *shape = &destination->shape;
    const uint32_t piece_outputs = outputs_in(LARGE_PIECE_BYTES, shape);
    const char *from = numbers;
    for (uint32_t expert = 0; expert < stack_height(&destination->mapping); expert++)
        for (uint32_t first = 0; first < shape->outputs; first += piece_outputs) {
            const struct share piece = {first, MIN(piece_outputs, shape->outputs - first)};
            fill_piece(device, destination, expert, piece, from);
            from += piece.count * output_bytes(shape);
        }
}
