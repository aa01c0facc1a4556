#include "worker/model/quantized/scheme.h"

#include <strings.h>

#include "common/numbers.h"

static bool are_equal(struct quantized_form a, struct quantized_form b)
{
    return a.packing == b.packing && a.code == b.code && a.block_outputs == b.block_outputs &&
           a.group_inputs == b.group_inputs && a.needs_zeros == b.needs_zeros &&
           a.needs_order == b.needs_order && a.zeros_less_one == b.zeros_less_one;
}

void add_form(struct config_reader *reader, struct quantized_form form)
{
    struct quantization *quantization = &reader->spec->quantization;
    for (uint32_t i = 0; i < quantization->form_count; i++)
        if (are_equal(quantization->forms[i], form)) return;
    if (quantization->form_count < MAX_QUANTIZED_FORMS)
        quantization->forms[quantization->form_count++] = form;
    else
        REFUSE(reader, ERROR_UNSUPPORTED, "more than %d different quantisations", MAX_QUANTIZED_FORMS);
}

enum code_type read_integer_code(struct config_reader *reader, const char *key, uint32_t fallback_bits)
{
    const uint32_t bits = read_integer(reader, key, fallback_bits, 1, 64);
    if (bits != 4 && bits != 8)
        REFUSE(reader, ERROR_UNSUPPORTED, "%s: %u is not supported, only 4 and 8", key, bits);
    return bits == 4 ? CODE_INT4 : CODE_INT8;
}

static uint32_t checked_group(struct config_reader *reader, const char *key, uint32_t inputs)
{
    if (inputs % CODE_BLOCK_INPUTS)
        REFUSE(reader, ERROR_UNSUPPORTED, "%s: groups of %u inputs are not supported, only multiples of %d",
               key, inputs, CODE_BLOCK_INPUTS);
    return inputs;
}

uint32_t read_group_inputs(struct config_reader *reader, const char *key, uint32_t fallback)
{
    const struct json_object *size = json_member(reader->json, key);
    if (!size) return fallback;
    if (json_object_is_type(size, json_type_int) && json_object_get_int64(size) == -1) return 0;
    return checked_group(reader, key, read_size(reader, key, 0));
}

void read_block(struct config_reader *reader, const char *key, struct quantized_form *form)
{
    const struct json_object *list = read_list(reader, key, 2);
    const bool is_pair = list && json_object_array_length(list) == 2;
    const int64_t outputs = is_pair ? read_entry(reader, key, 0) : 0;
    const int64_t inputs = is_pair ? read_entry(reader, key, 1) : 0;
    if (MIN(outputs, inputs) < 1 || MAX(outputs, inputs) > MAX_WIDTH)
        REFUSE(reader, ERROR_INVALID, "%s: must be two sizes from 1 to %d", key, MAX_WIDTH);
    form->block_outputs = (uint32_t)outputs;
    form->group_inputs = checked_group(reader, key, (uint32_t)inputs);
}

size_t read_choice(struct config_reader *reader, const char *key, const char *const *choices)
{
    const struct span text = read_text(reader, key, choices[0]);
    for (size_t i = 0; choices[i]; i++)
        if (text.size == strlen(choices[i]) && strncasecmp(text.data, choices[i], text.size) == 0) return i;
    struct buffer list = {0};
    for (size_t i = 0; choices[i]; i++)
        buffer_printf(&list, "%s%s", i == 0 ? "" : choices[i + 1] ? ", " : " and ", choices[i]);
    REFUSE(reader, ERROR_UNSUPPORTED, "%s: \"%.*s\" is not supported, only %s", key, SPAN_EXCERPT(text),
           list.data);
    buffer_free(&list);
    return 0;
}

void refuse_if_set(struct config_reader *reader, const char *key)
{
    const struct json_object *value = json_member(reader->json, key);
    if (!value || (json_object_is_type(value, json_type_boolean) && !json_object_get_boolean(value))) return;
    if (!json_object_is_type(value, json_type_object) || json_object_object_length(value) > 0)
        REFUSE(reader, ERROR_UNSUPPORTED, "%s: not supported", key);
}

/* ---- The schemes that have few settings */

static const struct quantized_form fp8_by_tensor = {PACKING_BYTES, CODE_FP8, .block_outputs = 0};
static const struct quantized_form fp8_by_channel = {PACKING_BYTES, CODE_FP8, .block_outputs = 1};

static void read_fp8(struct config_reader *reader)
{
    static const char block_key[] = "weight_block_size";
    read_choice(reader, "fmt", (const char *const[]){"e4m3", "float8_e4m3fn", NULL});
    struct quantized_form form = fp8_by_tensor;
    if (json_member(reader->json, block_key)) read_block(reader, block_key, &form);
    add_form(reader, form);
    if (form.group_inputs == 0) add_form(reader, fp8_by_channel);
}

static void read_fbgemm_fp8(struct config_reader *reader)
{
    add_form(reader, fp8_by_channel);
}

static void read_mxfp4(struct config_reader *reader)
{
    add_form(reader, (struct quantized_form){PACKING_BLOCKS, CODE_FP4, 1, .group_inputs = CODE_BLOCK_INPUTS});
}

/* ---- Choosing one */

#define SCHEMES(X)                                   \
    X("awq", read_awq)                               \
    X("compressed-tensors", read_compressed_tensors) \
    X("fbgemm_fp8", read_fbgemm_fp8)                 \
    X("fp8", read_fp8)                               \
    X("gptq", read_gptq)                             \
    X("mxfp4", read_mxfp4)
#define METHOD(method, read) method,
#define READER(method, read) read,

static void read_method(struct config_reader *reader)
{
    static const char *const methods[] = {SCHEMES(METHOD) NULL};
    static void (*const readers[])(struct config_reader *) = {SCHEMES(READER)};
    if (!json_member(reader->json, "quant_method"))
        REFUSE(reader, ERROR_UNSUPPORTED, "quant_method: missing");
    const size_t scheme = read_choice(reader, "quant_method", methods);
    if (reader_has_failed(reader)) return;
    reader->spec->quantization = (struct quantization){.method = methods[scheme]};
    readers[scheme](reader);
}

/* Until late 2024, compressed-tensors had a key of its own, also for weights that it had only pruned. */
static const char *scheme_key(const struct json_object *config)
{
    static const char key[] = "quantization_config", old_key[] = "compression_config";
    return !json_member(config, key) && json_member(json_member(config, old_key), "config_groups") ? old_key
                                                                                                   : key;
}

bool scheme_read(const struct json_object *config, struct model_spec *spec, struct error *err)
{
    const char *key = scheme_key(config);
    if (json_member(config, "quantization"))
        return error_set(err, ERROR_UNSUPPORTED, "quantization: MLX's quantised weights are not supported");
    if (!json_member(config, key)) return true;
    struct buffer settings = {0};
    struct config_reader outer = {.json = config, .spec = spec, .settings = &settings};
    struct config_reader reader = reader_enter(&outer, json_member(config, key));
    read_method(&reader);
    reader_leave(&outer, &reader, key);
    buffer_free(&settings);
    if (reader_has_failed(&outer)) *err = outer.failure;
    return !reader_has_failed(&outer);
}
