#include "worker/mode.h"

#include "common/memory.h"
#include "common/numbers.h"
#include "kernels/math/codes.h"

/* A 16-bit scale for 32 weights. A checkpoint's scales and zeros take about as much, or less. */
static const double SCALE_BITS_PER_WEIGHT = 0.5;

/* Counts weights in columns of the hidden size. */
struct census {
    const struct checkpoint *checkpoint;
    const struct model_spec *spec;
    uint32_t layer;
    double coded, all;
};

/* A module without a name is part of `host`. The first expert stands for its stack. */
static void count_module(struct census *census, const char *module, const char *host, double columns)
{
    if (columns == 0) return;
    const struct tensor_names *names = &census->spec->names;
    char *pattern =
        string_format("%s%s.%u.%s", names->prefix, names->layers, census->layer, module ? module : host);
    char *name = expert_tensor_name(pattern, 0, "");
    census->all += columns;
    if (checkpoint_has_codes(census->checkpoint, name)) census->coded += columns;
    free(name);
    free(pattern);
}

static void count_mlp(struct census *census, const struct mlp_spec *mlp, const struct mlp_names *names)
{
    if (mlp_is_gated(mlp)) count_module(census, names->gate, names->up, mlp->width);
    count_module(census, names->up, NULL, mlp->width);
    count_module(census, names->down, NULL, mlp->width);
}

static void count_delta_net(struct census *census, struct delta_shape shape)
{
    const struct tensor_names *names = &census->spec->names;
    const double values = (double)shape.value_heads * shape.value_size;
    count_module(census, names->delta_net.qkv, NULL, delta_channels(shape));
    count_module(census, names->delta_net.z, names->delta_net.qkv, values);
    count_module(census, names->delta_net.output, NULL, values);
}

static void count_dense(struct census *census, const struct layer_spec *layer)
{
    const struct tensor_names *names = &census->spec->names;
    const struct head_shape heads = layer->attention.heads;
    const double queries = (double)heads.queries * heads.size;
    const double keys = layer->attention.kv_layers_back ? 0 : (double)heads.keys * heads.size;
    const char *query = names->attention.query, *key = names->attention.key;
    count_delta_net(census, layer->delta_net.shape);
    count_module(census, query, NULL, layer->attention.gated ? 2 * queries : queries);
    count_module(census, key, query, keys);
    count_module(census, key && !layer->attention.values_are_keys ? names->attention.value : key, query,
                 keys);
    count_module(census, names->attention.output, NULL, queries);
    count_mlp(census, &layer->feed_forward.dense,
              layer->feed_forward.experts.routing.experts ? &names->shared_expert : &names->mlp);
}

struct stored_weights stored_weights_of(const struct checkpoint *checkpoint, const struct model_spec *spec)
{
    struct stored_weights stored = {.number_bytes = checkpoint_number_bytes(checkpoint)};
    for (uint32_t i = 0; i < spec->quantization.form_count; i++)
        stored.codes |= 1U << spec->quantization.forms[i].code;
    if (!stored.codes) return stored;
    struct census dense = {checkpoint, .spec = spec}, experts = dense;
    for (uint32_t i = 0; i < spec->layer_count; i++) {
        const struct experts_spec *routed = &spec->layers[i].feed_forward.experts;
        dense.layer = experts.layer = i;
        count_dense(&dense, &spec->layers[i]);
        if (routed->routing.experts) count_mlp(&experts, &routed->each, &spec->names.expert);
    }
    /* A folder that was dequantised may have kept its quantization_config. */
    if (dense.coded + experts.coded == 0 && !checkpoint_has_codes(checkpoint, spec->names.head))
        stored.codes = 0;
    stored.coded_dense = dense.coded / dense.all;
    stored.coded_experts = experts.all != 0 ? experts.coded / experts.all : 0;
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
    if (mode->quantize != QUANTIZE_NONE && stored.codes)
        return error_set(err, ERROR_INVALID,
                         "--quantize: the checkpoint is quantised already, to %s; omit the flag",
                         mode_names(mode).stored_codes);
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
    return (struct weight_bits){.dense = layers + stored->coded_dense * (widest - layers),
                                .experts = layers + stored->coded_experts * (widest - layers),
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
