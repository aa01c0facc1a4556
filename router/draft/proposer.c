#include "router/draft/proposer.h"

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

struct proposer {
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

struct proposer *proposer_create(const struct guess_sources *sources)
{
    const struct request *request = sources->request;
    struct proposer *proposer = NEW(struct proposer);
    proposer->sources = sources;
    proposer->seen_tokens = request->prompt.count;
    proposer->followers[FROM_PREDICTION].matched = PREDICTION_FIRST_MATCH;
    if (sources->in_context) {
        text_index_init(&proposer->output, MIN(request->stop.max_tokens, OUTPUT_INDEX_TOKENS));
        follower_search(&proposer->followers[FROM_PROMPT], &sources->prompt, request->prompt,
                        request->prompt);
    }
    return proposer;
}

void proposer_destroy(struct proposer *proposer)
{
    if (!proposer) return;
    text_index_free(&proposer->output);
    free(proposer);
}

/* Empty for a source that is not in use. */
static struct ids text_of(const struct proposer *proposer, enum source source, struct ids history)
{
    const struct request *request = proposer->sources->request;
    if (source == FROM_PREDICTION) return request->prediction;
    if (!proposer->sources->in_context) return (struct ids){0};
    if (source == FROM_PROMPT) return request->prompt;
    return (struct ids){history.ids + request->prompt.count, history.count - request->prompt.count};
}

static const struct text_index *index_of(const struct proposer *proposer, enum source source)
{
    if (source == FROM_OUTPUT) return &proposer->output;
    return source == FROM_PROMPT ? &proposer->sources->prompt : proposer->sources->request->prediction_index;
}

/* For the guess `ahead` tokens on. A copy that goes on after an edit is worth more than its short match. */
static uint32_t strength_of(const struct follower *follower, uint32_t ahead)
{
    const bool resumes = follower->matched > 0 && follower_resumes_copy(follower);
    const uint32_t matched = follower->matched + ahead + (resumes ? RESUMED_MATCH_CREDIT : 0);
    return STRENGTHS[MIN(matched, COUNT_OF(STRENGTHS) - 1)];
}

static float chance_of_hit(const struct proposer *proposer, enum source source, uint32_t ahead)
{
    const uint32_t strength = strength_of(&proposer->followers[source], ahead);
    const float prior = (source == FROM_PREDICTION ? PREDICTION_PRIORS : CONTEXT_PRIORS)[strength];
    const struct record *record = &proposer->records[source][strength];
    return (record->hits + PRIOR_TRIALS * prior) / (record->trials + PRIOR_TRIALS);
}

/* Scores the source's guess for each token that is new in `history`, and then looks for a better place. */
static void follow(struct proposer *proposer, enum source source, struct ids history)
{
    const struct ids whole = text_of(proposer, source, history);
    struct follower *follower = &proposer->followers[source];
    if (whole.count == 0) return;
    for (uint32_t at = proposer->seen_tokens; at < history.count; at++) {
        struct ids text = whole;
        if (source == FROM_OUTPUT) {
            /* Its follower must stay behind the token, or it would read the token itself. */
            text.count -= history.count - (at + 1);
            if (follower->next + 1 >= text.count) follower->next = text.count;
        }
        if (follower->next < text.count) {
            struct record *record = &proposer->records[source][strength_of(follower, 0)];
            record->hits = TRIAL_DECAY * record->hits + (float)(text.ids[follower->next] == history.ids[at]);
            record->trials = TRIAL_DECAY * record->trials + 1;
        }
        follower_advance(follower, text, history.ids[at]);
    }
    follower_search(follower, index_of(proposer, source), whole, history);
}

static void catch_up(struct proposer *proposer, struct ids history)
{
    if (proposer->seen_tokens == history.count) return;
    if (proposer->sources->in_context)
        text_index_extend(&proposer->output, text_of(proposer, FROM_OUTPUT, history));
    for (enum source source = 0; source < SOURCE_COUNT; source++) follow(proposer, source, history);
    proposer->seen_tokens = history.count;
}

/* The prediction wins while it has an even chance, since the client chose it. */
static enum source likeliest_source(const struct proposer *proposer, struct ids history)
{
    enum source best = SOURCE_COUNT;
    float best_chance = 0;
    for (enum source source = 0; source < SOURCE_COUNT; source++) {
        const struct follower *follower = &proposer->followers[source];
        if (follower->next >= text_of(proposer, source, history).count) continue;
        const float chance = chance_of_hit(proposer, source, 0);
        if (source == FROM_PREDICTION && chance >= 0.5F) return source;
        if (chance <= best_chance) continue;
        best = source;
        best_chance = chance;
    }
    return best;
}

void proposer_prefetch(const struct proposer *proposer, struct ids history)
{
    prefetch(proposer, sizeof *proposer);
    for (enum source source = 0; source < SOURCE_COUNT; source++)
        follower_prefetch(&proposer->followers[source], text_of(proposer, source, history));
    proposer_prefetch_search(proposer, history); /* Other entries than the next search's, but its pages. */
}

void proposer_prefetch_search(const struct proposer *proposer, struct ids history)
{
    if (proposer->sources->request->prediction.count > 0)
        text_index_prefetch(proposer->sources->request->prediction_index, history);
    if (!proposer->sources->in_context) return;
    text_index_prefetch(&proposer->sources->prompt, history);
    /* The output's index also gets an entry for each new token. */
    const uint32_t unseen = MIN(history.count - proposer->seen_tokens, MAX_DRAFT_TOKENS + 1);
    for (uint32_t end = history.count - unseen; end <= history.count; end++)
        text_index_prefetch(&proposer->output, (struct ids){history.ids, end});
}

void proposer_propose(struct proposer *proposer, struct ids history, uint32_t most, struct guess *guess)
{
    catch_up(proposer, history);
    const enum source source = likeliest_source(proposer, history);
    guess->count = 0;
    guess->predicted = source == FROM_PREDICTION;
    if (source == SOURCE_COUNT) return;
    const struct ids text = text_of(proposer, source, history);
    const struct follower *follower = &proposer->followers[source];
    const uint32_t left = text.count - follower->next;
    /* An output that repeats itself runs on into the guess. */
    guess->count = source == FROM_OUTPUT ? most : MIN(most, left);
    float chance = 1;
    for (uint32_t i = 0; i < guess->count; i++) {
        chance *= chance_of_hit(proposer, source, i);
        guess->ids[i] = text.ids[follower->next + i % left];
        guess->chances[i] = chance;
    }
}
