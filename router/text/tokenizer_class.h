/* The tokenizer classes of transformers. Each takes only the vocabulary, the merges and the
 * post-processor from tokenizer.json, and brings its own steps and special tokens. */
#pragma once

#include "common/json.h"

enum class_steps {
    STEPS_BYTE_LEVEL,
    STEPS_LLAMA, /* SentencePiece's, with a space before the text. */
    STEPS_GEMMA, /* SentencePiece's, without one. */
};

struct tokenizer_class {
    const char *name;
    const char *bos_token, *eos_token, *unk_token, *pad_token, *mask_token; /* The defaults, or NULL. */
    enum class_steps steps;
    bool composes;              /* Its normalizer is NFC. */
    const char *pattern;        /* Of its Split; NULL if ByteLevel splits. */
    bool resets_special_tokens; /* They lose lstrip and their other flags. */
    bool drops_post_processor;
};

/* NULL for a class that takes the file as it is, and for one that is unknown here. */
const struct tokenizer_class *tokenizer_class_find(struct span name);
bool tokenizer_class_is_known(struct span name);

/* The name of the class that AutoTokenizer uses, given the one that the folder names, if any. */
struct span tokenizer_class_choose(struct span model_type, struct span named);

/* What the class would save as tokenizer.json, less the tokens, the merges and the post-processor.
 * `settings` is tokenizer_config.json, or NULL. The caller releases the result. */
struct json_object *tokenizer_class_file(const struct tokenizer_class *class,
                                         const struct json_object *settings);
