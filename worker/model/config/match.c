/* A description has a line "key: value" for each setting that was read. What a model computes decides whether
 * two agree, however they spell it. The settings then serve to name the cause. */
#include "worker/model/config/match.h"

#include <stdlib.h>

#include "common/numbers.h"

static void add_ids(struct buffer *out, const char *key, const uint32_t *ids, uint32_t count)
{
    buffer_printf(out, "%s: %s", key, count == 0 ? "null" : "");
    for (uint32_t i = 0; i < count; i++)
        buffer_printf(out, "%s%s%u", i == 0 && count > 1 ? "[" : "", i ? ", " : "", ids[i]);
    buffer_append_string(out, count > 1 ? "]\n" : "\n");
}

static int compare_ids(const void *left, const void *right)
{
    const uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

/* transformers' Trainer saves the end ids in another order, adds the tokenizer's even if it is there, and
 * drops a start id that the tokenizer lacks. So the former are a set here, and the latter is a line that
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
    if (config->bos.count) add_ids(out, "bos_token_id", config->bos.items, 1);
}

void config_describe(const struct model_config *config, struct buffer *out)
{
    const struct model_spec *spec = &config->spec;
    buffer_append_string(out, config->settings);
    /* The weights may have overruled the file's setting. */
    buffer_printf(out, "tie_word_embeddings: %s\n", spec->tied_head ? "true" : "false");
    buffer_printf(out, "model_type: %s\n", config->model_type);
    buffer_printf(out, "computation: %u positions, ", spec->positions);
    spec_describe(spec, out);
    buffer_append_byte(out, '\n');
    buffer_append_string(out, "quantization_config: ");
    quantization_describe(&spec->quantization, out);
    buffer_append_byte(out, '\n');
    add_special_ids(out, config);
}

static struct span line_at(const char *text)
{
    return (struct span){text, strcspn(text, "\n")};
}

static const char *line_after(struct span line)
{
    return line.data + line.size + (line.data[line.size] != 0);
}

/* With its colon and space. */
static struct span key_of(struct span line)
{
    return (struct span){line.data, MIN(strcspn(line.data, " ") + 1, line.size)};
}

/* The first line from `text` on that has the key. Empty if there is none. */
static struct span find_line(const char *text, struct span key)
{
    struct span line = line_at(text);
    while (line.size && !span_starts_with(line, key)) line = line_at(line_after(line));
    return line;
}

/* Fails if both lines exist and differ. */
static bool compare(struct span given, struct span served, struct error *err)
{
    if (given.size == 0 || served.size == 0 || span_equal(given, served)) return true;
    const struct span value = span_from(served, key_of(served).size);
    return error_set(err, ERROR_INVALID, "%.*s, but the served model has %.*s; only the weights may change",
                     (int)given.size, given.data, (int)value.size, value.data);
}

static bool compare_key(const char *given, const char *served, const char *key, struct error *err)
{
    return compare(find_line(given, span_of(key)), find_line(served, span_of(key)), err);
}

/* A family reads its settings in one order, though which it reads may depend on the earlier ones. */
static bool name_difference(const char *given, const char *served, struct error *err)
{
    const struct span last = span_of("computation: ");
    for (struct span line = line_at(given); !span_starts_with(line, last); line = line_at(line_after(line))) {
        const struct span other = find_line(served, key_of(line));
        if (!compare(line, other, err)) return false;
        if (other.size) served = line_after(other);
    }
    return error_set(
        err, ERROR_INVALID,
        "its configuration computes something else than the served model's; only the weights may change");
}

/* Another family need not be the cause, so it comes after any setting that differs. */
static bool explain(const char *given, const char *served, struct error *err)
{
    const struct span key = span_of("model_type: "), type = find_line(given, key),
                      served_type = find_line(served, key);
    struct error cause;
    name_difference(given, served, &cause);
    if (span_equal(type, served_type) || span_starts_with(span_of(cause.message), key))
        return error_set(err, ERROR_INVALID, "%s", cause.message);
    return error_set(err, ERROR_INVALID, "%s (it also has %.*s, not %.*s)", cause.message, SPAN_EXCERPT(type),
                     SPAN_EXCERPT(span_from(served_type, key.size)));
}

/* Families that compute the same, as Llama and a Mistral without a window do, may replace each other. */
bool config_fits_description(const struct model_config *config, const char *served, struct error *err)
{
    struct buffer text = {0};
    config_describe(config, &text);
    const char *given = text.data;
    const bool fits = (compare_key(given, served, "computation: ", err) || explain(given, served, err)) &&
                      compare_key(given, served, "quantization_config: ", err) &&
                      compare_key(given, served, "eos_token_id: ", err) &&
                      compare_key(given, served, "bos_token_id: ", err);
    buffer_free(&text);
    return fits;
}

bool config_agrees(struct model_config *config, const struct model_config *served, struct error *err)
{
    config->other_eos = served->other_eos;
    config->spec.stretched_positions = served->spec.stretched_positions;
    struct buffer wanted = {0};
    config_describe(served, &wanted);
    const bool agrees = config_fits_description(config, wanted.data, err);
    buffer_free(&wanted);
    return agrees;
}
