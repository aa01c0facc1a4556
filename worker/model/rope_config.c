#include "worker/model/rope_config.h"

static const char original_key[] = "original_max_position_embeddings";

/* Within these, every frequency is a normal float, and every angle is one that math_rotation takes. */
static bool read_number(const struct json_object *object, const char *key, double least, double *value,
                        struct error *err)
{
    const double most = 1e15;
    if (!json_get_double(object, key, value, err)) return false;
    return (*value >= least && *value <= most) ||
           error_set(err, ERROR_INVALID, "%s: must be a number from %g to %g", key, least, most);
}

static bool read_common(const struct json_object *object, struct rope_spec *rope, struct error *err)
{
    double rotated_share = 1;
    if (!json_get_double(object, "partial_rotary_factor", &rotated_share, err)) return false;
    if (rotated_share != 1)
        return error_set(err, ERROR_UNSUPPORTED, "partial_rotary_factor: %g is not supported, only 1",
                         rotated_share);
    return read_number(object, "rope_theta", 1, &rope->theta, err);
}

static bool read_llama3(const struct json_object *object, struct rope_spec *rope, struct error *err)
{
    if (!read_number(object, "low_freq_factor", 1e-6, &rope->low_frequency_factor, err) ||
        !read_number(object, "high_freq_factor", 1e-6, &rope->high_frequency_factor, err) ||
        !json_get_u32(object, original_key, &rope->original_positions, err))
        return false;
    return rope->high_frequency_factor >= rope->low_frequency_factor ||
           error_set(err, ERROR_INVALID, "high_freq_factor: must not be below low_freq_factor");
}

static bool read_parameters(struct json_object *object, uint32_t positions, struct rope_spec *rope,
                            struct error *err)
{
    if (!json_object_is_type(object, json_type_object))
        return error_set(err, ERROR_INVALID, "must be an object");
    if (json_member(object, "full_attention") || json_member(object, "sliding_attention"))
        return error_set(err, ERROR_UNSUPPORTED, "settings for each type of layer are not supported");
    struct span type = span_of("default");
    if (!json_get_span(object, "type", &type, err) || !json_get_span(object, "rope_type", &type, err) ||
        !read_common(object, rope, err))
        return false;
    if (span_is(type, "default")) return true;
    if (!span_is(type, "linear") && !span_is(type, "llama3"))
        return error_set(err, ERROR_UNSUPPORTED,
                         "rope_type: \"%.*s\" is not supported, only default, linear and llama3",
                         SPAN_EXCERPT(type));
    rope->kind = span_is(type, "linear") ? ROPE_LINEAR : ROPE_LLAMA3;
    if (!read_number(object, "factor", 1, &rope->factor, err)) return false;
    if (rope->kind == ROPE_LINEAR) return true;
    rope->original_positions = positions;
    return read_llama3(object, rope, err);
}

/* As Python sees it. */
static bool is_true(const struct json_object *value)
{
    if (json_object_is_type(value, json_type_object)) return json_object_object_length(value) > 0;
    if (json_object_is_type(value, json_type_array)) return json_object_array_length(value) > 0;
    return json_object_get_boolean(value);
}

bool rope_config_parse(const struct json_object *config, uint32_t positions, struct rope_spec *rope,
                       struct error *err)
{
    *rope = (struct rope_spec){.kind = ROPE_DEFAULT, .theta = 10000};
    if (!read_common(config, rope, err)) return false;
    /* As in transformers, the older key wins, and what lies within it wins over what lies beside it. */
    const char *key = is_true(json_member(config, "rope_scaling")) ? "rope_scaling" : "rope_parameters";
    struct json_object *parameters = json_member(config, key);
    if (parameters && !read_parameters(parameters, positions, rope, err)) return error_prefix(err, "%s", key);
    /* This one alone wins from outside. */
    return rope->kind != ROPE_LLAMA3 || json_get_u32(config, original_key, &rope->original_positions, err);
}
