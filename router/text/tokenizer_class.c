#include "router/text/tokenizer_class.h"

#include "common/numbers.h"
#include "router/text/loading.h"

#define END_OF_TEXT "<|endoftext|>"

static const char qwen2_pattern[] = "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}|"
                                    " ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";
/* A combining mark belongs to its word. */
static const char qwen3_5_pattern[] =
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}]+|\\p{N}|"
    " ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";

static const struct tokenizer_class classes[] = {
    {"GemmaTokenizer", "<bos>", "<eos>", "<unk>", "<pad>", "<mask>", .steps = STEPS_GEMMA},
    {"GPT2Tokenizer", END_OF_TEXT, END_OF_TEXT, END_OF_TEXT, .steps = STEPS_BYTE_LEVEL},
    {"GPTNeoXTokenizer", END_OF_TEXT, END_OF_TEXT, END_OF_TEXT, "<|padding|>", .steps = STEPS_BYTE_LEVEL,
     .composes = true, .drops_post_processor = true},
    {"LlamaTokenizer", "<s>", "</s>", "<unk>", .steps = STEPS_LLAMA},
    {"Qwen2Tokenizer", NULL, END_OF_TEXT, END_OF_TEXT, END_OF_TEXT, .steps = STEPS_BYTE_LEVEL,
     .composes = true, .pattern = qwen2_pattern, .resets_special_tokens = true},
    {"Qwen3_5Tokenizer", NULL, END_OF_TEXT, END_OF_TEXT, END_OF_TEXT, .steps = STEPS_BYTE_LEVEL,
     .composes = true, .pattern = qwen3_5_pattern},
};

/* Version 4 had a slow and a fast class of each name. */
static bool is_called(struct span name, const char *class)
{
    const struct span rest = span_from(name, strlen(class));
    return span_starts_with(name, span_of(class)) && (rest.size == 0 || span_is(rest, "Fast"));
}

const struct tokenizer_class *tokenizer_class_find(struct span name)
{
    for (size_t i = 0; i < COUNT_OF(classes); i++)
        if (is_called(name, classes[i].name)) return &classes[i];
    return NULL;
}

bool tokenizer_class_is_known(struct span name)
{
    return name.size == 0 || is_called(name, "PreTrainedTokenizer") || is_called(name, "TokenizersBackend") ||
           is_called(name, "BloomTokenizer") || tokenizer_class_find(name);
}

struct span tokenizer_class_choose(struct span model_type, struct span named)
{
    static const struct {
        const char *model_type, *class;
        bool overrules; /* Many published folders of this type name a wrong class. */
    } usual[] = {
        {"gemma3", "GemmaTokenizer", false},
        {"gemma3_text", "GemmaTokenizer", false},
        {"glm4_moe", "TokenizersBackend", true},
        {"gpt2", "GPT2Tokenizer", false},
        {"granitemoe", "TokenizersBackend", true},
        {"llava", "TokenizersBackend", true},
        {"ministral", "TokenizersBackend", true},
        {"mistral", "TokenizersBackend", true},
        {"mistral3", "TokenizersBackend", true},
        {"mixtral", "TokenizersBackend", true},
        {"olmo2", "TokenizersBackend", true},
        {"phi3", "TokenizersBackend", true},
        {"qwen2", "Qwen2Tokenizer", true},
        {"qwen3", "Qwen2Tokenizer", false},
        {"qwen3_5", "Qwen3_5Tokenizer", true},
        {"qwen3_5_moe", "Qwen3_5Tokenizer", true},
        {"qwen3_5_moe_text", "Qwen3_5Tokenizer", true},
        {"qwen3_5_text", "Qwen3_5Tokenizer", false},
        {"qwen3_moe", "Qwen2Tokenizer", false},
        {"qwen3_next", "Qwen2Tokenizer", false},
    };
    for (size_t i = 0; i < COUNT_OF(usual); i++)
        if (span_is(model_type, usual[i].model_type) && (usual[i].overrules || named.size == 0))
            return span_of(usual[i].class);
    return named;
}

static void write_byte_level(const struct tokenizer_class *class, const struct json_object *settings,
                             struct buffer *out)
{
    const bool adds_space = json_object_get_boolean(json_member(settings, "add_prefix_space"));
    buffer_printf(out, "{'model': {}, 'normalizer': %s, 'decoder': {'type': 'ByteLevel'},",
                  class->composes ? "{'type': 'NFC'}" : "null");
    buffer_append_string(out, "'pre_tokenizer': {'type': 'Sequence', 'pretokenizers': [");
    if (class->pattern) {
        buffer_append_string(out, "{'type': 'Split', 'behavior': 'Isolated', 'pattern': {'Regex': ");
        json_write_string(out, span_of(class->pattern));
        buffer_append_string(out, "}},");
    }
    buffer_printf(out, "{'type': 'ByteLevel', 'add_prefix_space': %s, 'use_regex': %s}]}}",
                  adds_space ? "true" : "false", class->pattern ? "false" : "true");
}

#define SENTENCEPIECE_DECODERS                                                                               \
    "{'type': 'Replace', 'pattern': {'String': '▁'}, 'content': ' '}, {'type': 'ByteFallback'}, {'type': " \
    "'Fuse'}"

static void write_llama(const struct json_object *settings, struct buffer *out)
{
    const struct json_object *setting = json_member(settings, "add_prefix_space");
    const bool adds_space = !setting || json_object_get_boolean(setting);
    const char *where = json_object_get_boolean(json_member(settings, "legacy")) ? "always" : "first";
    buffer_printf(out,
                  "{'model': {'byte_fallback': true}, 'normalizer': null,"
                  "'pre_tokenizer': {'type': 'Metaspace', 'replacement': '▁', 'split': false,"
                  "                  'prepend_scheme': '%s'},"
                  "'decoder': {'type': 'Sequence', 'decoders': [" SENTENCEPIECE_DECODERS "%s]}}",
                  adds_space ? where : "never",
                  adds_space ? ", {'type': 'Strip', 'content': ' ', 'start': 1}" : "");
}

static void write_gemma(struct buffer *out)
{
    buffer_append_string(
        out,
        "{'model': {'byte_fallback': true},"
        "'normalizer': {'type': 'Replace', 'pattern': {'String': ' '}, 'content': '▁'},"
        "'pre_tokenizer': {'type': 'Split', 'pattern': {'String': ' '}, 'behavior': 'MergedWithPrevious'},"
        "'decoder': {'type': 'Sequence', 'decoders': [" SENTENCEPIECE_DECODERS "]}}");
}

struct json_object *tokenizer_class_file(const struct tokenizer_class *class,
                                         const struct json_object *settings)
{
    struct buffer text = {0};
    switch (class->steps) {
    case STEPS_BYTE_LEVEL: write_byte_level(class, settings, &text); break;
    case STEPS_LLAMA: write_llama(settings, &text); break;
    case STEPS_GEMMA: write_gemma(&text); break;
    }
    return parse_own_json(&text);
}
