/* A model was trained with the steps in its tokenizer.json, so those stay, even where AutoTokenizer puts
 * its class's in their place. They give way only where tokenizer_config.json asks for something that
 * the file was never brought up to date with. */
#include "router/text/tokenizer_folder.h"

#include "common/check.h"
#include "common/file.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "router/text/configured_tokens.h"
#include "router/text/merges.h"
#include "router/text/sentencepiece.h"
#include "router/text/tokenizer.h"

struct reading {
    const char *folder;
    struct tokenizer_config config;
    struct tokenizer_origin *origin;
    struct error *err;
};

static const char how_to_convert[] =
    "To write it, run AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER) in transformers, with "
    "sentencepiece, protobuf and tiktoken installed";

bool tokenizer_exists(const char *folder)
{
    return folder_has_file(folder, "tokenizer.json") ||
           (folder_has_file(folder, "vocab.json") && folder_has_file(folder, "merges.txt"));
}

static struct error *next_warning(const struct reading *reading)
{
    CHECK(reading->origin->warning_count < MAX_TOKENIZER_WARNINGS);
    return &reading->origin->warnings[reading->origin->warning_count++];
}

static bool setting(const struct reading *reading, const char *name)
{
    return json_object_get_boolean(json_member(reading->config.settings, name));
}

struct json_object *tokenizer_file_parse(struct span json, struct error *err)
{
    struct buffer text = {0};
    buffer_append(&text, json);
    vocabulary_protect_keys(&text);
    struct json_object *file = json_parse_object(buffer_span(&text), err);
    buffer_free(&text);
    return file;
}

/* Each line becomes a merge, as tokenizer.json spells it. */
static struct json_object *parse_merges(struct span text, struct error *err)
{
    struct json_object *merges = new_array();
    while (text.size > 0 && json_object_array_length(merges) <= MAX_MERGES) {
        const char *end = memchr(text.data, '\n', text.size);
        struct span line = {text.data, end ? (size_t)(end - text.data) : text.size};
        text = span_from(text, line.size + 1);
        if (line.size > 0 && line.data[line.size - 1] == '\r') line.size--;
        if (line.size > 0) append_item(merges, new_string(line));
    }
    (void)err; /* Loading judges the lines, and their number. */
    return merges;
}

static struct json_object *read_file(const struct reading *reading, const char *name,
                                     struct json_object *(*parse)(struct span, struct error *))
{
    char *path = string_format("%s/%s", reading->folder, name);
    struct buffer text = {0};
    struct json_object *parsed = NULL;
    if (read_model_text(path, &text, reading->err)) {
        parsed = parse(buffer_span(&text), reading->err);
        if (!parsed) error_prefix(reading->err, "%s", path);
    }
    buffer_free(&text);
    free(path);
    return parsed;
}

static struct json_object *read_whole_file(struct reading *reading)
{
    return read_file(reading, "tokenizer.json", tokenizer_file_parse);
}

/* The class whose steps serve a folder that has no tokenizer.json, or NULL. */
static const struct tokenizer_class *class_for_steps(const struct tokenizer_config *config)
{
    return config->class ? config->class : tokenizer_class_find(config->named_class);
}

static struct json_object *read_vocabulary_and_merges(struct reading *reading)
{
    const struct tokenizer_config *config = &reading->config;
    const struct tokenizer_class *class = class_for_steps(config);
    if (!class || class->steps != STEPS_BYTE_LEVEL) {
        error_set(
            reading->err, ERROR_UNSUPPORTED,
            "%s: vocab.json and merges.txt do not say how text is split. Add tokenizer.json, or set "
            "tokenizer_class in tokenizer_config.json to GPT2Tokenizer, GPTNeoXTokenizer, Qwen2Tokenizer or "
            "Qwen3_5Tokenizer",
            reading->folder);
        return NULL;
    }
    struct json_object *vocabulary = read_file(reading, "vocab.json", tokenizer_file_parse);
    struct json_object *merges = vocabulary ? read_file(reading, "merges.txt", parse_merges) : NULL;
    if (!merges) {
        json_object_put(vocabulary);
        return NULL;
    }
    struct json_object *file = tokenizer_class_file(class, config->settings);
    set_member(json_member(file, "model"), "vocab", vocabulary);
    set_member(json_member(file, "model"), "merges", merges);
    return file;
}

static struct json_object *read_sentencepiece(struct reading *reading)
{
    struct tokenizer_config *config = &reading->config;
    const struct tokenizer_class *class = class_for_steps(config);
    if (!class || class->steps != STEPS_LLAMA) {
        error_set(reading->err, ERROR_UNSUPPORTED,
                  "%s/tokenizer.json: missing, and Lockstep reads tokenizer.model only if tokenizer_class in "
                  "tokenizer_config.json is LlamaTokenizer. %s",
                  reading->folder, how_to_convert);
        return NULL;
    }
    if (!config->class) {
        error_set(next_warning(reading), ERROR_NONE,
                  "AutoTokenizer reads this model's tokenizer.model without LlamaTokenizer, so its ids can "
                  "differ from Lockstep's. Lockstep follows LlamaTokenizer.from_pretrained");
        tokenizer_config_adopt_class(config, class);
    }
    char *path = string_format("%s/tokenizer.model", reading->folder);
    struct json_object *file = tokenizer_class_file(class, config->settings);
    config->markers = new_array();
    const bool ok = sentencepiece_read(path, json_member(file, "model"), config->markers, reading->err);
    free(path);
    if (ok) return file;
    json_object_put(file);
    return NULL;
}

static void write_special_item(struct buffer *out, const char *name)
{
    buffer_printf(out, "{'SpecialToken': {'id': '%s'}},", name);
}

/* As in transformers, add_bos_token and add_eos_token count only where there is no tokenizer.json. */
static void add_post_processor(const struct reading *reading, struct json_object *file)
{
    const int64_t bos = configured_token_id(file, &reading->config, "bos_token");
    const int64_t eos = configured_token_id(file, &reading->config, "eos_token");
    struct buffer text = {0};
    buffer_append_string(&text, "{'type': 'TemplateProcessing', 'single': [");
    if (bos >= 0 && setting(reading, "add_bos_token")) write_special_item(&text, "bos");
    buffer_append_string(&text, "{'Sequence': {}},");
    if (eos >= 0 && setting(reading, "add_eos_token")) write_special_item(&text, "eos");
    buffer_printf(&text, "], 'special_tokens': {'bos': {'ids': [%d]}, 'eos': {'ids': [%d]}}}", (int)bos,
                  (int)eos);
    set_member(file, "post_processor", parse_own_json(&text));
}

static bool has_steps_of(const struct json_object *file, struct json_object *model_file)
{
    const struct pipeline own = pipeline_of(file), other = pipeline_of(model_file);
    json_object_put(model_file);
    return !pipeline_difference(&own, &other);
}

/* Early converters put the space before a text with a normalizer, which also puts one after each
 * added token and before another space. `legacy` and add_prefix_space came later. */
static bool is_early_llama(const struct json_object *file, const struct tokenizer_class *class)
{
    struct json_object *early = tokenizer_class_file(class, NULL);
    struct buffer text = {0};
    buffer_append_string(&text, "{'type': 'Sequence', 'normalizers': [{'type': 'Prepend', 'prepend': '▁'},"
                                "{'type': 'Replace', 'pattern': {'String': ' '}, 'content': '▁'}]}");
    set_member(early, "normalizer", parse_own_json(&text));
    set_member(early, "pre_tokenizer", NULL);
    return has_steps_of(file, early);
}

static bool ignores_add_prefix_space(const struct reading *reading, const struct json_object *file)
{
    if (!json_member(reading->config.settings, "add_prefix_space")) return false;
    struct json_object *opposite = new_object();
    set_member(opposite, "add_prefix_space", json_object_new_boolean(!setting(reading, "add_prefix_space")));
    set_member(opposite, "legacy", json_object_new_boolean(setting(reading, "legacy")));
    const bool ignores = has_steps_of(file, tokenizer_class_file(reading->config.class, opposite));
    json_object_put(opposite);
    return ignores;
}

static bool adds_tokens(struct json_object *post_processor)
{
    return strstr(json_object_to_json_string(post_processor), "\"SpecialToken\"") != NULL;
}

/* Returns whether the class's steps and the file's now agree. */
static bool weigh_class(const struct reading *reading, struct json_object *file)
{
    static const char *const sections[] = {"normalizer", "pre_tokenizer", "decoder"};
    const struct tokenizer_class *class = reading->config.class;
    struct json_object *class_file = tokenizer_class_file(class, reading->config.settings);
    if ((class->steps == STEPS_LLAMA && is_early_llama(file, class)) ||
        ignores_add_prefix_space(reading, file))
        for (size_t i = 0; i < COUNT_OF(sections); i++)
            set_member(file, sections[i], json_object_get(json_member(class_file, sections[i])));
    reading->origin->has_class = true;
    reading->origin->class_pipeline = pipeline_of(class_file);
    json_object_put(class_file);
    const struct pipeline own = pipeline_of(file);
    const char *part = pipeline_difference(&own, &reading->origin->class_pipeline);
    if (!part && class->drops_post_processor && adds_tokens(json_member(file, "post_processor")))
        part = "post_processor";
    if (part)
        error_set(
            next_warning(reading), ERROR_NONE,
            "AutoTokenizer replaces the %s of tokenizer.json with %s's, so its ids or text can differ from "
            "Lockstep's. Lockstep follows the file, and so does PreTrainedTokenizerFast.from_pretrained",
            part, class->name);
    return !part;
}

static void add_tokens(const struct reading *reading, struct json_object *file)
{
    struct json_object *legacy_ids = NULL;
    if (!json_member(reading->config.settings, "added_tokens_decoder")) {
        struct error why_not;
        legacy_ids = json_read_object(reading->folder, "added_tokens.json", &why_not);
        if (!legacy_ids && why_not.kind != ERROR_NOT_FOUND)
            error_set(next_warning(reading), ERROR_NONE, "left out: %s", why_not.message);
    }
    if (!configured_tokens_add(file, &reading->config, legacy_ids))
        error_set(
            next_warning(reading), ERROR_NONE,
            "AutoTokenizer forgets the added tokens of tokenizer.json that added_tokens_decoder lacks, so "
            "its ids can differ from Lockstep's. Lockstep keeps them, and so does "
            "PreTrainedTokenizerFast.from_pretrained");
    json_object_put(legacy_ids);
    const int64_t eos = configured_token_id(file, &reading->config, "eos_token");
    reading->origin->names_eos = eos >= 0 && !json_member(reading->config.defaults, "eos_token");
    reading->origin->eos_id = (uint32_t)eos;
}

static void warn_of_settings(const struct reading *reading)
{
    static const char forced_clean_up[] =
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";
    const struct span class = reading->config.chosen_class;
    if (!tokenizer_class_is_known(class))
        error_set(next_warning(reading), ERROR_NONE,
                  "Lockstep does not know the tokenizer_class %.*s, so AutoTokenizer's ids can differ from "
                  "its own. "
                  "Lockstep follows tokenizer.json, and so does PreTrainedTokenizerFast.from_pretrained",
                  SPAN_EXCERPT(class));
    if (setting(reading, "split_special_tokens"))
        error_set(
            next_warning(reading), ERROR_NONE,
            "split_special_tokens in tokenizer_config.json is ignored, so AutoTokenizer's ids can differ "
            "from Lockstep's. A text prompt asks for the same with parse_special_tokens set to false");
    if (setting(reading, "clean_up_tokenization_spaces") && setting(reading, forced_clean_up))
        error_set(
            next_warning(reading), ERROR_NONE,
            "clean_up_tokenization_spaces in tokenizer_config.json is ignored, so AutoTokenizer's text can "
            "differ from Lockstep's");
}

struct format {
    const char *files;
    struct json_object *(*read)(struct reading *);
};

static bool choose_format(const char *folder, struct format *format, struct error *err)
{
    static const char *const others[] = {"tekken.json", "tiktoken.model"};
    *format = (struct format){"tokenizer.json", read_whole_file};
    if (folder_has_file(folder, "tokenizer.json")) return true;
    if (tokenizer_exists(folder))
        *format = (struct format){"vocab.json and merges.txt", read_vocabulary_and_merges};
    else if (folder_has_file(folder, "tokenizer.model"))
        *format = (struct format){"tokenizer.model", read_sentencepiece};
    else
        for (size_t i = 0; i < COUNT_OF(others); i++)
            if (folder_has_file(folder, others[i]))
                return error_set(err, ERROR_UNSUPPORTED,
                                 "%s/tokenizer.json: missing, and Lockstep does not read %s. %s", folder,
                                 others[i], how_to_convert);
    return true; /* With none of them, reading tokenizer.json says why it cannot be read. */
}

static struct json_object *read_folder(struct reading *reading, struct format format)
{
    struct json_object *file = format.read(reading);
    if (!file) return NULL;
    reading->config.class_is_overruled = reading->config.class && !weigh_class(reading, file);
    add_tokens(reading, file);
    if (format.read != read_whole_file) add_post_processor(reading, file);
    warn_of_settings(reading);
    return file;
}

struct json_object *tokenizer_folder_read(const char *folder, struct tokenizer_origin *origin,
                                          const char **source, struct error *err)
{
    struct format format;
    if (!choose_format(folder, &format, err)) return NULL;
    *source = format.files;
    struct reading reading = {.folder = folder, .origin = origin, .err = err};
    struct json_object *file =
        tokenizer_config_read(&reading.config, folder, err) ? read_folder(&reading, format) : NULL;
    tokenizer_config_free(&reading.config);
    return file;
}
