/* How a token is drawn, after validation. docs/logprobs.md specifies the draw. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define LEAST_TEMPERATURE 1e-5F

/* The numbers of the API's Sampling message. Its lists travel beside it. */
struct sampling {
    float repetition_penalty; /* 1 is off. */
    float presence_penalty, frequency_penalty;
    uint32_t min_tokens;
    float temperature; /* A request below the least is greedy, and arrives as temperature 1 with top_k 1. */
    uint32_t top_k;    /* 0 keeps all. */
    float top_p;       /* 1 keeps all. */
    float min_p;       /* 0 keeps all. */
};

/* The API's defaults, which change nothing. */
#define NEUTRAL_SAMPLING ((struct sampling){.repetition_penalty = 1, .temperature = 1, .top_p = 1})

/* ---- The lists that remove tokens, as validation and every device read them */

#ifdef __CUDACC__
#define SAMPLING_INLINE static inline __host__ __device__
#else
#define SAMPLING_INLINE static inline
#endif

enum { MASK_WORD_IDS = 32 };

/* A mask has a bit for each id, the lowest first, and may leave off words of zeros. None allows all. */
SAMPLING_INLINE bool mask_allows(const uint32_t *words, uint32_t word_count, uint32_t id)
{
    const uint32_t word = id / MASK_WORD_IDS;
    return word_count == 0 || (word < word_count && (words[word] >> id % MASK_WORD_IDS & 1));
}

/* A list of bad words holds the ids of one after the other, with this bit set in the last id of each. */
#define BAD_WORD_END 0x80000000U

/* Whether words[at] ends a word whose other ids are the last of the output. */
SAMPLING_INLINE bool bad_word_is_due(const uint32_t *words, uint32_t at, const uint32_t *output,
                                     uint32_t output_count)
{
    if (!(words[at] & BAD_WORD_END)) return false;
    for (; at > 0 && !(words[at - 1] & BAD_WORD_END); at--, output_count--)
        if (output_count == 0 || output[output_count - 1] != words[at - 1]) return false;
    return true;
}
