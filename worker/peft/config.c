#include "worker/peft/config.h"

#include <float.h>
#include <math.h>

#include "common/arena.h"
#include "common/json.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "worker/model/spec.h"
#include "worker/peft/options.h"
#include "worker/peft/patterns.h"

enum { MAX_PATTERNS = 4096 };

/* A setting that is either a regular expression or a list of the ends of names. */
struct selection {
    const struct name_pattern *pattern;
    struct json_object *endings; /* As the keys of an object, which hashes them. */
};

struct keyed_values {
    struct keyed_value {
        const struct name_pattern *pattern;
        double value;
    } * items;
    size_t count;
};

struct peft_config {
    const char *path;
    struct selection modules, excluded, parameters;
    bool all_linear, by_layer, use_rslora, starts_random;
    bool layers[MAX_LAYERS];
    struct keyed_values layer_patterns, ranks, alphas;
    uint32_t rank;
    double alpha;
    struct patterns patterns;
    struct arena arena;
};

/* ---- Reading */

static size_t length_of(const struct json_object *list)
{
    return json_object_is_type(list, json_type_array) ? json_object_array_length(list) : 1;
}

/* PEFT takes one value for a list of one. */
static struct json_object *entry_of(struct json_object *list, size_t index)
{
    return json_object_is_type(list, json_type_array) ? json_object_array_get_idx(list, index) : list;
}

static bool read_endings(const struct json_object *json, const char *setting, struct selection *selection,
                         struct error *err)
{
    struct json_object *list = json_member(json, setting);
    if (!list) return true;
    if (!json_object_is_type(list, json_type_array))
        return error_set(err, ERROR_INVALID, "%s: must be a list of names", setting);
    selection->endings = json_object_new_object();
    for (size_t i = 0; i < length_of(list); i++) {
        if (!json_object_is_type(entry_of(list, i), json_type_string))
            return error_set(err, ERROR_INVALID, "%s[%zu]: must be a name", setting, i);
        json_object_object_add(selection->endings, json_object_get_string(entry_of(list, i)), NULL);
    }
    return true;
}

static bool read_selection(struct peft_config *config, const struct json_object *json, const char *setting,
                           struct selection *selection, struct error *err)
{
    struct json_object *given = json_member(json, setting);
    if (!json_object_is_type(given, json_type_string)) return read_endings(json, setting, selection, err);
    selection->pattern = patterns_add(&config->patterns, setting, "(?:", json_span(given), ")\\z");
    return true;
}

static bool read_targets(struct peft_config *config, const struct json_object *json, struct error *err)
{
    const struct span text = json_span(json_member(json, "target_modules"));
    config->all_linear = text.size && strcasecmp(text.data, "all-linear") == 0;
    if (!json_member(json, "target_modules") && !json_member(json, "target_parameters"))
        return error_set(err, ERROR_INVALID, "target_modules: missing");
    return read_selection(config, json, "target_modules", &config->modules, err) &&
           read_selection(config, json, "exclude_modules", &config->excluded, err) &&
           read_endings(json, "target_parameters", &config->parameters, err);
}

static bool reserve(struct peft_config *config, const char *setting, size_t count,
                    struct keyed_values *values, struct error *err)
{
    if (count > MAX_PATTERNS)
        return error_set(err, ERROR_UNSUPPORTED, "%s: %zu patterns, but the limit is %d", setting, count,
                         MAX_PATTERNS);
    values->items = ARENA_ARRAY(&config->arena, struct keyed_value, count);
    return true;
}

static bool read_layer_patterns(struct peft_config *config, struct json_object *given, struct error *err)
{
    static const char setting[] = "layers_pattern", number[] = "\\.(\\d+)\\.";
    struct keyed_values *patterns = &config->layer_patterns;
    const size_t count = peft_option_is_on(given) ? length_of(given) : 0;
    if (!reserve(config, setting, MAX(count, (size_t)1), patterns, err)) return false;
    for (size_t i = 0; i < count; i++) {
        if (!json_object_is_type(entry_of(given, i), json_type_string))
            return error_set(err, ERROR_INVALID, "%s: must be a name, or a list of names", setting);
        patterns->items[patterns->count++].pattern =
            patterns_add(&config->patterns, setting, "(?:^|.*?\\.)", json_span(entry_of(given, i)), number);
    }
    if (count == 0)
        patterns->items[patterns->count++].pattern =
            patterns_add(&config->patterns, setting, ".*?\\.", span_of("[^.]*"), number);
    return true;
}

static bool read_layers(struct peft_config *config, const struct json_object *json, struct error *err)
{
    struct json_object *layers = json_member(json, "layers_to_transform");
    config->by_layer = layers && length_of(layers) > 0;
    if (!config->by_layer) return true;
    for (size_t i = 0; i < length_of(layers); i++) {
        if (!json_object_is_type(entry_of(layers, i), json_type_int))
            return error_set(err, ERROR_INVALID,
                             "layers_to_transform: must be an integer, or a list of them");
        const int64_t layer = json_object_get_int64(entry_of(layers, i));
        if (layer >= 0 && layer < MAX_LAYERS) config->layers[layer] = true;
    }
    return read_layer_patterns(config, json_member(json, "layers_pattern"), err);
}

static bool read_rank(const struct json_object *json, const char *key, uint32_t *rank, struct error *err)
{
    return json_get_u32(json, key, rank, err) &&
           (*rank > 0 || error_set(err, ERROR_INVALID, "%.100s: must be at least 1", key));
}

static bool read_alpha(const struct json_object *json, const char *key, double *alpha, struct error *err)
{
    return json_get_double(json, key, alpha, err) &&
           (fabs(*alpha) <= FLT_MAX || error_set(err, ERROR_INVALID, "%.100s: must be a finite float", key));
}

static bool read_keyed(struct peft_config *config, const struct json_object *json, const char *setting,
                       struct keyed_values *values, struct error *err)
{
    struct json_object *map = json_member(json, setting);
    if (!map) return true;
    if (!json_object_is_type(map, json_type_object))
        return error_set(err, ERROR_INVALID, "%s: must be an object", setting);
    if (!reserve(config, setting, json_object_object_length(map), values, err)) return false;
    json_object_object_foreach(map, key, given) {
        (void)given;
        const bool is_rank = values == &config->ranks;
        uint32_t rank = 0;
        double alpha = NAN;
        if (!(is_rank ? read_rank(map, key, &rank, err) : read_alpha(map, key, &alpha, err)))
            return error_prefix(err, "%s", setting);
        values->items[values->count++] =
            (struct keyed_value){patterns_add(&config->patterns, setting, "(.*\\.)?(", span_of(key), ")$"),
                                 is_rank ? rank : alpha};
    }
    return true;
}

static bool read_settings(struct peft_config *config, const struct json_object *json, struct error *err)
{
    config->rank = 8;
    config->alpha = 8;
    struct json_object *start;
    config->starts_random =
        json_object_object_get_ex(json, "init_lora_weights", &start) && !peft_option_is_on(start);
    return peft_options_check(json, err) && read_rank(json, "r", &config->rank, err) &&
           read_alpha(json, "lora_alpha", &config->alpha, err) &&
           json_get_bool(json, "use_rslora", &config->use_rslora, err) && read_targets(config, json, err) &&
           read_layers(config, json, err) && read_keyed(config, json, "rank_pattern", &config->ranks, err) &&
           read_keyed(config, json, "alpha_pattern", &config->alphas, err);
}

struct peft_config *peft_config_read(const char *folder, struct error *err)
{
    struct json_object *json = json_read_object(folder, "adapter_config.json", err);
    if (!json) return NULL;
    struct peft_config *config = NEW(struct peft_config);
    config->path = arena_format(&config->arena, "%s/adapter_config.json", folder);
    const bool ok = (read_settings(config, json, err) || error_prefix(err, "%s", config->path)) &&
                    peft_config_check(config, err);
    json_object_put(json);
    if (ok) return config;
    peft_config_destroy(config);
    return NULL;
}

void peft_config_destroy(struct peft_config *config)
{
    if (!config) return;
    json_object_put(config->modules.endings);
    json_object_put(config->excluded.endings);
    json_object_put(config->parameters.endings);
    patterns_free(&config->patterns);
    arena_free(&config->arena);
    free(config);
}

bool peft_config_check(const struct peft_config *config, struct error *err)
{
    if (!config->patterns.failure.kind) return true;
    *err = config->patterns.failure;
    return error_prefix(err, "%s", config->path);
}

/* ---- Questions */

static bool lists(const struct selection *selection, const char *name)
{
    return selection->endings && json_object_object_get_ex(selection->endings, name, NULL);
}

static bool lists_an_ending(const struct selection *selection, const char *key)
{
    for (const char *dot = strchr(key, '.'); dot; dot = strchr(dot + 1, '.'))
        if (lists(selection, dot + 1)) return true;
    return false;
}

static bool selects_whole(struct peft_config *config, const struct selection *selection, const char *key)
{
    return selection->pattern ? patterns_match(&config->patterns, selection->pattern, key, NULL)
                              : lists(selection, key);
}

static const struct keyed_value *first_match(struct peft_config *config, const struct keyed_values *values,
                                             const char *key, struct span *last_group)
{
    for (size_t i = 0; i < values->count && !config->patterns.failure.kind; i++)
        if (patterns_match(&config->patterns, values->items[i].pattern, key, last_group))
            return &values->items[i];
    return NULL;
}

static bool is_in_chosen_layer(struct peft_config *config, const char *key)
{
    struct span digits = {0};
    if (!first_match(config, &config->layer_patterns, key, &digits) || digits.size == 0) return false;
    char *end;
    const unsigned long layer = strtoul(digits.data, &end, 10);
    return end == digits.data + digits.size && layer < MAX_LAYERS && config->layers[layer];
}

bool peft_config_targets_module(struct peft_config *config, const char *key)
{
    if (selects_whole(config, &config->excluded, key) || lists_an_ending(&config->excluded, key))
        return false;
    if (config->all_linear) return !strstr(key, "lm_head");
    /* Neither a regular expression nor a whole name is limited to some layers. */
    return selects_whole(config, &config->modules, key) ||
           (lists_an_ending(&config->modules, key) && (!config->by_layer || is_in_chosen_layer(config, key)));
}

bool peft_config_targets_parameter(const struct peft_config *config, const char *key)
{
    return lists(&config->parameters, key) || lists_an_ending(&config->parameters, key);
}

bool peft_config_starts_random(const struct peft_config *config)
{
    return config->starts_random;
}

struct peft_scaling peft_config_scaling(struct peft_config *config, const char *key)
{
    const struct keyed_value *own_rank = first_match(config, &config->ranks, key, NULL),
                             *own_alpha = first_match(config, &config->alphas, key, NULL);
    const double rank = own_rank ? own_rank->value : config->rank,
                 alpha = own_alpha ? own_alpha->value : config->alpha;
    return (struct peft_scaling){(uint32_t)rank, (float)(alpha / (config->use_rslora ? sqrt(rank) : rank)),
                                 own_rank ? "rank_pattern" : "r", config->use_rslora, own_alpha != NULL};
}
