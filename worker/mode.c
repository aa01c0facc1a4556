#include "worker/mode.h"

#include "common/numbers.h"
#include "kernels/math/codes.h"

/* A 16-bit scale for 32 weights. A checkpoint's scales and zeros take about as much, or less. */
static const double SCALE_BITS_PER_WEIGHT = 0.5;

static bool is_coded(struct stored_weights stored)
{
    return stored.coded_dense || stored.coded_experts;
}

/* FP4's values are integers once they are doubled. */
static bool has_integer_weights(const struct mode *mode)
{
    return mode->quantize != QUANTIZE_NONE || (is_coded(mode->stored) && mode->stored.code != CODE_FP8);
}

bool mode_choose(const struct settings *settings, bool on_host, struct stored_weights stored,
                 struct mode *mode, struct error *err)
{
    *mode = (struct mode){settings->quantize, settings->activations, stored};
    if (mode->activations == CHOOSE_ACTIVATIONS_AUTO)
        mode->activations = on_host ? CHOOSE_ACTIVATIONS_F32 : CHOOSE_ACTIVATIONS_BF16;
    if (mode->activations != CHOOSE_ACTIVATIONS_INT8 || has_integer_weights(mode)) return true;
    return error_set(err, ERROR_INVALID, "--activations: int8 needs integer weights, and this model has %s",
                     is_coded(stored) ? "FP8; use --activations bf16"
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
    return (struct weight_bits){.dense = stored->coded_dense ? coded_bits(stored->code) : layers,
                                .experts = stored->coded_experts ? coded_bits(stored->code) : layers,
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
    return (struct mode_names){quantize[mode->quantize], activations[mode->activations],
                               is_coded(mode->stored) ? codes[mode->stored.code] : ""};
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
    if (!mode->stored.coded_dense) {
        if (mode->quantize == QUANTIZE_NONE) list_flags(out, "--quantize int8", with_int8);
        if (mode->quantize != QUANTIZE_INT4) list_flags(out, "--quantize int4", with_int8);
    }
    if (kv_cache_type != KV_CACHE_F16) list_flags(out, "--kv-cache-type f16", ", at long contexts");
}
