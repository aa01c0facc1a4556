/* The sizes that router and workers agree on. docs/api.md lists those that a client can meet. */
#pragma once

enum {
    TOKENS_PER_BLOCK = 16, /* Of the KV cache. */
    MAX_OPEN_STEPS = 2,    /* Plans that the workers have been sent and have not answered. */
    MAX_RANKS = 16,
    MAX_DRAFT_TOKENS = 15,
    MAX_TOP_LOGPROBS = 1024,
    MAX_SELECTED_IDS = 1024, /* At one position. */
    MAX_BIASED_IDS = 1024,
    MAX_BAD_WORD_TOKENS = 8192, /* Of all words, with and without a space before them. */
    MAX_STOP_IDS = 256,         /* Of a request. */
    MAX_EOS_IDS = 64,           /* Of a model. */
    MAX_LORAS = 1024,
    MAX_LORA_RANK = 512,
    MAX_ADAPTER_NAME_BYTES = 256,
    MAX_VOCABULARY = 1 << 20,
};
