#include "worker/model/config_match.h"

#include <stdlib.h>

/* Each of these appends lines of the form "key: value". A line that only some models have comes after the
 * one that decides it, so the first lines that differ have the same key. */

static void add_count(struct buffer *out, const char *key, uint32_t count)
{
    buffer_printf(out, "%s: %u\n", key, count);
}

static void add_switch(struct buffer *out, const char *key, bool on)
{
    buffer_printf(out, "%s: %s\n", key, on ? "true" : "false");
}

static void add_number(struct buffer *out, const char *key, double number)
{
    buffer_printf(out, "%s: ", key);
    json_write_double(out, number);
    buffer_append_byte(out, '\n');
}

static void add_ids(struct buffer *out, const char *key, const uint32_t *ids, uint32_t count)
{
    buffer_printf(out, "%s: %s", key, count == 0 ? "null" : "");
    for (uint32_t i = 0; i < count; i++)
        buffer_printf(out, "%s%s%u", i == 0 && count > 1 ? "[" : "", i ? ", " : "", ids[i]);
    buffer_append_string(out, count > 1 ? "]\n" : "\n");
}

static void add_sizes(struct buffer *out, const struct model_config *config)
{
    const struct model_spec *spec = &config->spec;
    const struct config_keys *keys = &config->keys;
    add_count(out, "vocab_size", spec->vocabulary);
    add_count(out, keys->hidden, spec->hidden);
    add_count(out, keys->intermediate, spec->intermediate);
    add_count(out, keys->layers, spec->layers);
    add_count(out, keys->heads, spec->heads.queries);
    add_count(out, "num_key_value_heads", spec->heads.keys);
    add_count(out, "head_dim", spec->heads.size);
    add_count(out, keys->positions, spec->positions);
}

static void add_rope(struct buffer *out, const struct rope_spec *rope)
{
    static const char *const kinds[] = {
        [ROPE_DEFAULT] = "default", [ROPE_LINEAR] = "linear", [ROPE_LLAMA3] = "llama3"};
    if (rope->kind == ROPE_NONE) return;
    buffer_printf(out, "rope_type: %s\n", kinds[rope->kind]);
    add_number(out, "rope_theta", rope->theta);
    add_number(out, "factor", rope->factor);
    add_number(out, "low_freq_factor", rope->low_frequency_factor);
    add_number(out, "high_freq_factor", rope->high_frequency_factor);
    add_count(out, "original_max_position_embeddings", rope->original_positions);
}

static void add_window(struct buffer *out, const struct model_spec *spec)
{
    add_ids(out, "sliding_window", &spec->window, spec_has_window(spec));
    for (uint32_t layer = 0; layer < spec->layers; layer++)
        buffer_printf(out, "layer_types[%u]: %s_attention\n", layer,
                      spec_window(spec, layer) ? "sliding" : "full");
}

static int compare_ids(const void *left, const void *right)
{
    const uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

/* transformers' Trainer saves the end ids in another order, adds the tokenizer's even if it is there, and
 * drops a start id that the tokenizer lacks. So the former are a set here, and the latter is a last line that
 * either side may lack. */
static void add_special_ids(struct buffer *out, const struct model_config *config)
{
    struct special_ids eos = config->eos;
    if (config->other_eos.count && eos.count < MAX_EOS_IDS)
        eos.items[eos.count++] = config->other_eos.items[0];
    qsort(eos.items, eos.count, sizeof *eos.items, compare_ids);
    uint32_t distinct = 0;
    for (uint32_t i = 0; i < eos.count; i++)
        if (distinct == 0 || eos.items[i] != eos.items[distinct - 1]) eos.items[distinct++] = eos.items[i];
    add_ids(out, "eos_token_id", eos.items, distinct);
    if (config->bos.count) add_count(out, "bos_token_id", config->bos.items[0]);
}

void config_describe(const struct model_config *config, struct buffer *out)
{
    const struct model_spec *spec = &config->spec;
    add_sizes(out, config);
    buffer_printf(out, "%s: ", config->keys.epsilon);
    json_write_float(out, spec->epsilon);
    buffer_append_byte(out, '\n');
    add_rope(out, &spec->rope);
    add_window(out, spec);
    add_switch(out, "scale_attn_weights", !spec->unscaled_scores);
    add_switch(out, "scale_attn_by_inverse_layer_idx", spec->scores_shrink_by_layer);
    add_switch(out, "attention_bias", spec->output_bias);
    add_switch(out, "mlp_bias", spec->mlp_bias);
    add_switch(out, "tie_word_embeddings", spec->tied_head);
    add_special_ids(out, config);
}

/* Families that compute the same, as Llama and a Mistral without a window do, may replace each other. */
static bool has_same_parts(const struct model_spec *a, const struct model_spec *b)
{
    return a->names == b->names && a->head_norms == b->head_norms &&
           (a->qkv_bias != a->output_bias) == (b->qkv_bias != b->output_bias);
}

static bool refuse(struct span setting, struct span served_value, struct error *err)
{
    return error_set(err, ERROR_INVALID, "%.*s, but the served model has %.*s; only the weights may change",
                     (int)setting.size, setting.data, (int)served_value.size, served_value.data);
}

static struct span rest_of_line(const char *text)
{
    return (struct span){text, strcspn(text, "\n")};
}

/* Where two families spell a setting differently, the served model's line is quoted whole. */
static bool compare(const char *given, const char *wanted, struct error *err)
{
    size_t line = 0, same = 0;
    for (; given[same] && given[same] == wanted[same]; same++)
        if (given[same] == '\n') line = same + 1;
    if (!given[same] || !wanted[same]) return true;
    const size_t value = line + strcspn(given + line, " ") + 1;
    return refuse(rest_of_line(given + line), rest_of_line(wanted + (value <= same ? value : line)), err);
}

bool config_fits_description(const struct model_config *config, const char *served, struct error *err)
{
    struct buffer given = {0};
    config_describe(config, &given);
    const bool fits = compare(given.data, served, err);
    buffer_free(&given);
    return fits;
}

bool config_agrees(const struct model_config *config, const struct model_config *served, struct error *err)
{
    struct buffer given = {0}, wanted = {0};
    if (!has_same_parts(&config->spec, &served->spec)) {
        buffer_printf(&given, "model_type: %s\n", config->model_type);
        buffer_printf(&wanted, "model_type: %s\n", served->model_type);
    }
    struct model_config alike = *config; /* In what is no setting of the file, and in its spelling. */
    alike.keys = served->keys;
    alike.other_eos = served->other_eos;
    alike.spec.stretched_positions = served->spec.stretched_positions;
    config_describe(&alike, &given);
    config_describe(served, &wanted);
    const bool agrees = compare(given.data, wanted.data, err);
    buffer_free(&given);
    buffer_free(&wanted);
    return agrees;
}
