/* The "pre_tokenizer" section, which cuts text into the words that BPE encodes. */
#pragma once

#include "router/jinja/marked.h"
#include "router/text/loading.h"
#include "router/text/pattern.h"

/* What becomes of the text that a pattern matches. */
enum split_behavior {
    SPLIT_ISOLATED,
    SPLIT_REMOVED,
    SPLIT_MERGED_WITH_PREVIOUS,
    SPLIT_MERGED_WITH_NEXT,
    SPLIT_CONTIGUOUS,
};

/* Every kind of step is some of these three, in this order. */
struct pre_tokenizer_step {
    struct metaspace spaces; /* Respells and prepends a space, unless `symbol` is empty. */
    struct pattern *pattern; /* Splits, unless NULL. */
    bool spells_bytes;       /* Respells in the byte alphabet. */
    enum split_behavior behavior;
    bool invert;
};

struct pre_tokenizer {
    struct pre_tokenizer_step steps[MAX_TOKENIZER_STEPS];
    size_t step_count;
};

/* Call pre_tokenizer_free even if this fails. */
bool pre_tokenizer_load(struct pre_tokenizer *pre_tokenizer, struct json_object *section,
                        struct loading *loading);
void pre_tokenizer_free(struct pre_tokenizer *pre_tokenizer);

/* One thread's run over a text. Words are handed on as they are found, and never collected. */
struct word_splitter {
    const struct pre_tokenizer *pre_tokenizer;
    struct pattern_matcher *matcher;
    bool (*take_word)(void *context, struct span word);
    void *context;
    struct error *err;
    struct marked_buffer respaced; /* Only one step of each kind can use these. */
    struct buffer spelled;
};

/* `at_start` says that nothing, not even an added token, came before `text`. */
bool word_splitter_run(struct word_splitter *splitter, struct span text, bool at_start);

/* Destroys the matcher too. */
void word_splitter_free(struct word_splitter *splitter);
