/* The sampler as the API's comments read, by sorting. With the tuned samplers it shares only the noise's
 * uniform numbers. Adjusted logits are fp32, as specified; all that follows is in double precision. */
#include <float.h>

#include "common/memory.h"
#include "common/numbers.h"
#include "kernels/math/noise.h"
#include "kernels/reference/kernels.h"

struct entry {
    uint32_t id;
    float logit;
};

struct ranking {
    struct entry *entries; /* Most likely first. */
    uint32_t *places;      /* By id. */
    uint32_t vocabulary, kept;
    double temperature;
    double log_total; /* Of the kept tokens' weights. */
};

static int compare_entries(const void *left, const void *right)
{
    const struct entry *a = left, *b = right;
    if (a->logit != b->logit) return a->logit > b->logit ? -1 : 1;
    return a->id < b->id ? -1 : 1;
}

static double scaled_at(const struct ranking *ranking, uint32_t place)
{
    return ((double)ranking->entries[place].logit - ranking->entries[0].logit) / ranking->temperature;
}

static double weight_between(const struct ranking *ranking, uint32_t first, uint32_t end)
{
    double sum = 0;
    for (uint32_t place = first; place < end; place++) sum += exp(scaled_at(ranking, place));
    return sum;
}

static void keep(struct ranking *ranking, uint32_t count)
{
    ranking->kept = count;
    ranking->log_total = log1p(weight_between(ranking, 1, count));
}

static struct ranking rank(const float *logits, uint32_t vocabulary, double temperature)
{
    struct ranking ranking = {NEW_ARRAY(struct entry, vocabulary), NEW_ARRAY(uint32_t, vocabulary),
                              vocabulary, .temperature = temperature};
    uint32_t finite = 0;
    for (uint32_t id = 0; id < vocabulary; id++) {
        ranking.entries[id] = (struct entry){id, logits[id]};
        finite += isfinite(logits[id]) != 0;
    }
    qsort(ranking.entries, vocabulary, sizeof(struct entry), compare_entries);
    for (uint32_t place = 0; place < vocabulary; place++) ranking.places[ranking.entries[place].id] = place;
    keep(&ranking, finite);
    return ranking;
}

static void ranking_release(struct ranking *ranking)
{
    free(ranking->entries);
    free(ranking->places);
}

/* ---- Processing */

static void penalise(float *logits, const struct sample_args *args, const struct sample_row *row)
{
    const struct sampling *sampling = &row->sampling;
    const uint32_t *history = slot_tokens(&args->tables, row->slot);
    bool *seen = NEW_ARRAY(bool, args->vocabulary);
    uint32_t *times_output = NEW_ARRAY(uint32_t, args->vocabulary);
    for (uint32_t position = 0; position <= row->position; position++) {
        if (history[position] >= args->vocabulary) continue;
        seen[history[position]] = true;
        times_output[history[position]] += position >= row->prompt_tokens;
    }
    for (uint32_t id = 0; id < args->vocabulary; id++) {
        float logit = logits[id];
        if (seen[id])
            logit = logit > 0 ? logit / sampling->repetition_penalty : logit * sampling->repetition_penalty;
        if (times_output[id] > 0) logit -= sampling->presence_penalty;
        logit -= sampling->frequency_penalty * (float)times_output[id];
        logits[id] = fmaxf(-FLT_MAX, fminf(logit, FLT_MAX));
    }
    free(seen);
    free(times_output);
}

static bool is_in_mask(const struct sample_args *args, struct list_range mask, uint32_t id)
{
    return id / 32 < mask.count && args->lists[mask.first + id / 32] & 1U << id % 32;
}

static void remove_listed(float *logits, const struct sample_args *args, const struct sample_row *row,
                          uint32_t output_tokens)
{
    for (uint32_t id = 0; row->allowed_mask.count > 0 && id < args->vocabulary; id++)
        if (!is_in_mask(args, row->allowed_mask, id)) logits[id] = -INFINITY;
    const uint32_t *next = slot_tokens(&args->tables, row->slot) + row->position + 1;
    for (uint32_t i = 0, first = 0; i < row->bad_words.count; i++) {
        const uint32_t *last = &args->lists[row->bad_words.first + i], id = *last - BAD_WORD_END,
                       before = i - first;
        if (*last < BAD_WORD_END) continue;
        if (id < args->vocabulary && before <= output_tokens &&
            memcmp(last - before, next - before, before * sizeof *last) == 0)
            logits[id] = -INFINITY;
        first = i + 1;
    }
}

/* The logarithm of the sum of exp((logit - origin) / temperature). */
static double log_weight(const float *logits, uint32_t count, double origin, double temperature)
{
    double top = -INFINITY, sum = 0;
    for (uint32_t id = 0; id < count; id++) top = fmax(top, logits[id]);
    if (top == -INFINITY) return top;
    for (uint32_t id = 0; id < count; id++) sum += exp((logits[id] - top) / temperature);
    return (top - origin) / temperature + log(sum);
}

/* Returns the logarithm of the share that it allows. */
static double constrain(float *logits, const struct sample_args *args, const struct sample_row *row)
{
    const uint32_t vocabulary = args->vocabulary;
    float *forbidden = NEW_ARRAY(float, vocabulary);
    double top = -INFINITY;
    for (uint32_t id = 0; id < vocabulary; id++) {
        const bool allowed = is_in_mask(args, row->constraint, id);
        top = fmax(top, logits[id]);
        forbidden[id] = allowed ? -INFINITY : logits[id];
        if (!allowed) logits[id] = -INFINITY;
    }
    const double log_odds = log_weight(forbidden, vocabulary, top, row->sampling.temperature) -
                            log_weight(logits, vocabulary, top, row->sampling.temperature);
    free(forbidden);
    return -(fmax(log_odds, 0) + log1p(exp(-fabs(log_odds))));
}

static struct ranking rank_adjusted(const float *raw, const struct sample_args *args,
                                    const struct sample_row *row, double *allowed_log_mass)
{
    float *logits = memory_duplicate(raw, args->vocabulary * sizeof(float));
    for (uint32_t i = 0; i < row->bias_ids.count; i++) {
        const uint32_t id = args->lists[row->bias_ids.first + i];
        if (id < args->vocabulary) logits[id] += float_from_bits(args->lists[row->bias_values.first + i]);
    }
    penalise(logits, args, row);
    const uint32_t output_tokens = MAX(row->position + 1, row->prompt_tokens) - row->prompt_tokens;
    for (uint32_t i = 0; i < row->ending_ids.count; i++) {
        const uint32_t id = args->lists[row->ending_ids.first + i];
        if (id < args->vocabulary && output_tokens < row->sampling.min_tokens) logits[id] = -INFINITY;
    }
    remove_listed(logits, args, row, output_tokens);
    *allowed_log_mass = row->constraint.count > 0 ? constrain(logits, args, row) : 0;
    const struct ranking ranking = rank(logits, args->vocabulary, row->sampling.temperature);
    free(logits);
    return ranking;
}

/* Returns the logarithm of the share that it keeps. */
static double filter(struct ranking *ranking, const struct sampling *sampling)
{
    const uint32_t finite = ranking->kept;
    uint32_t kept = sampling->top_k > 0 ? MIN(sampling->top_k, finite) : finite;
    if (sampling->top_p < 1) {
        const double wanted = sampling->top_p * weight_between(ranking, 0, kept);
        uint32_t count = 1;
        for (double held = 1; held < wanted && count < kept; count++) held += exp(scaled_at(ranking, count));
        kept = count;
    }
    while (exp(scaled_at(ranking, kept - 1)) < sampling->min_p) kept--;
    keep(ranking, kept);
    return -log1p(weight_between(ranking, kept, finite) / weight_between(ranking, 0, kept));
}

static uint32_t draw(const struct ranking *ranking, const struct sample_row *row)
{
    const struct noise_source source = {row->seed_low, row->seed_high, row->choice, row->position + 1};
    uint32_t best_id = 0;
    double best_score = -INFINITY;
    for (uint32_t id = 0; id < ranking->vocabulary; id++) {
        if (ranking->places[id] >= ranking->kept) continue;
        const double uniform = noise_uniform(noise_words(source, id / PHILOX_WORDS).words[id % PHILOX_WORDS]);
        const double score = scaled_at(ranking, ranking->places[id]) - log(-log1p(-uniform));
        if (score > best_score) {
            best_score = score;
            best_id = id;
        }
    }
    return best_id;
}

/* ---- Reporting */

static float reported(double value)
{
    return (float)value == 0 ? 0 : (float)value;
}

static float value_of(const struct ranking *ranking, uint32_t id, bool as_logit)
{
    if (id >= ranking->vocabulary || ranking->places[id] >= ranking->kept) return -INFINITY;
    const uint32_t place = ranking->places[id];
    return reported(as_logit ? ranking->entries[place].logit / ranking->temperature
                             : scaled_at(ranking, place) - ranking->log_total);
}

static double entropy(const struct ranking *ranking)
{
    double sum = 0;
    for (uint32_t place = 0; place < ranking->kept; place++) {
        const double logprob = scaled_at(ranking, place) - ranking->log_total;
        sum -= exp(logprob) * logprob;
    }
    return sum;
}

static void report_numbers(struct report_row *report, const struct ranking *raw,
                           const struct ranking *processed, const struct sample_args *args,
                           const struct sample_row *row)
{
    const struct report_shape shape = row->shape;
    const bool as_logit = row->mode == REPORT_RAW_LOGITS || row->mode == REPORT_PROCESSED_LOGITS;
    const struct ranking *shown =
        row->mode == REPORT_RAW_LOGPROBS || row->mode == REPORT_RAW_LOGITS ? raw : processed;
    report->raw = value_of(raw, report->token, false);
    report->processed = value_of(processed, report->token, false);
    report->value = value_of(shown, report->token, as_logit);
    report->rank = raw->places[report->token] + 1;
    report->entropy = reported(entropy(raw));
    report->kept = processed->kept;
    for (uint32_t i = 0; i < shape.top; i++) {
        report_top_ids(report)[i] = shown->entries[i].id;
        report_top_values(report, shape)[i] = value_of(shown, shown->entries[i].id, as_logit);
    }
    for (uint32_t i = 0; i < shape.selected; i++)
        report_selected_values(report, shape)[i] =
            value_of(shown, args->lists[row->selected_first + i], as_logit);
    for (uint32_t id = 0; id < shape.whole; id++)
        report_whole_values(report, shape)[id] = value_of(shown, id, as_logit);
}

static void sample_finite(struct report_row *report, const float *logits, const struct sample_args *args,
                          const struct sample_row *row)
{
    double allowed_log_mass;
    struct ranking raw = rank(logits, args->vocabulary, 1);
    struct ranking processed = rank_adjusted(logits, args, row, &allowed_log_mass);
    if (processed.kept > 0) {
        const double kept_log_mass = filter(&processed, &row->sampling);
        const uint32_t token = row->task == SAMPLE_KNOWN
                                   ? slot_tokens(&args->tables, row->slot)[row->position + 1]
                                   : draw(&processed, row);
        if (token < args->vocabulary) *report = (struct report_row){.token = token, .valid = 1};
        if (report->valid && row->mode != REPORT_TOKEN_ONLY) {
            report->kept_log_mass = reported(kept_log_mass);
            report->allowed_log_mass = reported(allowed_log_mass);
            report_numbers(report, &raw, &processed, args, row);
        }
    }
    ranking_release(&raw);
    ranking_release(&processed);
}

static bool all_finite(const float *logits, uint32_t count)
{
    for (uint32_t id = 0; id < count; id++)
        if (!isfinite(logits[id])) return false;
    return true;
}

void reference_sample(struct backend *backend, const struct sample_args *args)
{
    (void)backend;
    for (uint32_t r = 0; r < args->row_count; r++) {
        const struct sample_row *row = &args->rows[r];
        if (row->slot == SLOT_NONE) continue;
        const float *logits = args->logits + (size_t)r * args->logits_stride;
        struct report_row *report =
            memset(args->reports + row->report_first, 0, report_words(row->shape) * sizeof(uint32_t));
        if (all_finite(logits, args->vocabulary)) sample_finite(report, logits, args, row);
        if (row->task == SAMPLE_GUESS)
            slot_tokens(&args->tables, row->slot)[row->position + 1] = report->token;
    }
}

void reference_accept(struct backend *backend, const struct accept_args *args)
{
    (void)backend;
    for (uint32_t s = 0; s < args->span_count; s++) {
        const struct draft_span span = args->spans[s];
        args->accepted[s] = 0;
        if (span.slot == SLOT_NONE) continue;
        uint32_t *drafts = slot_tokens(&args->tables, span.slot) + span.position + 1;
        for (uint32_t i = 0;; i++) {
            const struct report_row *report =
                (const void *)(args->reports + span.report_first + i * span.row_words);
            if (i < span.drafted && report->valid && report->token == drafts[i]) continue;
            args->accepted[s] = i;
            drafts[i] = report->token;
            break;
        }
    }
}
