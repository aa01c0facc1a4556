/* `lockstep verify` */
#include <inttypes.h>

#include "cli/client/options.h"
#include "cli/client/show.h"
#include "cli/verify/classifier.h"
#include "cli/verify/sequel.h"
#include "common/json.h"
#include "common/numbers.h"

/* The cached run comes first, while the cache is most likely to hold the prompts still. */
static const struct way ways[] = {
    {"cached", .cached = true},
    {"batched", .together = true},
    {"speculated", .drafting = DRAFT_BY_SERVER},
    {"predicted", .drafting = DRAFT_RIGHT},
    {"mispredicted", .drafting = DRAFT_PARTLY_WRONG},
    {"resumed", .resumed = true},
    {"scored", .scored = true},
    {"combined", .together = true, .cached = true, .drafting = DRAFT_PARTLY_WRONG},
    {"continued", .cached = true, .prelude = PRELUDE_FIRST_TURN},
    {"branched", .cached = true, .prelude = PRELUDE_SIBLINGS},
    {"chunked", .prelude = PRELUDE_NEIGHBOUR},
};

static const struct way classifier_ways[] = {
    {"cached", .cached = true},
    {"batched", .together = true},
    {"combined", .together = true, .cached = true},
};

enum { MAX_ADAPTERS = 8 };

enum verdict { VERDICT_SAME, VERDICT_UNTESTED, VERDICT_DIFFERENT, VERDICT_COUNT };

static const struct {
    const char *word;
    enum style style;
} verdicts[] = {
    [VERDICT_SAME] = {"same", STYLE_GREEN},
    [VERDICT_UNTESTED] = {"untested", STYLE_YELLOW},
    [VERDICT_DIFFERENT] = {"different", STYLE_RED},
};

static enum verdict verdict_of(const struct trial *trial)
{
    if (trial->difference.kind != ERROR_NONE) return VERDICT_DIFFERENT;
    return trial_was_exercised(trial) ? VERDICT_SAME : VERDICT_UNTESTED;
}

static void print_mode(const ApiModel *model)
{
    if (!model->activations.len) return; /* An older server. */
    style_printf(stdout, STYLE_PLAIN, "mode         quantize %.*s, activations %.*s",
                 SPAN_EXCERPT(message_span(model->quantize)), SPAN_EXCERPT(message_span(model->activations)));
    if (model->stored_codes.len)
        style_printf(stdout, STYLE_PLAIN, ", %.*s checkpoint",
                     SPAN_EXCERPT(message_span(model->stored_codes)));
    putchar('\n');
}

static void print_requests(struct probe_plan plan)
{
    if (plan.model->n_labels)
        printf("Comparing with %u prompts that were classified alone.\n", plan.count);
    else
        printf("Comparing with %u requests of %u tokens that ran alone, greedy and sampled (--seed %" PRIu64
               ").\n%s",
               plan.count, plan.output_tokens, plan.seed,
               plan.model->experts ? "Routed experts count among the numbers.\n" : "");
    if (plan.adapters)
        printf("Two more are for each of %u of the server's %zu adapters:", plan.adapters,
               plan.model->n_adapters);
    for (uint32_t i = 0; i < plan.adapters; i++)
        style_printf(stdout, STYLE_PLAIN, " %.*s%s", SPAN_EXCERPT(message_span(plan_adapter(plan, i)->name)),
                     i + 1 < plan.adapters ? "," : ".\n");
}

static void print_heading(struct probe_plan plan)
{
    const ApiModel *model = plan.model;
    style_printf(stdout, STYLE_PLAIN, "model        %.*s\nfingerprint  %.*s\ndevice       %.*s\n",
                 SPAN_EXCERPT(message_span(model->model)), SPAN_EXCERPT(message_span(model->fingerprint)),
                 SPAN_EXCERPT(message_span(model->device)));
    print_mode(model);
    style_printf(stdout, STYLE_PLAIN, "draft        %.*s\n\n", SPAN_EXCERPT(message_span(model->draft)));
    print_requests(plan);
    fflush(stdout);
}

static void print_columns(const char *last_line)
{
    puts(last_line);
    style_printf(stdout, STYLE_BOLD, "%-13s %6s %9s  %-9s  %s", "run", "tokens", "numbers", "bits",
                 "what the server did");
    putchar('\n');
    fflush(stdout);
}

static void print_evidence(const struct trial *trial)
{
    const struct way *way = trial->way;
    struct buffer facts = {0};
    if (way->together) buffer_printf(&facts, ", %u at once", MAX(1, trial->most_at_once));
    if (way->cached) buffer_printf(&facts, ", %" PRIu64 " tokens cached", trial->cached_tokens);
    if (way->drafting != DRAFT_NOTHING)
        buffer_printf(&facts, ", %" PRIu64 " of %" PRIu64 " drafts accepted", trial->accepted_tokens,
                      trial->drafted_tokens);
    if (way->prelude == PRELUDE_NEIGHBOUR) buffer_printf(&facts, ", chunks seen: %u", trial->prompt_chunks);
    if (trial->masked_tokens) buffer_printf(&facts, ", %" PRIu64 " masked", trial->masked_tokens);
    if (facts.size) printf(" %s", facts.data + 1);
    buffer_free(&facts);
}

static void print_row(const struct trial *trial)
{
    const enum verdict verdict = verdict_of(trial);
    printf("%-13s %6" PRIu64 " %9" PRIu64 "  ", trial->way->name, trial->tokens, trial->numbers);
    style_printf(stdout, verdicts[verdict].style, "%-9s", verdicts[verdict].word);
    print_evidence(trial);
    if (verdict == VERDICT_DIFFERENT) printf("\n  %s", trial->difference.message);
    putchar('\n');
    fflush(stdout);
}

static void print_json(const struct trial *trial, struct probe_plan plan)
{
    struct buffer json = {0};
    buffer_printf(&json,
                  "{\"run\":\"%s\",\"bits\":\"%s\",\"tokens\":%" PRIu64 ",\"numbers\":%" PRIu64
                  ",\"most_at_once\":%u,\"cached_prompt_tokens\":%" PRIu64 ",\"drafted_tokens\":%" PRIu64
                  ",\"accepted_draft_tokens\":%" PRIu64 ",\"masked_tokens\":%" PRIu64 ",\"seed\":%" PRIu64
                  ",\"fingerprint\":",
                  trial->way->name, verdicts[verdict_of(trial)].word, trial->tokens, trial->numbers,
                  MAX(1, trial->most_at_once), trial->cached_tokens, trial->drafted_tokens,
                  trial->accepted_tokens, trial->masked_tokens, plan.seed);
    json_write_string(&json, message_span(plan.model->fingerprint));
    if (trial->prompt_chunks) buffer_printf(&json, ",\"prompt_chunks\":%u", trial->prompt_chunks);
    if (plan.adapters) buffer_printf(&json, ",\"adapters\":%u", plan.adapters);
    if (verdict_of(trial) == VERDICT_DIFFERENT) {
        buffer_append_string(&json, ",\"difference\":");
        json_write_string(&json, span_of(trial->difference.message));
    }
    buffer_append_byte(&json, '}');
    show_json(&json);
}

static void report(const struct trial *trial, struct probe_plan plan, bool json,
                   uint32_t counts[VERDICT_COUNT])
{
    counts[verdict_of(trial)]++;
    if (json)
        print_json(trial, plan);
    else
        print_row(trial);
}

static bool conclude(const uint32_t counts[VERDICT_COUNT], size_t runs, bool json, struct error *err)
{
    if (counts[VERDICT_DIFFERENT])
        return error_set(err, ERROR_INTERNAL, "%u of %zu runs gave other bits", counts[VERDICT_DIFFERENT],
                         runs);
    if (json) return true;
    puts("\nNo bit differed.");
    if (counts[VERDICT_UNTESTED])
        puts("An untested run shows nothing about its feature: the server did not batch, cache, draft or "
             "cut a prompt in it.");
    return true;
}

static bool run_ways(struct connection *connection, struct probe *probes, uint32_t probe_count,
                     struct sequel *sequel, struct probe_plan plan, const struct client_options *options,
                     struct error *err)
{
    const uint32_t seconds = options->resume_seconds;
    uint32_t counts[VERDICT_COUNT] = {0};
    for (size_t i = 0; i < COUNT_OF(ways); i++) {
        struct trial trial = {.way = &ways[i]};
        if (!(ways[i].prelude ? sequel_run(&trial, connection, sequel, seconds, err)
                              : trial_run(&trial, connection, probes, probe_count, seconds, err)))
            return false;
        report(&trial, plan, options->json, counts);
    }
    return conclude(counts, COUNT_OF(ways), options->json, err);
}

static bool run_trials(struct connection *connection, struct probe *probes, struct probe_plan plan,
                       const struct client_options *options, struct arena *arena, struct error *err)
{
    const uint32_t free_count = plan_free_probes(plan);
    bool constrained;
    if (!trial_run_first(connection, probes, free_count, options->resume_seconds, err) ||
        !trial_run_constrained(connection, probes + free_count, options->resume_seconds, &constrained, err))
        return false;
    if (!options->json)
        print_columns(constrained ? "Two more have a constraint: a regex and a JSON schema.\n"
                                  : "Constraints are untested: the server applied none.\n");
    const uint32_t probe_count = free_count + (constrained ? CONSTRAINED_PROBES : 0);
    /* Like a sampled one, which does not ask for the whole vocabulary. */
    struct sequel sequel =
        sequel_create(probes, probes[constrained ? probe_count - 1 : 1].request, plan, arena);
    const bool ok = trial_run_first(connection, &sequel.probe, 1, options->resume_seconds, err) &&
                    run_ways(connection, probes, probe_count, &sequel, plan, options, err);
    reply_free(&sequel.probe.alone);
    return ok;
}

static bool run_classifier_trials(struct connection *connection, const struct probe *probes,
                                  struct probe_plan plan, bool json, struct arena *arena, struct error *err)
{
    const uint32_t count = plan_free_probes(plan);
    const ApiClassifyResponse **alone = classifier_run_first(connection, probes, count, arena, err);
    if (!alone) return false;
    if (!json) print_columns("");
    uint32_t counts[VERDICT_COUNT] = {0};
    for (size_t i = 0; i < COUNT_OF(classifier_ways); i++) {
        struct trial trial = {.way = &classifier_ways[i]};
        if (!classifier_run(&trial, connection, probes, alone, count, err)) return false;
        report(&trial, plan, json, counts);
    }
    return conclude(counts, COUNT_OF(classifier_ways), json, err);
}

static bool verify_model(const struct invocation *invocation, struct connection *connection,
                         const ApiModel *model, struct arena *arena, struct error *err)
{
    const struct client_options *options = invocation->options;
    const struct probe_plan plan = {
        .model = model,
        .name = connection_model(connection),
        .count = options->verify.requests,
        .output_tokens = model->n_labels ? 0 : options->verify.tokens,
        .adapters = options->model ? 0 : (uint32_t)MIN(model->n_adapters, (size_t)MAX_ADAPTERS),
        .seed = client_seed(invocation),
    };
    struct probe *probes = probes_create(connection, plan, arena, err);
    if (!probes) return false;
    if (!options->json) print_heading(plan);
    const bool ok = model->n_labels
                        ? run_classifier_trials(connection, probes, plan, options->json, arena, err)
                        : run_trials(connection, probes, plan, options, arena, err);
    for (uint32_t i = 0; i < plan_free_probes(plan) + CONSTRAINED_PROBES; i++) reply_free(&probes[i].alone);
    return ok;
}

static bool run_verify(const struct invocation *invocation, struct error *err)
{
    struct connection *connection = connection_open(invocation->options, err);
    if (!connection) return false;
    struct arena arena = {0};
    const ApiModel *model = connection_get_model(connection, &arena, err);
    const bool ok = model && verify_model(invocation, connection, model, &arena, err);
    connection_close(connection);
    arena_free(&arena);
    return ok;
}

const struct command verify_command = {
    .name = "verify",
    .summary = "Check that a running server gives the same bits, however it is asked",
    .details =
        "Sends the same requests alone, cached, batched, speculated, resumed and scored, and compares every\n"
        "token, number and routed expert. Two more requests have a constraint, and without --model two are\n"
        "for each of up to 8 adapters. A long prompt goes after an earlier turn, after others that share\n"
        "half of it, and in chunks. A classifier's prompts go alone, cached and batched. One differing bit\n"
        "gives exit status 1.",
    .examples = "  lockstep verify\n"
                "  lockstep verify --server gpu-node:50051 --requests 64 --tokens 128\n",
    CLIENT_FLAGS(FOR_VERIFY),
    .run = run_verify,
};
