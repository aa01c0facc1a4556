/* Tells whether two tokenizer files treat text alike, apart from their tokens and merges. */
#pragma once

#include "common/json.h"

enum pipeline_part { PART_NORMALIZER, PART_PRE_TOKENIZER, PART_DECODER, PART_MODEL_OPTIONS, PIPELINE_PARTS };

/* A hash of the settings that act in each part, however they were written. */
struct pipeline {
    uint8_t digests[PIPELINE_PARTS][16];
};

/* A part that cannot be loaded equals no part that can. */
struct pipeline pipeline_of(const struct json_object *file);

/* The name of the first part that differs; NULL if none does. */
const char *pipeline_difference(const struct pipeline *a, const struct pipeline *b);
