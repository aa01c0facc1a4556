/* What --quantize and --activations make of a checkpoint on a device. It does no I/O. */
#pragma once

#include "common/buffer.h"
#include "common/settings.h"
#include "kernels/backend.h"
#include "worker/model/checkpoint.h"
#include "worker/sizing.h"

/* What a checkpoint's matrices hold. */
struct stored_weights {
    size_t number_bytes;               /* Of those that it leaves unquantised, after --dtype. */
    uint32_t codes;                    /* A bit for each code_type that it has. */
    double coded_dense, coded_experts; /* The shares of the layers' weights that are codes. */
};

struct stored_weights stored_weights_of(const struct checkpoint *checkpoint, const struct model_spec *spec);

struct mode {
    enum quantize quantize;
    enum activations_choice activations; /* Never auto. */
    struct stored_weights stored;
};

/* Refuses int8 activations that no matrix would use. */
bool mode_choose(const struct settings *settings, bool on_host, struct stored_weights stored,
                 struct mode *mode, struct error *err);

/* What the layers' numbers become. */
enum matrix_format mode_format(const struct mode *mode);

struct weight_bits mode_weight_bits(const struct mode *mode);

/* As GetModelResponse spells them. */
struct mode_names {
    const char *quantize, *activations;
    char stored_codes[24];
};

struct mode_names mode_names(const struct mode *mode);

/* Appends what enters the fingerprint. A checkpoint's codes enter it with the weights. */
void mode_describe_arithmetic(const struct mode *mode, const struct backend *backend, struct buffer *out);

struct cpu_abilities {
    bool vectors, bf16_dot;
};

/* Appends the flags that would be faster and are not in use, if there are any. */
void mode_list_faster_flags(const struct mode *mode, enum kv_cache_type kv_cache_type,
                            struct cpu_abilities cpu, struct buffer *out);
