/* Cuts a prompt as its truncate_prompt_tokens and truncation_side ask. */
#pragma once

#include "lockstep/v1/inference.pb-c.h"
#include "router/request/served_model.h"

struct truncation {
    size_t kept_tokens; /* SIZE_MAX keeps all. */
    bool keeps_start;
};

/* `output_tokens` is what a limit of -1 leaves room for. */
bool read_truncation(const struct served_model *model, const Lockstep__V1__Prompt *prompt,
                     uint32_t output_tokens, struct truncation *out, struct error *err);

/* Returns whether it cut any. Spares the special tokens that `tokenizer` has added, unless that is NULL. */
bool truncate_prompt(struct id_list *ids, struct truncation truncation, const struct tokenizer *tokenizer);
