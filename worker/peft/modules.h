/* Finds the model's matrices by the names that any version of transformers gives them. */
#pragma once

#include "common/arena.h"
#include "worker/peft/peft.h"

struct module_index {
    const struct peft_model *model;
    const struct lora_target **sorted; /* By name. */
    struct arena *arena;
};

struct found_module {
    const struct lora_target *targets[2]; /* With two, the first half of its outputs is the first one's. */
    uint32_t target_count;
    uint32_t first_expert, expert_count; /* A matrix outside a stack counts as expert 0. */
    bool is_one_expert;
};

/* It lives in `arena`. */
struct module_index modules_index(const struct peft_model *model, struct arena *arena);

/* `parameter` is "weight", or the name of a stack in a module of fused experts. */
bool modules_find(const struct module_index *index, const char *module, const char *parameter,
                  struct found_module *found);

/* Whether it projects keys or values in a layer that uses none of its own. */
bool modules_is_spare(const struct module_index *index, const char *module);
