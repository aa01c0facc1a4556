/* The "normalizer" section. It lives in the tokenizer's arena. */
#pragma once

#include "router/text/loading.h"
#include "router/text/normal_form.h"
#include "router/text/pattern.h"

struct normalizer {
    struct normalizer_step {
        enum { NORMALIZE_FORM, NORMALIZE_PREPEND, NORMALIZE_REPLACE, NORMALIZE_LOWER, NORMALIZE_STRIP } kind;
        struct normal_form form;
        struct span prefix;
        struct replacement replacement;
        struct pattern *pattern; /* Unless NULL, it stands for the replacement's `from`. */
        bool strips_left, strips_right;
    } steps[MAX_TOKENIZER_STEPS];
    size_t step_count;
};

/* Call normalizer_free even if this fails. */
bool normalizer_load(struct normalizer *normalizer, struct json_object *section, struct loading *loading);
void normalizer_free(struct normalizer *normalizer);

/* One thread's run over a text. Set the first three members, zero the rest, and free `storage`. */
struct normalizing {
    const struct normalizer *normalizer;
    struct pattern_matcher *matcher;
    struct error *err;
    struct marked_buffer storage;
    bool lost_start; /* The result does not begin with the text's first character, nor with what that became.
                      */
};

/* Leaves `*text` alone, or points it into the storage, whose earlier content is lost. */
bool normalizer_apply(struct normalizing *run, struct marked *text);

void replacement_apply(struct replacement replacement, struct marked text, struct marked_buffer *out);
