/* PEFT saves the head's own weight with an adapter on it, and on request the embedding's, and loads them over
 * the base's. Such a copy can be left out only if it equals the base's. */
#pragma once

#include "worker/peft/numbers.h"
#include "worker/peft/peft.h"

/* Refuses the weight of any other module, and one that differs. The caller names the tensor. */
bool base_copy_check(const struct peft_model *model, const char *module, struct stored_matrix copy,
                     struct error *err);
