/* Builds the served model from its two sources: the text files in its folder, which the router reads,
 * and what the workers say of the weights. */
#pragma once

#include "common/settings.h"
#include "router/engine/link.h"
#include "router/request/served_model.h"

/* Reads the tokenizer and the chat template, which are those of --adapter if it has them, and checks the
 * drafter's tokenizer against them. The caller owns the result, which borrows from `settings`. */
struct served_model *served_model_load(const struct settings *settings, struct error *err);
void served_model_destroy(struct served_model *model);

/* Adds what the first group of workers says. */
void served_model_complete(struct served_model *model, const Lockstep__Worker__V1__Hello *hello,
                           struct weights_sum weights);

/* The fingerprint that it would have with these workers and weights. */
struct fingerprint served_model_fingerprint_with(const struct served_model *model,
                                                 const Lockstep__Worker__V1__Hello *hello,
                                                 struct weights_sum weights);

/* Refuses a folder of new weights whose tokenizer or chat template means something else than the
 * served one, which stays in force. It need not have a tokenizer, nor an adapter's a template. */
bool served_model_check_folder(const struct served_model *model, const char *folder, bool is_adapter,
                               struct error *err);

/* Whether a later group can carry on the streams of the first, if it has these weights. `served` is their
 * fingerprint without an adapter. */
bool served_model_matches(const struct served_model *model, struct fingerprint served,
                          const Lockstep__Worker__V1__Hello *hello, struct weights_sum weights,
                          struct error *err);
