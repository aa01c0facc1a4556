#include "worker/model/config/rope.h"

#include <math.h>

#include "common/log.h"
#include "common/numbers.h"
#include "worker/model/rope_frequencies.h"

static const char original_key[] = "original_max_position_embeddings";
static const char share_key[] = "partial_rotary_factor";

/* Up to here, every frequency is a normal float, and every angle is one that math_rotation takes. */
static const double LARGEST = 1e15;

static void read_llama3(struct config_reader *reader, struct rope_spec *rope)
{
    rope->factor = read_number(reader, "factor", 0, 1, LARGEST);
    rope->low_frequency_factor = read_number(reader, "low_freq_factor", 0, 1e-6, LARGEST);
    rope->high_frequency_factor = read_number(reader, "high_freq_factor", 0, 1e-6, LARGEST);
    if (rope->high_frequency_factor < rope->low_frequency_factor)
        REFUSE(reader, ERROR_INVALID, "high_freq_factor: must not be below low_freq_factor");
}

/* Without a `factor`, it is what the context has grown by. */
static double read_growth(struct config_reader *reader, const struct rope_spec *rope)
{
    return read_number(reader, "factor", (double)reader->spec->positions / rope->original_positions, 1e-3,
                       LARGEST);
}

static double yarn_amplitude(double factor, double weight)
{
    return factor <= 1 ? 1 : 0.1 * weight * portable_log(factor) + 1;
}

/* transformers takes 0 for absent here. */
static double read_nonzero(struct config_reader *reader, const char *key, double fallback)
{
    const double value = read_number(reader, key, fallback, 0, LARGEST);
    return value != 0 ? MAX(value, 1 / LARGEST) : fallback;
}

static void read_yarn(struct config_reader *reader, struct rope_spec *rope)
{
    if (rope->theta == 1) REFUSE(reader, ERROR_INVALID, "rope_theta: must be above 1 for yarn");
    rope->factor = read_growth(reader, rope);
    rope->high_frequency_factor = read_nonzero(reader, "beta_fast", 32);
    rope->low_frequency_factor = read_nonzero(reader, "beta_slow", 1);
    rope->rounds_ramp = !is_null(reader, "truncate") && read_switch(reader, "truncate", true);
    const double weight = read_nonzero(reader, "mscale", 0),
                 divisor = read_nonzero(reader, "mscale_all_dim", 0);
    const double amplitude = weight != 0 && divisor != 0 ? yarn_amplitude(rope->factor, weight) /
                                                               yarn_amplitude(rope->factor, divisor)
                                                         : yarn_amplitude(rope->factor, 1);
    rope->amplitude = read_factor(reader, "attention_factor", amplitude);
}

static void read_pair_factors(struct config_reader *reader, const char *key, uint32_t pairs, float *factors)
{
    const struct json_object *list = read_list(reader, key, 0);
    bool valid = list && json_object_array_length(list) == pairs;
    for (uint32_t pair = 0; valid && pair < pairs; pair++) {
        const struct json_object *entry = json_object_array_get_idx(list, pair);
        factors[pair] = (float)json_object_get_double(entry);
        valid = (json_object_is_type(entry, json_type_double) || json_object_is_type(entry, json_type_int)) &&
                factors[pair] >= 1e-3F && factors[pair] <= (float)LARGEST;
        buffer_printf(reader->settings, "%s[%u]: %.9g\n", key, pair, (double)factors[pair]);
    }
    if (!valid)
        REFUSE(reader, ERROR_INVALID, "%s: must be a list of %u positive numbers, one for each rotated pair",
               key, pairs);
}

/* transformers turns to the long factors once a sequence outgrows the original context. A key would then
 * depend on the length of its sequence, so here one set serves every position. */
static void read_longrope(struct config_reader *reader, struct rope_spec *rope)
{
    const double growth = read_growth(reader, rope), original = MAX(rope->original_positions, 2);
    rope->amplitude = read_factor(reader, "attention_factor",
                                  growth <= 1 ? 1 : sqrt(1 + portable_log(growth) / portable_log(original)));
    rope->is_long = reader->longrope == LONGROPE_LONG;
    read_pair_factors(reader, rope->is_long ? "long_factor" : "short_factor", rope->size / 2,
                      rope->pair_factors);
    if (!rope->is_long) reader->spec->positions = MIN(reader->spec->positions, rope->original_positions);
}

static enum rope_kind read_kind(struct config_reader *reader, bool has_longrope_aliases)
{
    static const char *const names[] = {
        [ROPE_DEFAULT] = "default", [ROPE_LINEAR] = "linear", [ROPE_LLAMA3] = "llama3",
        [ROPE_YARN] = "yarn",       [ROPE_LONG] = "longrope", [ROPE_PROPORTIONAL] = "proportional"};
    struct span older = span_of("default");
    if (!reader_has_failed(reader)) json_get_span(reader->json, "type", &older, &reader->failure);
    const struct span name = read_text(reader, "rope_type", older.data);
    if (has_longrope_aliases && (span_is(name, "su") || span_is(name, "yarn"))) return ROPE_LONG;
    for (enum rope_kind kind = ROPE_DEFAULT; kind < COUNT_OF(names); kind++)
        if (span_is(name, names[kind])) return kind;
    REFUSE(
        reader, ERROR_UNSUPPORTED,
        "rope_type: \"%.*s\" is not supported, only default, linear, llama3, yarn, longrope and proportional",
        SPAN_EXCERPT(name));
    return ROPE_DEFAULT;
}

static void read_rotated_part(struct config_reader *reader, struct rope_spec *rope, double outer_share,
                              bool is_partial)
{
    const char *key = share_key;
    const double share = read_number(reader, key, outer_share, 0, 1);
    const uint32_t part = (uint32_t)(rope->size * share);
    if (rope->kind == ROPE_PROPORTIONAL)
        rope->turning_pairs = part / 2;
    else if (is_partial && part > 0 && part % 2 == 0)
        rope->size = part;
    else if (is_partial)
        REFUSE(reader, ERROR_UNSUPPORTED, "%s: rotates %u elements of a head, which must be even and not 0",
               key, part);
    else if (share != 1 && rope->kind == ROPE_DEFAULT)
        log_warning("%s: this family rotates whole heads whatever it says, as in transformers", key);
    else if (share != 1)
        REFUSE(reader, ERROR_UNSUPPORTED,
               "%s: this family rotates whole heads, so it cannot scale a part of them", key);
}

/* One at the top level, which `outer` is if it is not NULL, wins. */
static uint32_t read_original(struct config_reader *reader, const struct json_object *outer,
                              uint32_t fallback, uint32_t least)
{
    const bool is_outside = fallback || json_member(outer, original_key);
    struct config_reader source = reader_enter(reader, is_outside ? outer : reader->json);
    const uint32_t positions =
        read_integer(&source, original_key, fallback ? fallback : reader->spec->positions, least, UINT32_MAX);
    reader_leave(reader, &source, NULL);
    return positions;
}

/* `share` is that of the top level. */
static struct rope_spec read_parameters(struct config_reader *reader, const struct json_object *outer,
                                        uint32_t head_size, double share, struct rope_defaults defaults)
{
    struct rope_spec rope = {read_kind(reader, defaults.has_longrope_aliases), .size = head_size};
    rope.theta = read_number(reader, "rope_theta", defaults.theta, 1, LARGEST);
    read_rotated_part(reader, &rope, share, defaults.rotated_share > 0);
    if (rope.kind == ROPE_LLAMA3 || rope.kind == ROPE_YARN || rope.kind == ROPE_LONG)
        rope.original_positions =
            read_original(reader, outer, defaults.original_positions, rope.kind != ROPE_LLAMA3);
    switch (rope.kind) {
    case ROPE_LINEAR: rope.factor = read_number(reader, "factor", 0, 1, LARGEST); break;
    case ROPE_PROPORTIONAL: rope.factor = read_number(reader, "factor", 1, 1e-3, LARGEST); break;
    case ROPE_LLAMA3: read_llama3(reader, &rope); break;
    case ROPE_YARN: read_yarn(reader, &rope); break;
    case ROPE_LONG: read_longrope(reader, &rope); break;
    default: break;
    }
    return rope;
}

/* As Python sees it. */
static bool is_true(const struct json_object *value)
{
    if (json_object_is_type(value, json_type_object)) return json_object_object_length(value) > 0;
    if (json_object_is_type(value, json_type_array)) return json_object_array_length(value) > 0;
    return json_object_get_boolean(value);
}

/* What lies beside the parameters is a mere default for them, and so no setting of its own. */
static double read_outer(struct config_reader *reader, const char *key, double fallback, double least,
                         double most)
{
    const size_t logged_bytes = reader->settings->size;
    const double value = read_number(reader, key, fallback, least, most);
    buffer_truncate(reader->settings, logged_bytes);
    return value;
}

void read_rope(struct config_reader *reader, uint32_t head_size, struct rope_defaults defaults)
{
    const bool has_default_share = defaults.rotated_share != 0 && !is_null(reader, share_key);
    const double share = read_outer(reader, share_key, has_default_share ? defaults.rotated_share : 1, 0, 1);
    defaults.theta = read_outer(reader, "rope_theta", defaults.theta, 1, LARGEST);
    /* As in transformers, the older key wins. */
    const char *key = is_true(json_member(reader->json, "rope_scaling")) ? "rope_scaling" : "rope_parameters";
    const struct json_object *given = json_member(reader->json, key);
    struct json_object *stand_in =
        !given && defaults.parameters ? json_tokener_parse(defaults.parameters) : NULL;
    struct config_reader inner = reader_enter(reader, given ? given : stand_in);
    if (json_member(given, "full_attention") || json_member(given, "sliding_attention"))
        REFUSE(&inner, ERROR_UNSUPPORTED, "settings for each type of layer are not supported by this family");
    reader->spec->ropes[0] = read_parameters(&inner, reader->json, head_size, share, defaults);
    reader_leave(reader, &inner, given ? key : NULL);
    json_object_put(stand_in);
}

struct rope_spec read_layer_rope(struct config_reader *reader, const struct json_object *parameters,
                                 const char *key, uint32_t head_size, double theta)
{
    const double share = read_outer(reader, share_key, 1, 0, 1);
    struct config_reader inner = reader_enter(reader, parameters);
    struct rope_spec rope =
        read_parameters(&inner, NULL, head_size, share, (struct rope_defaults){.theta = theta});
    reader_leave(reader, &inner, key);
    /* transformers looks for `truncate` beside the types of layer, where no valid file has it. */
    rope.rounds_ramp = rope.kind == ROPE_YARN;
    return rope;
}
