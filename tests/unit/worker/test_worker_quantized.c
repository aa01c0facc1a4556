/* Tensors are packed here one value at a time, by each format's definition, from weights that a formula
 * gives. The sizes end inside a word, a group and a block. */
#include <math.h>

#include "common/memory.h"
#include "common/numbers.h"
#include "kernels/math/formats.h"
#include "tests/unit/unit.h"
#include "tests/unit/worker/module_in_memory.h"
#include "tests/unit/worker/support.h"

enum { OUTPUTS = 44, INPUTS = 160, MOST_TENSORS = 6 };

enum layout { BYTES, TRANSPOSED_BYTES, SECOND_HALF, WORDS, NIBBLES, BLOCKS, GPTQ_1, GPTQ_2, AWQ };

struct scheme {
    const char *config; /* With single quotes for double ones. */
    enum layout layout;
    enum code_type code;
    const char *scale_type;
    uint32_t block, group;
    bool zeros, shuffled;
};

#define FP8 "'quant_method': 'fp8'"
#define FP8_BLOCKS FP8 ", 'weight_block_size': [32, 64]"
#define GPTQ "'quant_method': 'gptq', 'group_size': 64"
#define AWQ_64 "'quant_method': 'awq', 'group_size': 64"
#define COMPRESSED "'quant_method': 'compressed-tensors'"
#define GROUP(format, weights) "{'format': '" format "-quantized', 'weights': {" weights "}}"
#define ONE_GROUP(format, weights) COMPRESSED ", 'config_groups': {'a': " GROUP(format, weights) "}"
#define INT4_64 "'num_bits': 4, 'strategy': 'group', 'group_size': 64"

enum { FP8_BY_BLOCK, GPTQ_ORDERED, PACKED_ZEROS, MXFP4 };

static const struct scheme schemes[] = {
    [FP8_BY_BLOCK] = {FP8_BLOCKS, BYTES, CODE_FP8, "F32", 32, .group = 64},
    [GPTQ_ORDERED] = {GPTQ ", 'desc_act': true", GPTQ_1, CODE_INT4, "F16", 1, 64, true, true},
    [PACKED_ZEROS] = {ONE_GROUP("pack", INT4_64 ", 'symmetric': false"), WORDS, CODE_INT4, "BF16", 1, 64,
                      .zeros = true},
    [MXFP4] = {"'quant_method': 'mxfp4'", BLOCKS, CODE_FP4, "U8", 1, .group = 32},
    {FP8, BYTES, CODE_FP8, "BF16", OUTPUTS, .group = INPUTS},
    {FP8, BYTES, CODE_FP8, "F16", 1, .group = INPUTS},
    {FP8_BLOCKS, BYTES, CODE_FP8, "F8_E8M0", 32, .group = 64},
    {FP8_BLOCKS, TRANSPOSED_BYTES, CODE_FP8, "U8", 32, .group = 64},
    {FP8_BLOCKS, SECOND_HALF, CODE_FP8, "F32", 32, .group = 64},
    {GPTQ, GPTQ_1, CODE_INT4, "F16", 1, .group = 64},
    {GPTQ ", 'bits': 8", GPTQ_1, CODE_INT8, "F16", 1, 64, true, true},
    {GPTQ ", 'checkpoint_format': 'gptq_v2'", GPTQ_2, CODE_INT4, "BF16", 1, 64, .zeros = true},
    {GPTQ ", 'dynamic': {'+:m': {'bits': 8, 'group_size': -1}}", GPTQ_1, CODE_INT8, "F16", 1,
     .group = INPUTS},
    {AWQ_64 ", 'version': 'GEMM'", AWQ, CODE_INT4, "F16", 1, 64, .zeros = true},
    {AWQ_64 ", 'zero_point': false", AWQ, CODE_INT4, "F16", 1, 64, .zeros = true},
    {ONE_GROUP("pack", INT4_64 ", 'actorder': 'group'"), WORDS, CODE_INT4, "F32", 1, 64, .shuffled = true},
    {ONE_GROUP("pack", "'strategy': 'channel', 'symmetric': false"), WORDS, CODE_INT8, "F16", 1, INPUTS,
     .zeros = true},
    {ONE_GROUP("int", "'strategy': 'tensor', 'symmetric': false"), BYTES, CODE_INT8, "F32", OUTPUTS, INPUTS,
     .zeros = true},
    {ONE_GROUP("mxfp4-pack", "'type': 'float', 'num_bits': 4, 'group_size': 32"), NIBBLES, CODE_FP4, "U8", 1,
     .group = 32},
};

/* ---- The weights */

static uint32_t bits_of(const struct scheme *scheme)
{
    return scheme->code == CODE_INT4 || scheme->code == CODE_FP4 ? 4 : 8;
}

static bool is_integer(const struct scheme *scheme)
{
    return scheme->code == CODE_INT4 || scheme->code == CODE_INT8;
}

static uint32_t drawn(uint32_t row, uint32_t column, uint32_t limit)
{
    uint64_t state = (uint64_t)row << 32 | column;
    return random_below(&state, limit);
}

static uint32_t code_of(const struct scheme *scheme, uint32_t output, uint32_t input)
{
    const uint32_t code = drawn(output, input, 1U << bits_of(scheme));
    return scheme->code == CODE_FP8 && code % 128 == 127 ? 0 : code;
}

static uint32_t group_of(const struct scheme *scheme, uint32_t input)
{
    return (scheme->shuffled ? input * 37 % INPUTS : input) / scheme->group;
}

static uint32_t zero_of(const struct scheme *scheme, uint32_t row, uint32_t group)
{
    if (scheme->zeros) return drawn(row, INPUTS + group, 1U << bits_of(scheme));
    return is_integer(scheme) ? 1U << (bits_of(scheme) - 1) : 0;
}

static bool has_exponents(const struct scheme *scheme)
{
    return strchr(scheme->scale_type, '8') != NULL;
}

/* Every type holds it exactly, but F32's is no bf16. */
static float scale_of(const struct scheme *scheme, uint32_t row, uint32_t group)
{
    const float power = ldexpf(1, (int)drawn(row, 2 * INPUTS + group, 12) - 10);
    return has_exponents(scheme) ? power : power * (strcmp(scheme->scale_type, "F32") == 0 ? 1.01F : 1.25F);
}

static float small_float(uint32_t code, uint32_t bits, int fraction_bits, int bias)
{
    const uint32_t sign = 1U << (bits - 1), one = 1U << fraction_bits;
    const int exponent = (int)(code % sign / one);
    const float size =
        ldexpf((float)(code % one + (exponent ? one : 0)), MAX(exponent, 1) - bias - fraction_bits);
    return code & sign ? -size : size;
}

static float weight_of(const struct scheme *scheme, uint32_t output, uint32_t input)
{
    const uint32_t code = code_of(scheme, output, input), row = output / scheme->block,
                   group = group_of(scheme, input);
    const float value = scheme->code == CODE_FP8   ? small_float(code, 8, 3, 7)
                        : scheme->code == CODE_FP4 ? small_float(code, 4, 1, 1)
                                                   : (float)code - (float)zero_of(scheme, row, group);
    return value * scale_of(scheme, row, group);
}

/* ---- Packing */

struct file {
    const struct scheme *scheme;
    uint32_t outputs; /* Of both halves, if it has two. */
    struct stored_tensor tensors[MOST_TENSORS];
    size_t count;
    uint8_t data[1 << 15];
    size_t bytes;
};

static bool is_gptq(const struct scheme *scheme)
{
    return scheme->layout == GPTQ_1 || scheme->layout == GPTQ_2;
}

static bool is_transposed(const struct scheme *scheme)
{
    return is_gptq(scheme) || scheme->layout == AWQ || scheme->layout == TRANSPOSED_BYTES;
}

/* With no rows it is a vector. */
static struct stored_tensor *add(struct file *file, const char *name, const char *type,
                                 uint32_t element_bytes, uint32_t rows, uint32_t columns)
{
    struct stored_tensor *tensor = &file->tensors[file->count++];
    *tensor = (struct stored_tensor){name, type, .offset_bytes = file->bytes,
                                     .bytes = (uint64_t)MAX(rows, 1) * columns * element_bytes};
    const bool swaps = rows && is_transposed(file->scheme);
    if (file->scheme->layout == SECOND_HALF) tensor->shape[tensor->dimensions++] = 1;
    if (rows) tensor->shape[tensor->dimensions++] = swaps ? columns : rows;
    tensor->shape[tensor->dimensions++] = swaps ? rows : columns;
    safetensors_recognise_type(tensor);
    file->bytes += tensor->bytes;
    return tensor;
}

/* Adds to an element, whose row and column are those before any transposing. */
static void put(struct file *file, const struct stored_tensor *tensor, uint32_t row, uint32_t column,
                uint32_t value)
{
    const uint64_t width = tensor->shape[tensor->dimensions - 1];
    const uint64_t count = tensor->dimensions > 1 ? width * tensor->shape[tensor->dimensions - 2] : width;
    const size_t element_bytes = tensor->bytes / count;
    const bool swaps = tensor->dimensions > 1 && is_transposed(file->scheme);
    uint8_t *to = file->data + tensor->offset_bytes +
                  element_bytes * (swaps ? column * width + row : row * width + column);
    uint32_t sum = 0;
    memcpy(&sum, to, element_bytes);
    sum += value;
    memcpy(to, &sum, element_bytes);
}

/* Of an output within its word. */
static uint32_t shift_of(const struct scheme *scheme, uint32_t output)
{
    static const uint32_t awq[] = {0, 4, 1, 5, 2, 6, 3, 7};
    return scheme->layout == AWQ ? 4 * awq[output % 8] : output * bits_of(scheme) % 32;
}

static const char *codes_name(enum layout layout)
{
    static const char *const names[] = {[BYTES] = "m.weight",
                                        [TRANSPOSED_BYTES] = "m.weight",
                                        [SECOND_HALF] = "m.experts.gate_up_proj",
                                        [WORDS] = "m.weight_packed",
                                        [NIBBLES] = "m.weight_packed",
                                        [BLOCKS] = "m.weight_blocks"};
    return layout < COUNT_OF(names) ? names[layout] : "m.qweight";
}

static void pack_codes(struct file *file)
{
    const struct scheme *scheme = file->scheme;
    const bool in_words = scheme->layout == WORDS || is_gptq(scheme), is_awq = scheme->layout == AWQ;
    const uint32_t bytes = in_words || is_awq ? 4 : 1, each = is_awq ? 1 : 8 * bytes / bits_of(scheme);
    const char *type = bytes == 4 ? "I32" : each == 2 ? "U8" : is_integer(scheme) ? "I8" : "F8_E4M3";
    struct stored_tensor *codes = add(file, codes_name(scheme->layout), type, bytes,
                                      DIVIDE_UP(file->outputs, is_awq ? 8U : 1U), INPUTS / each);
    const uint32_t offset = strcmp(type, "I8") == 0 ? 128 : 0;
    for (uint32_t output = 0; output < file->outputs; output++)
        for (uint32_t input = 0; input < INPUTS; input++)
            put(file, codes, is_awq ? output / 8 : output, input / each,
                (code_of(scheme, output, input) - offset)
                    << (is_awq ? shift_of(scheme, output) : input % each * bits_of(scheme)));
    if (scheme->layout != BLOCKS) return;
    codes->shape[1] = INPUTS / 32;
    codes->shape[codes->dimensions++] = 16;
}

static void pack_scales(struct file *file)
{
    const struct scheme *scheme = file->scheme;
    const char *type = scheme->scale_type, *name = scheme->layout >= GPTQ_1 ? "m.scales" : "m.weight_scale";
    if (scheme->layout == BLOCKS) name = "m.weight_scales";
    if (scheme->layout == SECOND_HALF) name = "m.experts.gate_up_proj_scale_inv";
    const uint32_t bytes = has_exponents(scheme) ? 1 : strcmp(type, "F32") == 0 ? 4 : 2;
    const uint32_t rows = DIVIDE_UP(file->outputs, scheme->block), groups = DIVIDE_UP(INPUTS, scheme->group);
    const struct stored_tensor *scales = add(file, name, type, bytes, rows, groups);
    for (uint32_t i = 0; i < rows * groups; i++) {
        const float scale = scale_of(scheme, i / groups, i % groups);
        const uint32_t narrow = strcmp(type, "F16") == 0 ? f16_from_float(scale) : bf16_from_float(scale);
        put(file, scales, i / groups, i % groups,
            bytes == 1   ? (uint32_t)(127 + ilogbf(scale))
            : bytes == 2 ? narrow
                         : float_to_bits(scale));
    }
}

static void pack_zeros(struct file *file)
{
    const struct scheme *scheme = file->scheme;
    const bool packed = scheme->layout != BYTES;
    const uint32_t rows = DIVIDE_UP(OUTPUTS, scheme->block), groups = DIVIDE_UP(INPUTS, scheme->group);
    const uint32_t each = packed ? 32 / bits_of(scheme) : 1;
    const struct stored_tensor *zeros =
        add(file, scheme->layout >= GPTQ_1 ? "m.qzeros" : "m.weight_zero_point", packed ? "I32" : "I8",
            packed ? 4 : 1, DIVIDE_UP(rows, each), groups);
    for (uint32_t row = 0; row < rows; row++)
        for (uint32_t group = 0; group < groups; group++) {
            const uint32_t zero = zero_of(scheme, row, group) - (scheme->layout == GPTQ_1);
            put(file, zeros, row / each, group, packed ? zero << shift_of(scheme, row) : zero - 128);
        }
}

/* Its tensors are codes, scales, and then any zeros, g_idx and shape. */
static struct file pack(const struct scheme *scheme)
{
    struct file file = {scheme, .outputs = scheme->layout == SECOND_HALF ? 2 * OUTPUTS : OUTPUTS};
    pack_codes(&file);
    pack_scales(&file);
    if (scheme->zeros || is_gptq(scheme)) pack_zeros(&file);
    if (scheme->shuffled || is_gptq(scheme)) {
        const struct stored_tensor *groups =
            add(&file, is_gptq(scheme) ? "m.g_idx" : "m.weight_g_idx", "I32", 4, 0, INPUTS);
        for (uint32_t input = 0; input < INPUTS; input++)
            put(&file, groups, 0, input, group_of(scheme, input));
    }
    if (scheme->layout == WORDS) {
        const struct stored_tensor *shape = add(&file, "m.weight_shape", "I32", 4, 0, 2);
        put(&file, shape, 0, 0, OUTPUTS);
        put(&file, shape, 0, 1, INPUTS);
    }
    return file;
}

static float weights[OUTPUTS * INPUTS];

static bool unpack(struct file *file, const char *config, struct share outputs, struct coding *coding,
                   struct error *err)
{
    char *text = string_format("{'quantization_config': {%s}}", config);
    for (char *quote = text; (quote = strchr(quote, '\'')) != NULL;) *quote = '"';
    const struct folder_in_memory folder = {
        span_of(text), {file->tensors, file->count}, {(char *)file->data, file->bytes}};
    const enum layout layout = file->scheme->layout;
    const struct module_request request = {layout == SECOND_HALF ? "m.experts.0.up_proj" : "m", OUTPUTS,
                                           INPUTS, layout == TRANSPOSED_BYTES};
    const bool ok = unpack_in_memory(&folder, &request, outputs, coding, weights, err);
    free(text);
    return ok;
}

/* ---- Tests */

START_TEST(any_share_of_a_module_has_its_exact_weights)
{
    static const struct share shares[] = {{0, OUTPUTS}, {0, 1}, {17, 2}, {3, 18}, {31, 13}};
    const struct scheme *scheme = &schemes[_i];
    struct file file = pack(scheme);
    for (const struct share *share = shares; share < shares + COUNT_OF(shares); share++) {
        struct coding coding;
        struct error err;
        ck_assert_msg(unpack(&file, scheme->config, *share, &coding, &err), "%s", err.message);
        ck_assert(coding.code == scheme->code && coding.group_inputs == scheme->group);
        ck_assert(coding.has_zeros == scheme->zeros && coding.reordered == scheme->shuffled);
        ck_assert((coding.scale == SCALE_F32) == (strcmp(scheme->scale_type, "F32") == 0));
        const uint32_t first = file.outputs - OUTPUTS + share->first;
        uint32_t wrong = 0;
        for (uint32_t i = 0; i < share->count * INPUTS; i++)
            wrong +=
                float_to_bits(weights[i]) != float_to_bits(weight_of(scheme, first + i / INPUTS, i % INPUTS));
        ck_assert_uint_eq(wrong, 0);
    }
}

static void assert_refused(struct file *file, const char *config, const char *words)
{
    struct coding coding;
    struct error err;
    ck_assert(!unpack(file, config, (struct share){0, OUTPUTS}, &coding, &err));
    assert_error(&err, words);
}

/* Each is given the tensors of PACKED_ZEROS. */
static const struct {
    const char *config, *words;
} bad_configs[] = {
    {"", "quant_method: missing"},
    {"'quant_method': 'bitsandbytes'", "quant_method: \"bitsandbytes\" is not supported"},
    {FP8 ", 'fmt': 'e5m2'", "fmt: \"e5m2\""},
    {FP8 ", 'weight_block_size': [128, 48]", "weight_block_size: groups of 48"},
    {FP8 ", 'weight_block_size': [0, 128]", "weight_block_size: must be two sizes"},
    {FP8 ", 'weight_block_size': 128", "weight_block_size: must be a list"},
    {GPTQ ", 'bits': 3", "bits: 3 is not supported"},
    {GPTQ ", 'group_size': 16", "group_size: groups of 16"},
    {GPTQ ", 'checkpoint_format': 'marlin'", "checkpoint_format: \"marlin\""},
    {GPTQ ", 'is_marlin_format': true", "is_marlin_format"},
    {GPTQ ", 'dynamic': {'x': {'bits': 2}}", "dynamic: bits: 2"},
    {GPTQ ", 'dynamic': []", "dynamic: must be an object"},
    {AWQ_64 ", 'version': 'gemv'", "version: \"gemv\""},
    {AWQ_64 ", 'bits': 8", "bits: 8"},
    {ONE_GROUP("nvfp4-pack", INT4_64), "format: \"nvfp4-pack-quantized\""},
    {ONE_GROUP("pack", "'strategy': 'tensor_group'"), "strategy: \"tensor_group\""},
    {ONE_GROUP("pack", "'strategy': 'group'"), "group_size: missing"},
    {ONE_GROUP("pack", "'type': 'float'"), "type: float"},
    {ONE_GROUP("float", "'type': 'float', 'symmetric': false"), "symmetric"},
    {ONE_GROUP("pack", INT4_64 ", 'dynamic': true"), "weights: dynamic"},
    {COMPRESSED ", 'sparsity_config': {'format': 'sparse-24-bitmask'}", "sparsity_config"},
    {COMPRESSED ", 'transform_config': {'config_groups': {}}", "transform_config"},
    {COMPRESSED ", 'config_groups': {'W4A16': ['Linear']}", "config_groups: must be an object"},
    {GPTQ, "m.weight_packed: holds quantised weights that do not fit"},
    {ONE_GROUP("pack", INT4_64 ", 'num_bits': 8"), "m.weight_packed: its shape is [44, 20]"},
    {ONE_GROUP("pack", INT4_64 ", 'group_size': 32"),
     "m.weight_scale: its shape is [44, 3], but config.json makes it [44, 5]"},
    {ONE_GROUP("pack", INT4_64 ", 'actorder': 'group'"), "m.weight_g_idx: missing"},
};

START_TEST(a_setting_is_refused_by_name)
{
    struct file file = pack(&schemes[PACKED_ZEROS]);
    assert_refused(&file, bad_configs[_i].config, bad_configs[_i].words);
}

/* Blocks of 22 to 43 outputs would all have two rows of scales. */
START_TEST(scales_that_could_mean_two_things_are_refused)
{
#define BLOCK_GROUP(outputs) \
    GROUP("float", "'type': 'float', 'strategy': 'block', 'block_structure': [" outputs ", 64]")
    struct file file = pack(&schemes[FP8_BY_BLOCK]);
    assert_refused(&file,
                   COMPRESSED ", 'config_groups': {'a': " BLOCK_GROUP("32") ", 'b': " BLOCK_GROUP("24") "}",
                   "fits two different");
}

static const struct {
    uint32_t scheme, tensor;
    const char *words;
    const char *name, *type; /* In place of its own, where not NULL. */
    uint32_t last_word;      /* Likewise, where not 0. */
} damages[] = {
    {FP8_BY_BLOCK, 0, "m.weight: holds NaN", .last_word = 0x0000ff00},
    {FP8_BY_BLOCK, 0, "dtype: F8_E5M2", .type = "F8_E5M2"},
    {FP8_BY_BLOCK, 0, "dtype: F8_E4M3FNUZ", .type = "F8_E4M3FNUZ"},
    {FP8_BY_BLOCK, 0, "m.weight_scale: an unused scale", .type = "BF16"},
    {FP8_BY_BLOCK, 1, "weight_scale: missing", .name = "other"},
    {FP8_BY_BLOCK, 1, "m.weight_scale: holds NaN or infinity", .last_word = 0x7f800000},
    {FP8_BY_BLOCK, 1, "m.weight_scale: dtype: I32", .type = "I32"},
    {FP8_BY_BLOCK, 1, "m.weight_scale: data_offsets", .type = "U8"},
    {MXFP4, 1, "m.weight_scales: holds NaN", .last_word = 0xff000000},
    {GPTQ_ORDERED, 2, "m.qzeros: missing", .name = "other"},
    {GPTQ_ORDERED, 3, "m.g_idx: missing", .name = "other"},
    {GPTQ_ORDERED, 3, "m.g_idx: entry 159 is 3", .last_word = 3},
    {GPTQ_ORDERED, 3, "m.g_idx: entry 159 is -1", .last_word = UINT32_MAX},
    {GPTQ_ORDERED, 3, "m.g_idx: entry 159 is 2", .last_word = 2},
    {PACKED_ZEROS, 2, "m.weight_zero_point: missing", .name = "other"},
    {PACKED_ZEROS, 3, "m.weight_shape: says [44, 159]", .last_word = 159},
};

START_TEST(a_damaged_tensor_is_refused_by_name)
{
    struct file file = pack(&schemes[damages[_i].scheme]);
    struct stored_tensor *tensor = &file.tensors[damages[_i].tensor];
    if (damages[_i].name) tensor->name = damages[_i].name;
    if (damages[_i].type) tensor->type_name = damages[_i].type;
    safetensors_recognise_type(tensor);
    if (damages[_i].last_word)
        memcpy(file.data + tensor->offset_bytes + tensor->bytes - 4, &damages[_i].last_word, 4);
    assert_refused(&file, file.scheme->config, damages[_i].words);
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, any_share_of_a_module_has_its_exact_weights, 0, COUNT_OF(schemes));
    tcase_add_loop_test(tests, a_setting_is_refused_by_name, 0, COUNT_OF(bad_configs));
    tcase_add_test(tests, scales_that_could_mean_two_things_are_refused);
    tcase_add_loop_test(tests, a_damaged_tensor_is_refused_by_name, 0, COUNT_OF(damages));
}
