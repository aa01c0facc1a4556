/* A LoRA adapter in PEFT's format, checked against a model. Its numbers are read a module at a time, since
 * fresh memory for all of them would cost more than the reading. */
#pragma once

#include "common/error.h"
#include "worker/model/spec.h"

/* A matrix of the model that an adapter may change, or a stack of such. */
struct lora_target {
    const char *module; /* As in weight_part: in a stack, its last "*" stands for the expert's number. */
    uint32_t outputs, inputs; /* All that the module has, whatever share a rank holds. */
    uint32_t experts;         /* 0 unless it is a stack. */
};

/* The module's output gains scale * (in * a^T) * b^T. */
struct lora_shape {
    uint32_t rank; /* 0 if the adapter leaves the module alone. */
    float scale;
    const void *a_identity; /* Within an expert, modules that share their `a` have the same. */
};

struct lora_factors {
    const float *a; /* [rank, inputs] */
    const float *b; /* [outputs, rank] */
};

struct peft_model {
    const struct model_spec *spec;
    /* Distinct, and the same on every rank. The head is among them under its own name, even if it is tied. */
    const struct lora_target *targets;
    size_t target_count;
    uint32_t max_rank;
    size_t max_bytes; /* Of the factors as floats. A larger adapter is refused before it is read. */
    /* Of the served weights and of the first ones; either may be NULL. PEFT may save a copy of the head or
     * the embedding with an adapter, which passes only if one of these folders has the same. */
    const char *base_folders[2];
    bool passed_before; /* Then any such copy passes, as the weights may have changed since. */
};

struct peft_summary {
    /* Of the modules, ranks, scales and numbers, however the files spell, order or store them. */
    uint64_t hash_low, hash_high;
    uint32_t rank;           /* The highest. */
    uint64_t rounded_values; /* Doubles that are no floats. */
};

struct peft_adapter;

/* Refuses by name whatever would make PEFT compute something else than these factors. `model` must outlive
 * the result. Errors begin with a file's path. Any one thread. */
struct peft_adapter *peft_open(const char *folder, const struct peft_model *model, struct error *err);
/* Takes NULL. */
void peft_close(struct peft_adapter *adapter);

/* `expert` is 0 unless the target is a stack. */
struct lora_shape peft_shape(const struct peft_adapter *adapter, size_t target, uint32_t expert);

/* For a module that has a rank. Its numbers are finite, and last until the next call. Ask for a stack's
 * experts one after another, as they may be stored together. */
bool peft_read(struct peft_adapter *adapter, size_t target, uint32_t expert, struct lora_factors *factors,
               struct error *err);

/* Once all have been read. It fails if the file has changed meanwhile. */
bool peft_summarise(const struct peft_adapter *adapter, struct peft_summary *summary, struct error *err);
