#include "worker/mode.h"

#include "common/memory.h"
#include "common/numbers.h"
#include "kernels/math/codes.h"

/* A 16-bit scale for 32 weights. A checkpoint's scales and zeros take about as much, or less. */
static const double SCALE_BITS_PER_WEIGHT = 0.5;

/* Codes in bytes have the name of plain weights, and such schemes leave few layers plain. */
static bool is_coded(const struct checkpoint *checkpoint, const struct model_spec *spec, uint32_t layer,
                     const char *module)
{
    for (uint32_t i = 0; i < spec->quantization.form_count; i++)
        if (spec->quantization.forms[i].packing == PACKING_BYTES) return true;
    char *pattern = string_format("%s%s.%u.%s", spec->names.prefix, spec->names.layers, layer, module);
    char *name = expert_tensor_name(pattern, 0, ".weight");
    const bool plain = checkpoint_has(checkpoint, name);
    free(name);
    free(pattern);
    return !plain;
}

struct stored_weights stored_weights_of(const struct checkpoint *checkpoint, const struct model_spec *spec)
{
    struct stored_weights stored = {.number_bytes = checkpoint_number_bytes(checkpoint)};
    for (uint32_t i = 0; i < spec->quantization.form_count; i++)
        stored.codes |= 1U << spec->quantization.forms[i].code;
    if (!stored.codes) return stored;
    uint32_t layer = spec->layer_count - 1;
    const struct feed_forward_spec *block = &spec->layers[layer].feed_forward;
    const char *dense = block->experts.routing.experts ? spec->names.attention.output : spec->names.mlp.down;
    stored.coded_dense = is_coded(checkpoint, spec, layer, dense);
    while (layer > 0 && !spec->layers[layer].feed_forward.experts.routing.experts) layer--;
    stored.coded_experts = spec->layers[layer].feed_forward.experts.routing.experts &&
                           is_coded(checkpoint, spec, layer, spec->names.expert.down);
    return stored;
}

/* FP4's values are integers once they are doubled. */
static bool has_integer_weights(const struct mode *mode)
{
    return mode->quantize != QUANTIZE_NONE || (mode->stored.codes & ~(1U << CODE_FP8));
}

bool mode_choose(const struct settings *settings, bool on_host, struct stored_weights stored,
                 struct mode *mode, struct error *err)
{
    *mode = (struct mode){settings->quantize, settings->activations, stored};
    if (mode->activations == CHOOSE_ACTIVATIONS_AUTO)
        mode->activations = on_host ? CHOOSE_ACTIVATIONS_F32 : CHOOSE_ACTIVATIONS_BF16;
    if (mode->activations != CHOOSE_ACTIVATIONS_INT8 || has_integer_weights(mode)) return true;
    return error_set(err, ERROR_INVALID, "--activations: int8 needs integer weights, and this model has %s",
                     stored.codes ? "FP8; use --activations bf16"
                                  : "none; add --quantize int8 or int4, or use --activations bf16");
}

enum matrix_format mode_format(const struct mode *mode)
{
    if (mode->quantize == QUANTIZE_NONE) return MATRIX_PLAIN;
    return mode->quantize == QUANTIZE_INT8 ? MATRIX_INT8 : MATRIX_INT4;
}

static double coded_bits(enum code_type code)
{
    return code_bits(code) + SCALE_BITS_PER_WEIGHT;
}

struct weight_bits mode_weight_bits(const struct mode *mode)
{
    const struct stored_weights *stored = &mode->stored;
    const double plain =
        mode->activations == CHOOSE_ACTIVATIONS_F32 ? 8.0 * (double)stored->number_bytes : 16;
    const double vocabulary = mode->quantize == QUANTIZE_NONE ? plain : coded_bits(CODE_INT8);
    const double layers = mode->quantize == QUANTIZE_INT4 ? coded_bits(CODE_INT4) : vocabulary;
    const double widest =
        coded_bits(stored->codes & (1U << CODE_INT8 | 1U << CODE_FP8) ? CODE_INT8 : CODE_INT4);
    return (struct weight_bits){.dense = stored->coded_dense ? widest : layers,
                                .experts = stored->coded_experts ? widest : layers,
                                .vocabulary = vocabulary};
}

struct mode_names mode_names(const struct mode *mode)
{
    static const char *const quantize[] = {
        [QUANTIZE_NONE] = "none", [QUANTIZE_INT8] = "int8", [QUANTIZE_INT4] = "int4"};
    static const char *const activations[] = {[CHOOSE_ACTIVATIONS_F32] = "f32",
                                              [CHOOSE_ACTIVATIONS_BF16] = "bf16",
                                              [CHOOSE_ACTIVATIONS_INT8] = "int8"};
    static const char *const codes[] = {
        [CODE_INT8] = "int8", [CODE_INT4] = "int4", [CODE_FP8] = "fp8", [CODE_FP4] = "fp4"};
    struct mode_names names = {quantize[mode->quantize], activations[mode->activations], ""};
    for (size_t code = 0, used = 0; code < COUNT_OF(codes); code++)
        if (mode->stored.codes >> code & 1)
            used += (size_t)snprintf(names.stored_codes + used, sizeof names.stored_codes - used, "%s%s",
                                     used ? "+" : "", codes[code]);
    return names;
}

void mode_describe_arithmetic(const struct mode *mode, const struct backend *backend, struct buffer *out)
{
    buffer_append_string(out, backend->arithmetic);
    if (mode->quantize != QUANTIZE_NONE) buffer_printf(out, " quantize-%s", mode_names(mode).quantize);
}

static void list_flags(struct buffer *out, const char *first, const char *second)
{
    buffer_printf(out, "%s%s%s", out->size ? "; " : "", first, second);
}

void mode_list_faster_flags(const struct mode *mode, enum kv_cache_type kv_cache_type,
                            struct cpu_abilities cpu, struct buffer *out)
{
    if (cpu.bf16_dot && mode->activations == CHOOSE_ACTIVATIONS_F32)
        list_flags(out, "--activations bf16", "");
    if (!cpu.vectors) return;
    const char *with_int8 = mode->activations == CHOOSE_ACTIVATIONS_INT8 ? "" : " --activations int8";
    if (*with_int8 && has_integer_weights(mode)) list_flags(out, with_int8 + 1, "");
    if (!mode->stored.codes) {
        if (mode->quantize == QUANTIZE_NONE) list_flags(out, "--quantize int8", with_int8);
        if (mode->quantize != QUANTIZE_INT4) list_flags(out, "--quantize int4", with_int8);
    }
    if (kv_cache_type != KV_CACHE_F16) list_flags(out, "--kv-cache-type f16", ", at long contexts");
}
