/* Bias, penalties and removals, applied to a copy so that the raw logits survive. */
#include "kernels/cpu/sample/distribution.h"

static const uint32_t *history_of(const struct sample_args *args, const struct sample_row *row)
{
    return args->tables.tokens + (size_t)row->slot * args->tables.token_stride;
}

static void add_bias(const struct sample_args *args, const struct sample_row *row, float *logits)
{
    for (uint32_t i = 0; i < row->bias_ids.count; i++) {
        const uint32_t id = args->lists[row->bias_ids.first + i];
        if (id < args->vocabulary) logits[id] += float_from_bits(args->lists[row->bias_values.first + i]);
    }
}

/* Touches only the history's ids in `counts`: each holds one more than its count in the output, and 0
 * once it has been penalised. */
static void penalise(const struct sample_args *args, const struct sample_row *row, float *logits,
                     uint32_t *counts)
{
    const uint32_t *history = history_of(args, row);
    for (uint32_t i = 0; i <= row->position; i++)
        if (history[i] < args->vocabulary) counts[history[i]] = 1;
    for (uint32_t i = row->prompt_tokens; i <= row->position; i++)
        if (history[i] < args->vocabulary) counts[history[i]]++;
    for (uint32_t i = 0; i <= row->position; i++) {
        const uint32_t id = history[i];
        if (id >= args->vocabulary || counts[id] == 0) continue;
        logits[id] = logit_penalised(logits[id], counts[id] - 1, &row->sampling);
        counts[id] = 0;
    }
}

static void remove_endings(const struct sample_args *args, const struct sample_row *row, float *logits)
{
    for (uint32_t i = 0; i < row->ending_ids.count; i++) {
        const uint32_t id = args->lists[row->ending_ids.first + i];
        if (id < args->vocabulary) logits[id] = -INFINITY;
    }
}

static void remove_bad_words(const struct sample_args *args, const struct sample_row *row, float *logits)
{
    const uint32_t *words = args->lists + row->bad_words.first;
    for (uint32_t at = 0; at < row->bad_words.count; at++) {
        const uint32_t id = words[at] & ~BAD_WORD_END;
        if (id < args->vocabulary &&
            sampling_forbids_word(words, at, history_of(args, row), row->position, row->prompt_tokens))
            logits[id] = -INFINITY;
    }
}

const float *ISA(logits_adjust)(const struct sample_args *args, const struct sample_row *row,
                                const float *logits, float *adjusted, uint32_t *counts)
{
    const bool has_penalties = sampling_has_penalties(&row->sampling);
    const bool forbids_ending = sampling_forbids_ending(&row->sampling, row->position, row->prompt_tokens);
    const bool has_lists = row->bias_ids.count || row->allowed_mask.count || row->bad_words.count;
    if (!has_lists && !has_penalties && !forbids_ending) return logits;

    memcpy(adjusted, logits, args->vocabulary * sizeof(float));
    add_bias(args, row, adjusted);
    if (has_penalties) penalise(args, row, adjusted, counts);
    if (forbids_ending) remove_endings(args, row, adjusted);
    if (row->allowed_mask.count)
        ISA(mask_apply)(mask_in(args, row->allowed_mask), adjusted, adjusted, args->vocabulary);
    if (row->bad_words.count) remove_bad_words(args, row, adjusted);
    return adjusted;
}
