/* What the router knows of the model that it serves. Any thread may read it. Only its fingerprint, its
 * adapters and its atomic members change. */
#pragma once

#include <stdatomic.h>

#include "common/arena.h"
#include "common/bounds.h"
#include "common/classifier.h"
#include "common/json.h"
#include "common/sparsity.h"
#include "router/grammar/grammar.h"
#include "router/output/format.h"
#include "router/text/chat.h"
#include "router/text/tokenizer.h"

enum { FINGERPRINT_BYTES = 40, FINGERPRINT_HASH_BYTES = 16 };

struct fingerprint {
    char text[FINGERPRINT_BYTES];
};

struct fingerprint fingerprint_of_hash(const uint8_t hash[FINGERPRINT_HASH_BYTES]);

struct token_text {
    struct span piece;
    bool is_special;
};

struct served_model {
    const char *name;
    const struct tokenizer *tokenizer;
    const struct chat_template *chat;
    const struct output_format *output_format;
    bool is_early_family;  /* Served before there were tools and reasoning, so it keeps its ways. */
    bool splits_reasoning; /* Of every chat. */
    struct grammars *grammars;
    const struct token_text *token_texts; /* [vocabulary_size] */
    size_t longest_piece_bytes;

    struct fingerprint fingerprint; /* Only through the functions below, as are the next two. */
    struct served_adapter *adapters;
    size_t adapter_count;
    atomic_bool weights_may_change; /* New requests may wait, so their fingerprint is not known yet. */
    char device[128];
    char quantize[8], activations[8], stored_codes[24]; /* See GetModelResponse. */
    char dtype[8], kv_cache_type[8];                    /* Likewise. */
    atomic_bool paused;                                 /* Likewise. */
    _Atomic int64_t rounded_values;                     /* Likewise, or -1 for the weights of the start. */
    const char *_Atomic draft;                          /* "none" while restarted workers do without it. */
    uint32_t ranks;

    uint32_t vocabulary_size, context_tokens;
    struct sparsity sparsity;
    bool has_states; /* Of recurrent layers. */
    struct classifier classifier;
    struct json_object *label_names; /* config.json's id2label, or NULL. */
    bool has_bos;
    uint32_t bos_id;
    struct id_list eos_ids;
};

/* The present one, which with --adapter is that adapter's. A reply carries that of its stream. */
struct fingerprint served_model_fingerprint(const struct served_model *model);
void served_model_set_fingerprint(struct served_model *model, struct fingerprint fingerprint);

/* Refuses a request that wants another fingerprint. An empty `wanted` takes any. */
bool fingerprint_check(struct fingerprint own, struct span wanted, struct error *err);

/* ---- Adapters. Each answer is of one moment; the engine has the last word when it admits a request. */

struct served_adapter {
    char name[MAX_ADAPTER_NAME_BYTES + 1];
    struct fingerprint fingerprint;
    uint32_t rank;
};

/* Those that can be named, sorted by name, without the one of --adapter. The list lives in `arena`. */
const struct served_adapter *served_model_list_adapters(const struct served_model *model, struct arena *arena,
                                                        size_t *count);

/* The fingerprint of what a request's `model` would pick: an adapter, or with the model's own name or none,
 * the model. Fails with ERROR_NOT_FOUND. */
bool served_model_find(const struct served_model *model, struct span name, struct fingerprint *fingerprint,
                       struct error *err);

/* Sets `err` as served_model_find does, and returns false. */
bool served_model_refuse_name(const struct served_model *model, struct span name, struct error *err);

/* Takes ownership of `adapters`, which may be in any order. */
void served_model_set_adapters(struct served_model *model, struct served_adapter *adapters, size_t count);
