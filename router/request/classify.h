/* A prompt to classify is a request to score one token after it, whose row has a logit for each label. So it
 * is batched, cached and run again after a loss as any other. */
#pragma once

#include "router/request/validate.h"

/* docs/classifiers.md lists these. The second keeps a reply under gRPC's 4 MiB. */
enum { MAX_CLASSIFIED_PROMPTS = 2048, MAX_CLASSIFIED_SCORES = 500 * 1000 };

/* Checks all but the prompts, as validate_batch does. */
struct request *validate_classify(const struct served_model *model,
                                  const Lockstep__V1__ClassifyRequest *message, struct error *err);

/* The request for one of the prompts. Errors speak of it as `prompt`. `given_tokens` gets its length with any
 * padding at its end, which the request lacks. */
struct request *validate_classified_prompt(const struct served_model *model, struct request *shared,
                                           const Lockstep__V1__ClassifyRequest *message, size_t index,
                                           uint32_t *given_tokens, struct error *err);

/* As config.json's id2label has it, or as transformers would make it up. Valid for as long as both are. */
struct span label_name(const struct served_model *model, uint32_t label, struct arena *arena);

/* Both have a number for each label. The bits are the same on every machine. */
void label_probabilities(struct classifier classifier, const float *logits, float *probabilities);
