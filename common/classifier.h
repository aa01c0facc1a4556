/* What a ...ForSequenceClassification model has in place of a language model's head. */
#pragma once

#include <stdint.h>

enum { MAX_LABELS = 1 << 16 };

/* How logits become probabilities. */
enum label_activation { LABELS_SOFTMAX, LABELS_SIGMOID, LABELS_IDENTITY };

#define NO_PAD_ID UINT32_MAX

/* All zero for a language model. */
struct classifier {
    uint32_t labels;
    uint32_t pad_id;     /* The last token that is not this one gives the scores. */
    uint32_t activation; /* enum label_activation */
};
