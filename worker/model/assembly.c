#include "worker/model/assembly.h"

#include "common/memory.h"
#include "kernels/math/codes.h"
#include "kernels/math/numbers.h"
#include "worker/model/tensor_names.h"

/* Numbers on the host. Strides count elements. */
struct grid {
    char *numbers;
    enum number_type type;
    size_t output_stride, input_stride;
};

/* ---- Finding */

static struct coded_weights find_codes(struct loader *loader, const struct weight_mapping *mapping,
                                       const struct weight_part *part, uint32_t expert)
{
    struct coded_weights codes = {0};
    if (!loader->source->find_codes || mapping->inputs == 0 || loader_has_failed(loader)) return codes;
    char *module = expert_tensor_name(part->module, expert, "");
    const struct module_request request = {module, part->outputs, mapping->inputs, mapping->transposed};
    if (loader->source->find_codes(loader->source, &request, &codes, &loader->failure) && codes.handle &&
        mapping->is_table)
        error_set(&loader->failure, ERROR_UNSUPPORTED, "%s: a quantised embedding is not supported", module);
    free(module);
    return codes;
}

/* Makes `shared` hold `other` too, if that takes no more than wider scales, zeros or an order. */
static bool widen(struct coding *shared, struct coding other)
{
    if (shared->scale != other.scale) shared->scale = SCALE_F32;
    shared->has_zeros |= other.has_zeros;
    shared->reordered |= other.reordered;
    return shared->code == other.code && shared->group_inputs == other.group_inputs;
}

enum agreement mapping_agreement(struct loader *loader, const struct weight_mapping *mapping,
                                 struct coding *coding)
{
    const struct coded_weights first = find_codes(loader, mapping, &mapping->parts[0], 0);
    *coding = first.coding;
    for (uint32_t expert = 0; expert < stack_height(mapping); expert++) {
        uint64_t order_hash = 0;
        for (uint32_t i = 0; i < mapping->part_count; i++) {
            const struct coded_weights codes = find_codes(loader, mapping, &mapping->parts[i], expert);
            if (i == 0) order_hash = codes.order_hash;
            if (!codes.handle != !first.handle || codes.order_hash != order_hash ||
                !widen(coding, codes.coding))
                return CODED_UNALIKE;
        }
    }
    return first.handle ? ALL_CODED_ALIKE : ALL_PLAIN;
}

/* With no inputs, the tensors are vectors. */
bool assembly_find_expert(struct loader *loader, struct assembly *assembly, uint32_t expert)
{
    const struct weight_mapping *mapping = &assembly->mapping;
    for (uint32_t i = 0; i < mapping->part_count; i++) {
        const struct weight_part *part = &mapping->parts[i];
        assembly->codes[i] = find_codes(loader, mapping, part, expert);
        struct tensor *tensor = &assembly->tensors[i];
        *tensor = (struct tensor){.taps = mapping->taps, .type = NUMBER_F32};
        if (assembly->codes[i].handle || loader_has_failed(loader)) continue;
        tensor->shape = mapping->transposed ? (struct tensor_shape){mapping->inputs, part->outputs}
                                            : (struct tensor_shape){part->outputs, mapping->inputs};
        char *name = expert_tensor_name(part->module, expert, assembly->suffix);
        loader->source->find(loader->source, name, tensor, &loader->failure);
        free(name);
    }
    return !loader_has_failed(loader);
}

bool assembly_find_shape(struct loader *loader, struct assembly *assembly)
{
    const struct weight_mapping *mapping = &assembly->mapping;
    struct matrix_shape *shape = &assembly->shape;
    *shape = (struct matrix_shape){.outputs = mapping_outputs(mapping),
                                   .inputs = mapping->columns.count,
                                   .whole_outputs = mapping->whole_outputs ? mapping->whole_outputs
                                                                           : mapping->parts[0].outputs,
                                   .experts = mapping->experts};
    if (mapping_agreement(loader, mapping, &shape->coding) == ALL_CODED_ALIKE) {
        shape->format = MATRIX_CODED;
        return !loader_has_failed(loader);
    }
    shape->coding = (struct coding){0};
    for (uint32_t expert = 0; expert < stack_height(mapping); expert++) {
        if (!assembly_find_expert(loader, assembly, expert)) return false;
        if (expert == 0) shape->type = assembly->tensors[0].type;
        /* Tensors of different types meet in the one that holds them all exactly. */
        for (uint32_t i = 0; i < mapping->part_count; i++)
            if (assembly->tensors[i].type != shape->type) shape->type = NUMBER_F32;
    }
    return true;
}

/* ---- Numbers */

/* Reads a rectangle of a tensor to `to`, without gaps. */
static void read_rectangle(struct loader *loader, const struct tensor *tensor, struct share rows,
                           struct share columns, char *to)
{
    const size_t element_bytes = number_bytes(tensor->type);
    const size_t stride_bytes = MAX(tensor->shape.columns, 1) * element_bytes;
    const size_t row_bytes = columns.count * element_bytes;
    const size_t start = rows.first * stride_bytes + columns.first * element_bytes;
    const uint32_t rows_per_read = row_bytes == stride_bytes ? rows.count : 1;
    for (uint32_t row = 0; row < rows.count && !loader_has_failed(loader); row += rows_per_read)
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
    char *stored =
        buffer_at_least(&loader->stored, number_bytes(tensor->type) * outputs.count * inputs.count);
    if (mapping->transposed) {
        read_rectangle(loader, tensor, inputs, outputs, stored);
        copy_grid(to, (struct grid){stored, tensor->type, 1, outputs.count}, outputs.count, inputs.count);
    } else {
        read_rectangle(loader, tensor, outputs, inputs, stored);
        copy_grid(to, (struct grid){stored, tensor->type, inputs.count, 1}, outputs.count, inputs.count);
    }
}

/* ---- Codes */

void dequantize_record(const uint8_t *record, const struct coding *coding, uint32_t inputs,
                       const uint32_t *order, float *to)
{
    const struct record_layout layout = record_layout_for(coding, inputs);
    const uint8_t *codes = record + layout.codes_offset;
    const enum code_type type = coding->code;
    float values[1 << 8];
    for (uint32_t code = 0; code < 1U << code_bits(type); code++) values[code] = code_value(type, code);
    for (uint32_t group = 0, place = 0; group < layout.groups; group++) {
        const float zero = (float)record_zero(record, coding, layout, group),
                    scale = record_scale(record, group);
        for (const uint32_t end = MIN(place + coding->group_inputs, inputs); place < end; place++)
            to[coding->reordered ? order[place] : place] =
                (values[code_read(codes, type, place)] - zero) * scale;
    }
}

static void read_order(struct loader *loader, const struct coded_weights *codes, uint32_t *order)
{
    if (!loader_has_failed(loader))
        loader->source->read_order(loader->source, codes, order, &loader->failure);
}

void assembly_read_order(struct loader *loader, const struct assembly *assembly, uint32_t *order)
{
    read_order(loader, &assembly->codes[0], order);
}

static void read_records(struct loader *loader, const struct coded_weights *codes, struct records_args args)
{
    if (!loader_has_failed(loader))
        loader->source->read_records(loader->source, codes, &args, &loader->failure);
}

static void read_as_floats(struct loader *loader, const struct coded_weights *codes, uint32_t inputs,
                           struct share outputs, struct grid to)
{
    const size_t record_bytes = record_layout_for(&codes->coding, inputs).bytes;
    uint8_t *records = (uint8_t *)buffer_at_least(&loader->stored, outputs.count * record_bytes);
    uint32_t *order = (uint32_t *)buffer_at_least(&loader->order, inputs * sizeof *order);
    read_order(loader, codes, order);
    read_records(loader, codes,
                 (struct records_args){records, record_bytes, outputs.first, outputs.count, &codes->coding});
    for (size_t i = 0; i < outputs.count && !loader_has_failed(loader); i++)
        dequantize_record(records + i * record_bytes, &codes->coding, inputs, order,
                          (float *)to.numbers + i * to.output_stride);
}

/* ---- Pieces */

uint32_t outputs_in(size_t piece_bytes, const struct matrix_shape *shape)
{
    return (uint32_t)DIVIDE_UP(piece_bytes, matrix_output_bytes(shape) * MATRIX_FILL_UNIT) * MATRIX_FILL_UNIT;
}

size_t assembly_piece_bytes(const struct assembly *assembly)
{
    const struct coded_weights *codes = &assembly->codes[0];
    const bool transposed = codes->handle ? codes->transposed : assembly->mapping.transposed;
    return transposed ? LARGE_PIECE_BYTES : SMALL_PIECE_BYTES;
}

/* Some outputs of a part, which go to every `step`th row from `to` on. */
static void read_part(struct loader *loader, const struct assembly *assembly, uint32_t part,
                      struct share outputs, char *to, size_t step)
{
    const struct matrix_shape *shape = &assembly->shape;
    const struct coded_weights *codes = &assembly->codes[part];
    const struct grid grid = {to, shape->type, step * shape->inputs, 1};
    if (shape->format == MATRIX_CODED)
        read_records(loader, codes,
                     (struct records_args){to, step * matrix_output_bytes(shape), outputs.first,
                                           outputs.count, &shape->coding});
    else if (codes->handle)
        read_as_floats(loader, codes, shape->inputs, outputs, grid);
    else
        read_outputs(loader, &assembly->mapping, &assembly->tensors[part], outputs, grid);
}

/* A vector is small, and its picks may have no neighbours, so it is read whole. */
static void pick_numbers(struct loader *loader, const struct tensor *tensor, const uint32_t *picked,
                         uint32_t count, float *to, size_t step)
{
    char *stored = buffer_at_least(&loader->stored, number_bytes(tensor->type) * tensor->shape.rows);
    read_rectangle(loader, tensor, (struct share){0, tensor->shape.rows}, (struct share){0, 1}, stored);
    for (uint32_t i = 0; i < count && !loader_has_failed(loader); i++)
        to[i * step] = number_read(stored, tensor->type, picked[i]);
}

/* As read_part, for those of the first part. */
static void read_picked(struct loader *loader, const struct assembly *assembly, const uint32_t *picked,
                        uint32_t count, char *to, size_t step)
{
    if (assembly->mapping.inputs == 0) {
        pick_numbers(loader, &assembly->tensors[0], picked, count, (float *)to, step);
        return;
    }
    for (uint32_t first = 0, end = 1; first < count; first = end++) {
        while (end < count && picked[end] == picked[end - 1] + 1) end++;
        read_part(loader, assembly, 0, (struct share){picked[first], end - first},
                  to + first * step * matrix_output_bytes(&assembly->shape), step);
    }
}

/* How many of a part's outputs come before `output` of the matrix. They lie `step` apart from `start`. */
static uint32_t outputs_before(const struct weight_part *part, uint32_t start, uint32_t step, uint32_t output)
{
    return output <= start ? 0 : MIN(DIVIDE_UP(output - start, step), part->taken.count);
}

void assembly_read(struct loader *loader, const struct assembly *assembly, struct share piece, char *to)
{
    const struct weight_mapping *mapping = &assembly->mapping;
    const size_t row_bytes = matrix_output_bytes(&assembly->shape);
    const uint32_t step = mapping->interleaved ? mapping->part_count : 1;
    for (uint32_t i = 0, start = 0; i < mapping->part_count; i++) {
        const struct weight_part *part = &mapping->parts[i];
        const uint32_t first = outputs_before(part, start, step, piece.first);
        const uint32_t end = outputs_before(part, start, step, piece.first + piece.count);
        if (first < end) {
            char *place = to + (start + first * step - piece.first) * row_bytes;
            if (i == 0 && mapping->picked)
                read_picked(loader, assembly, mapping->picked + first, end - first, place, step);
            else
                read_part(loader, assembly, i, (struct share){part->taken.first + first, end - first}, place,
                          step);
        }
        start += mapping->interleaved ? 1 : part->taken.count;
    }
    float *vector = (float *)to;
    for (uint32_t i = 0; mapping->factor != 0 && i < piece.count; i++)
        vector[i] = vector[i] * mapping->factor + mapping->addend;
}
