#include "worker/model/quantized/unpack.h"

#include <xxhash.h>

#include "common/memory.h"
#include "kernels/math/codes.h"

enum {
    SCAN_OUTPUTS = 1024,
    TILE_OUTPUTS = 16, /* A cache line of words, when they are transposed. */
    WORD_NIBBLES = 8,
    WHOLE_READ_BYTES = 4 << 20,
    WHOLE_READ_SHARES = 8,
};

/* The rows of a grid that some outputs need, on the host. */
struct window {
    const struct stored_grid *grid;
    const uint8_t *bytes;
    uint32_t first_row;
    size_t row_stride_bytes, column_stride_bytes;
};

/* The records that are being filled. */
struct job {
    const struct quantized_module *module;
    struct records_args args;
    struct record_layout layout;
    struct window window;
};

/* ---- Reading */

static uint32_t row_of(const struct stored_grid *grid, uint32_t output)
{
    return (grid->first_output + output) / grid->row_outputs;
}

/* Some rows of a transposed grid take a read for each column. A rank's share of an expert is far quicker to
 * get in one read of the whole. */
static bool is_read_whole(const struct stored_grid *grid, size_t rows)
{
    return grid->transposed && rows * WHOLE_READ_SHARES >= grid->rows &&
           (size_t)grid->rows * grid->columns * grid->element_bytes <= WHOLE_READ_BYTES;
}

/* It lasts until the next is opened. */
static bool open_window(struct unpacker *unpacker, const struct stored_grid *grid, uint32_t first_output,
                        uint32_t outputs, struct window *window, struct error *err)
{
    uint32_t first = row_of(grid, first_output);
    size_t rows = row_of(grid, first_output + outputs - 1) + 1 - first;
    if (is_read_whole(grid, rows)) {
        first = 0;
        rows = grid->rows;
    }
    const size_t element = grid->element_bytes, row_bytes = grid->columns * element;
    uint8_t *to = (uint8_t *)buffer_at_least(&unpacker->stored, rows * row_bytes);
    *window = grid->transposed ? (struct window){grid, to, first, element, rows * element}
                               : (struct window){grid, to, first, row_bytes, element};
    if (!grid->transposed || rows == grid->rows)
        return unpacker->read(unpacker->context, grid->item, first * row_bytes, rows * row_bytes, to, err);
    for (size_t column = 0; column < grid->columns; column++)
        if (!unpacker->read(unpacker->context, grid->item, (column * grid->rows + first) * element,
                            rows * element, to + column * rows * element, err))
            return false;
    return true;
}

static const uint8_t *row_at(const struct window *window, uint32_t output)
{
    return window->bytes + (row_of(window->grid, output) - window->first_row) * window->row_stride_bytes;
}

static uint32_t word_at(const uint8_t *bytes)
{
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

/* Of an element of 1, 2 or 4 bytes. */
static uint32_t element_bits(const struct window *window, const uint8_t *row, uint32_t column)
{
    const uint8_t *element = row + column * window->column_stride_bytes;
    if (window->grid->element_bytes == 4) return word_at(element);
    return window->grid->element_bytes == 2 ? (uint32_t)(element[0] | element[1] << 8) : element[0];
}

static int64_t integer_at(const struct window *vector, uint32_t index)
{
    const uint8_t *element = vector->bytes + index * vector->column_stride_bytes;
    if (vector->grid->element_bytes == 4) return (int32_t)word_at(element);
    int64_t integer;
    memcpy(&integer, element, sizeof integer);
    return integer;
}

/* Which of a word's nibbles AWQ gives to each of its outputs. */
static uint32_t awq_place(uint32_t output)
{
    return output % WORD_NIBBLES / 2 + output % 2 * (WORD_NIBBLES / 2);
}

/* ---- Scales and zeros */

/* The job's record number `index`. */
static uint8_t *record_at(const struct job *job, uint32_t index)
{
    return (uint8_t *)job->args.to + index * job->args.stride_bytes;
}

static bool fill_scales(const struct job *job, struct error *err)
{
    static const float greatest[] = {[CODE_INT8] = 255, [CODE_INT4] = 15, [CODE_FP8] = 448, [CODE_FP4] = 6};
    for (uint32_t i = 0; i < job->args.count; i++) {
        const uint8_t *row = row_at(&job->window, job->args.first + i);
        for (uint32_t group = 0; group < job->layout.groups; group++) {
            const float scale =
                scale_from_bits(job->module->scale_type, element_bits(&job->window, row, group));
            if (!float_is_finite(scale * greatest[job->module->form.code]))
                return grid_refuse(job->window.grid, err,
                                   "holds NaN or infinity, or a scale that could make a weight infinite");
            memcpy(record_at(job, i) + group * sizeof scale, &scale, sizeof scale);
        }
    }
    return true;
}

/* On the scale of the records' codes. It may lie outside their range. */
static uint32_t zero_at(const struct quantized_form *form, const struct window *zeros, uint32_t output,
                        uint32_t group)
{
    uint32_t bits = element_bits(zeros, row_at(zeros, output), group);
    if (zeros->grid->element_bytes == 1) return (uint32_t)(int8_t)bits + usual_zero(form->code);
    const uint32_t width = code_bits(form->code);
    /* GPTQModel subtracts from whole words, so a zero of 0 has borrowed from its neighbour. */
    if (form->zeros_less_one) bits += width == 4 ? 0x11111111 : 0x01010101;
    const uint32_t place =
        form->packing == PACKING_AWQ ? awq_place(output) : output % zeros->grid->row_outputs;
    return bits >> place * width & ((1U << width) - 1);
}

static bool fill_zeros(const struct job *job, struct error *err)
{
    const struct quantized_form *form = &job->module->form;
    const bool are_stored = job->module->tensors[MODULE_ZEROS].item != NULL;
    for (uint32_t i = 0; i < job->args.count; i++)
        for (uint32_t group = 0; group < job->layout.groups; group++) {
            const uint32_t zero =
                are_stored ? zero_at(form, &job->window, job->args.first + i, group) : usual_zero(form->code);
            if (zero >> code_bits(form->code))
                return grid_refuse(job->window.grid, err,
                                   "holds a zero point outside the range of the codes");
            record_at(job, i)[job->layout.zeros_offset + group] = (uint8_t)zero;
        }
    return true;
}

/* Symmetric checkpoints store zeros too, which a device need not keep. */
static bool find_unusual_zero(struct unpacker *unpacker, const struct quantized_module *module, bool *found,
                              struct error *err)
{
    const struct stored_grid *zeros = &module->tensors[MODULE_ZEROS];
    for (uint32_t first = 0; zeros->item && !*found && first < module->outputs; first += SCAN_OUTPUTS) {
        const uint32_t count = MIN(module->outputs - first, (uint32_t)SCAN_OUTPUTS);
        struct window window;
        if (!open_window(unpacker, zeros, first, count, &window, err)) return false;
        for (uint32_t output = first; output < first + count && !*found; output++)
            for (uint32_t group = 0; group < zeros->columns; group++)
                *found |= zero_at(&module->form, &window, output, group) != usual_zero(module->form.code);
    }
    return !*found || usual_zero(module->form.code) ||
           grid_refuse(zeros, err, "holds a zero point that is not 0, which floats cannot have");
}

/* ---- Codes */

static uint8_t *codes_at(const struct job *job, uint32_t index)
{
    return record_at(job, index) + job->layout.codes_offset;
}

static void copy_rows(const struct job *job)
{
    for (uint32_t i = 0; i < job->args.count; i++)
        memcpy(codes_at(job, i), row_at(&job->window, job->args.first + i), job->window.row_stride_bytes);
}

/* Inlined for each size of element. */
static inline void copy_columns(const struct job *job, size_t element_bytes)
{
    const size_t columns = job->window.grid->columns, stride_bytes = job->args.stride_bytes;
    for (uint32_t first = 0; first < job->args.count; first += TILE_OUTPUTS) {
        const uint32_t count = MIN(job->args.count - first, (uint32_t)TILE_OUTPUTS);
        const uint8_t *from = row_at(&job->window, job->args.first + first);
        uint8_t *to = codes_at(job, first);
        for (size_t column = 0; column < columns; column++, from += job->window.column_stride_bytes)
            for (uint32_t i = 0; i < count; i++)
                memcpy(to + i * stride_bytes + column * element_bytes, from + i * element_bytes,
                       element_bytes);
    }
}

/* Nibble j of word i changes places with nibble i of word j. */
static void transpose_nibbles(uint32_t words[WORD_NIBBLES])
{
    static const uint32_t masks[] = {0x0f0f0f0f, 0x00ff00ff, 0x0000ffff};
#pragma GCC unroll 3
    for (uint32_t level = 0; level < COUNT_OF(masks); level++)
#pragma GCC unroll 8
        for (uint32_t i = 0; i < WORD_NIBBLES; i++) {
            const uint32_t distance = 1U << level;
            if (i & distance) continue;
            const uint32_t changed = (words[i] >> 4 * distance ^ words[i + distance]) & masks[level];
            words[i] ^= changed << 4 * distance;
            words[i + distance] ^= changed;
        }
}

/* The inputs from `input` to `end`, of `count` outputs that share their words. */
static void copy_awq_words(const struct job *job, uint32_t first, uint32_t count, uint32_t input,
                           uint32_t end)
{
    const size_t from_stride = job->window.column_stride_bytes, to_stride = job->args.stride_bytes;
    const uint8_t *from = row_at(&job->window, first);
    uint8_t *to = codes_at(job, first - job->args.first);
    uint32_t places[WORD_NIBBLES];
    for (uint32_t i = 0; i < count; i++) places[i] = awq_place(first + i);
    for (; input < end; input += WORD_NIBBLES) {
        uint32_t words[WORD_NIBBLES];
#pragma GCC unroll 8
        for (uint32_t i = 0; i < WORD_NIBBLES; i++)
            words[i] = word_at(from + MIN(input + i, end - 1) * from_stride);
        transpose_nibbles(words);
        for (uint32_t i = 0; i < count; i++)
            memcpy(to + i * to_stride + input / 2, &words[places[i]], sizeof *words);
    }
}

/* In tiles of a cache line each way. */
static void copy_awq(const struct job *job)
{
    enum { TILE_CODES = TILE_OUTPUTS * WORD_NIBBLES };
    const uint32_t end = job->args.first + job->args.count, inputs = job->module->inputs;
    for (uint32_t tile = 0; tile < inputs; tile += TILE_CODES)
        for (uint32_t first = job->args.first, next; first < end; first = next) {
            next = MIN(ROUND_UP(first + 1, WORD_NIBBLES), end);
            copy_awq_words(job, first, next - first, tile, MIN(tile + TILE_CODES, inputs));
        }
}

static void copy_codes(const struct job *job)
{
    if (job->module->form.packing == PACKING_AWQ)
        copy_awq(job);
    else if (!job->window.grid->transposed)
        copy_rows(job);
    else if (job->window.grid->element_bytes == 1)
        copy_columns(job, 1);
    else
        copy_columns(job, sizeof(uint32_t));
}

/* Makes signed integers unsigned, and refuses FP8's NaN. Both go by words, to which records are padded. */
static bool settle_bytes(const struct job *job, struct error *err)
{
    const uint32_t signs = 0x80808080, inputs = job->module->inputs, padded = ROUND_UP(inputs, 4);
    const uint32_t flipped = job->module->form.code == CODE_INT8 ? signs : 0;
    uint32_t carries = 0;
    for (uint32_t i = 0; i < job->args.count; i++) {
        uint8_t *codes = codes_at(job, i);
        memset(codes + inputs, 0, padded - inputs);
        for (uint32_t at = 0; at < padded; at += 4) {
            const uint32_t word = word_at(codes + at) ^ flipped;
            carries |= (word & ~signs) + 0x01010101;
            memcpy(codes + at, &word, sizeof word);
        }
    }
    return flipped || !(carries & signs) || grid_refuse(job->window.grid, err, "holds NaN");
}

/* ---- Activation order */

static bool is_unset(const struct window *groups)
{
    for (uint32_t input = 0; input < groups->grid->columns; input++)
        if (integer_at(groups, input) != -1) return false;
    return true;
}

/* A stable sort of the inputs by group, each of which must then fill its own run. */
static bool sort_inputs(const struct quantized_module *module, const struct window *groups, uint32_t *order,
                        struct error *err)
{
    const uint32_t size = module->form.group_inputs, count = DIVIDE_UP(module->inputs, size);
    uint32_t *members = NEW_ARRAY(uint32_t, count), input = 0;
    for (; input < module->inputs; input++) {
        const int64_t group = integer_at(groups, input);
        if (group < 0 || group >= count || members[group] == MIN(size, module->inputs - group * size)) break;
        order[group * size + members[group]++] = input;
    }
    free(members);
    return input == module->inputs ||
           grid_refuse(groups->grid, err, "entry %u is %jd, but each group from 0 to %u must have %u inputs",
                       input, (intmax_t)integer_at(groups, input), count - 1, MIN(size, module->inputs));
}

bool unpack_order(struct unpacker *unpacker, const struct quantized_module *module, uint32_t *order,
                  struct error *err)
{
    const struct stored_grid *groups = &module->tensors[MODULE_GROUPS];
    for (uint32_t input = 0; input < module->inputs; input++) order[input] = input;
    if (!groups->item) return true;
    struct window window;
    if (!open_window(unpacker, groups, 0, 1, &window, err)) return false;
    /* compressed-tensors leaves it at -1 in a module that it has not ordered. */
    return (module->form.packing != PACKING_GPTQ && is_unset(&window)) ||
           sort_inputs(module, &window, order, err);
}

/* NULL on failure. */
static const uint32_t *read_order(struct unpacker *unpacker, const struct quantized_module *module,
                                  struct error *err)
{
    uint32_t *order = (uint32_t *)buffer_at_least(&unpacker->order, module->inputs * sizeof *order);
    return unpack_order(unpacker, module, order, err) ? order : NULL;
}

static bool is_in_order(const uint32_t *order, uint32_t inputs)
{
    for (uint32_t i = 0; i < inputs; i++)
        if (order[i] != i) return false;
    return true;
}

/* `spread` has room for a byte for each input, and one more. */
static void reorder_codes(uint8_t *codes, enum code_type type, const uint32_t *order, size_t inputs,
                          uint8_t *spread)
{
    if (code_bits(type) == 8) {
        memcpy(spread, codes, inputs);
        for (size_t i = 0; i < inputs; i++) codes[i] = spread[order[i]];
        return;
    }
    for (size_t i = 0; i < DIVIDE_UP(inputs, 2); i++) {
        spread[2 * i] = codes[i] & 0xf;
        spread[2 * i + 1] = codes[i] >> 4;
    }
    for (size_t i = 0; i < inputs / 2; i++)
        codes[i] = (uint8_t)(spread[order[2 * i]] | spread[order[2 * i + 1]] << 4);
    if (inputs % 2) codes[inputs / 2] = spread[order[inputs - 1]];
}

static bool apply_order(struct unpacker *unpacker, const struct job *job, struct error *err)
{
    const struct quantized_module *module = job->module;
    const uint32_t *order = read_order(unpacker, module, err);
    if (!order || is_in_order(order, module->inputs)) return order != NULL;
    uint8_t *spread = (uint8_t *)buffer_at_least(&unpacker->codes, module->inputs + 1);
    for (uint32_t i = 0; i < job->args.count; i++)
        reorder_codes(codes_at(job, i), module->form.code, order, module->inputs, spread);
    return true;
}

/* ---- Whole modules */

static bool check_stated_shape(struct unpacker *unpacker, const struct quantized_module *module,
                               struct error *err)
{
    const struct stored_grid *shape = &module->tensors[MODULE_SHAPE];
    if (!shape->item) return true;
    struct window window;
    if (!open_window(unpacker, shape, 0, 1, &window, err)) return false;
    const intmax_t outputs = integer_at(&window, 0), inputs = integer_at(&window, 1);
    return (outputs == module->outputs && inputs == module->inputs) ||
           grid_refuse(shape, err, "says [%jd, %jd], but config.json makes it [%u, %u]", outputs, inputs,
                       module->outputs, module->inputs);
}

bool unpack_coding(struct unpacker *unpacker, const struct quantized_module *module,
                   struct coded_weights *weights, struct error *err)
{
    struct coding coding = {module->form.code, module->scale_type, .group_inputs = module->form.group_inputs};
    const uint32_t *order = read_order(unpacker, module, err);
    if (!order || !check_stated_shape(unpacker, module, err) ||
        !find_unusual_zero(unpacker, module, &coding.has_zeros, err))
        return false;
    coding.reordered = !is_in_order(order, module->inputs);
    weights->coding = coding;
    weights->order_hash = coding.reordered ? XXH3_64bits(order, module->inputs * sizeof *order) : 0;
    weights->transposed = module->tensors[MODULE_CODES].transposed;
    return true;
}

static bool move_window(struct unpacker *unpacker, struct job *job, enum module_tensor tensor,
                        struct error *err)
{
    const struct stored_grid *grid = &job->module->tensors[tensor];
    return open_window(unpacker, grid, job->args.first, job->args.count, &job->window, err);
}

bool unpack_records(struct unpacker *unpacker, const struct quantized_module *module,
                    const struct records_args *args, struct error *err)
{
    struct job job = {module, *args, .layout = record_layout_for(args->coding, module->inputs)};
    if (!move_window(unpacker, &job, MODULE_SCALES, err) || !fill_scales(&job, err)) return false;
    const bool reads_zeros = args->coding->has_zeros && module->tensors[MODULE_ZEROS].item;
    if (reads_zeros && !move_window(unpacker, &job, MODULE_ZEROS, err)) return false;
    if (args->coding->has_zeros && !fill_zeros(&job, err)) return false;
    if (!move_window(unpacker, &job, MODULE_CODES, err)) return false;
    copy_codes(&job);
    return (module->form.packing != PACKING_BYTES || settle_bytes(&job, err)) &&
           (!args->coding->reordered || apply_order(unpacker, &job, err));
}

void unpacker_free(struct unpacker *unpacker)
{
    buffer_free(&unpacker->stored);
    buffer_free(&unpacker->order);
    buffer_free(&unpacker->codes);
}
