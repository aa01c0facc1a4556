#include "router/draft/guesser.h"

#include "common/memory.h"
#include "common/numbers.h"
#include "common/prefetch.h"

enum source { FROM_PREDICTION, FROM_PROMPT, FROM_OUTPUT, SOURCE_COUNT };

/* Matches are classed by their length. This is the class of each length; longer ones share the last. */
static const uint8_t STRENGTHS[] = {0, 1, 2, 3, 4, 4, 5, 5, 5, 5, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 7};
enum { STRENGTH_COUNT = 8 };

/* The chances assumed until a choice has its own record, and how many trials they weigh. */
static const float PREDICTION_PRIORS[STRENGTH_COUNT] = {0.55F, 0.7F, 0.8F, 0.85F, 0.9F, 0.9F, 0.93F, 0.96F};
static const float CONTEXT_PRIORS[STRENGTH_COUNT] = {0, 0.1F, 0.25F, 0.4F, 0.55F, 0.7F, 0.85F, 0.94F};
static const float PRIOR_TRIALS = 4, TRIAL_DECAY = 0.97F;

enum {
    PREDICTION_FIRST_MATCH = 4, /* A prediction is meant to begin where the output does. */
    RESUMED_MATCH_CREDIT = 12,
    OUTPUT_INDEX_TOKENS = 1024,
};

struct record {
    float hits, trials;
};

struct guesser {
    const struct guess_sources *sources;
    struct text_index output;
    uint32_t seen_tokens; /* Of the history. */
    struct follower followers[SOURCE_COUNT];
    struct record records[SOURCE_COUNT][STRENGTH_COUNT];
};

void guess_sources_init(struct guess_sources *sources, const struct request *request, bool in_context)
{
    *sources = (struct guess_sources){.request = request, .in_context = in_context};
    if (!in_context) return;
    text_index_init(&sources->prompt, request->prompt.count);
    text_index_extend(&sources->prompt, request->prompt);
}

void guess_sources_free(struct guess_sources *sources)
{
    text_index_free(&sources->prompt);
}

struct guesser *guesser_create(const struct guess_sources *sources)
{
    const struct request *request = sources->request;
    struct guesser *guesser = NEW(struct guesser);
    guesser->sources = sources;
    guesser->seen_tokens = request->prompt.count;
    guesser->followers[FROM_PREDICTION].matched = PREDICTION_FIRST_MATCH;
    if (sources->in_context) {
        text_index_init(&guesser->output, MIN(request->stop.max_tokens, OUTPUT_INDEX_TOKENS));
        follower_search(&guesser->followers[FROM_PROMPT], &sources->prompt, request->prompt, request->prompt);
    }
    return guesser;
}

void guesser_destroy(struct guesser *guesser)
{
    if (!guesser) return;
    text_index_free(&guesser->output);
    free(guesser);
}

/* Empty for a source that is not in use. */
static struct ids text_of(const struct guesser *guesser, enum source source, struct ids history)
{
    const struct request *request = guesser->sources->request;
    if (source == FROM_PREDICTION) return request->prediction;
    if (!guesser->sources->in_context) return (struct ids){0};
    if (source == FROM_PROMPT) return request->prompt;
    return (struct ids){history.ids + request->prompt.count, history.count - request->prompt.count};
}

static const struct text_index *index_of(const struct guesser *guesser, enum source source)
{
    if (source == FROM_OUTPUT) return &guesser->output;
    return source == FROM_PROMPT ? &guesser->sources->prompt : guesser->sources->request->prediction_index;
}

/* For the guess `ahead` tokens on. A copy that goes on after an edit is worth more than its short match. */
static uint32_t strength_of(const struct follower *follower, uint32_t ahead)
{
    const bool resumes = follower->matched > 0 && follower_resumes_copy(follower);
    const uint32_t matched = follower->matched + ahead + (resumes ? RESUMED_MATCH_CREDIT : 0);
    return STRENGTHS[MIN(matched, COUNT_OF(STRENGTHS) - 1)];
}

static float chance_of_hit(const struct guesser *guesser, enum source source, uint32_t ahead)
{
    const uint32_t strength = strength_of(&guesser->followers[source], ahead);
    const float prior = (source == FROM_PREDICTION ? PREDICTION_PRIORS : CONTEXT_PRIORS)[strength];
    const struct record *record = &guesser->records[source][strength];
    return (record->hits + PRIOR_TRIALS * prior) / (record->trials + PRIOR_TRIALS);
}

/* Scores the source's guess for each token that is new in `history`, and then looks for a better place. */
static void follow(struct guesser *guesser, enum source source, struct ids history)
{
    const struct ids whole = text_of(guesser, source, history);
    struct follower *follower = &guesser->followers[source];
    if (whole.count == 0) return;
    for (uint32_t at = guesser->seen_tokens; at < history.count; at++) {
        struct ids text = whole;
        if (source == FROM_OUTPUT) {
            /* Its follower must stay behind the token, or it would read the token itself. */
            text.count -= history.count - (at + 1);
            if (follower->next + 1 >= text.count) follower->next = text.count;
        }
        if (follower->next < text.count) {
            struct record *record = &guesser->records[source][strength_of(follower, 0)];
            record->hits = TRIAL_DECAY * record->hits + (float)(text.ids[follower->next] == history.ids[at]);
            record->trials = TRIAL_DECAY * record->trials + 1;
        }
        follower_advance(follower, text, history.ids[at]);
    }
    follower_search(follower, index_of(guesser, source), whole, history);
}

static void catch_up(struct guesser *guesser, struct ids history)
{
    if (guesser->seen_tokens == history.count) return;
    if (guesser->sources->in_context)
        text_index_extend(&guesser->output, text_of(guesser, FROM_OUTPUT, history));
    for (enum source source = 0; source < SOURCE_COUNT; source++) follow(guesser, source, history);
    guesser->seen_tokens = history.count;
}

/* The prediction wins while it has an even chance, since the client chose it. */
static enum source likeliest_source(const struct guesser *guesser, struct ids history)
{
    enum source best = SOURCE_COUNT;
    float best_chance = 0;
    for (enum source source = 0; source < SOURCE_COUNT; source++) {
        const struct follower *follower = &guesser->followers[source];
        if (follower->next >= text_of(guesser, source, history).count) continue;
        const float chance = chance_of_hit(guesser, source, 0);
        if (source == FROM_PREDICTION && chance >= 0.5F) return source;
        if (chance <= best_chance) continue;
        best = source;
        best_chance = chance;
    }
    return best;
}

void guesser_prefetch(const struct guesser *guesser, struct ids history)
{
    prefetch(guesser, sizeof *guesser);
    for (enum source source = 0; source < SOURCE_COUNT; source++)
        follower_prefetch(&guesser->followers[source], text_of(guesser, source, history));
    guesser_prefetch_search(guesser, history); /* Other entries than the next search's, but its pages. */
}

void guesser_prefetch_search(const struct guesser *guesser, struct ids history)
{
    if (guesser->sources->request->prediction.count > 0)
        text_index_prefetch(guesser->sources->request->prediction_index, history);
    if (!guesser->sources->in_context) return;
    text_index_prefetch(&guesser->sources->prompt, history);
    /* The output's index also gets an entry for each new token. */
    const uint32_t unseen = MIN(history.count - guesser->seen_tokens, MAX_DRAFT_TOKENS + 1);
    for (uint32_t end = history.count - unseen; end <= history.count; end++)
        text_index_prefetch(&guesser->output, (struct ids){history.ids, end});
}

void guesser_guess(struct guesser *guesser, struct ids history, uint32_t most, struct guess *guess)
{
    catch_up(guesser, history);
    const enum source source = likeliest_source(guesser, history);
    guess->count = 0;
    guess->predicted = source == FROM_PREDICTION;
    if (source == SOURCE_COUNT) return;
    const struct ids text = text_of(guesser, source, history);
    const struct follower *follower = &guesser->followers[source];
    const uint32_t left = text.count - follower->next;
    /* An output that repeats itself runs on into the guess. */
    guess->count = source == FROM_OUTPUT ? most : MIN(most, left);
    float chance = 1;
    for (uint32_t i = 0; i < guess->count; i++) {
        chance *= chance_of_hit(guesser, source, i);
        guess->ids[i] = text.ids[follower->next + i % left];
        guess->chances[i] = chance;
    }
}
