#include "tests/sim/crowd.h"

#include <check.h>

#include "common/memory.h"

struct crowd crowd_create(uint64_t caller, uint32_t weight, struct load load)
{
    return (struct crowd){
        {.id = caller, .weight = weight}, load, .clients = NEW_ARRAY(struct client, load.open)};
}

void crowd_destroy(struct crowd *crowd, struct sim *sim)
{
    for (struct client *client = crowd->clients; client < crowd->clients + crowd->load.open; client++) {
        client_cancel(client, sim->scheduler);
        if (client->request) request_destroy(client->request);
    }
    free(crowd->clients);
}

void crowds_destroy_with_sim(struct crowd *crowds, size_t count, struct sim *sim)
{
    for (size_t i = 0; i < count; i++) crowd_destroy(&crowds[i], sim);
    sim_destroy(sim);
}

static struct request *next_request(struct crowd *crowd)
{
    const struct load *load = &crowd->load;
    const uint64_t seed = mix(crowd->caller.id, crowd->sent);
    struct request *request = load->scores ? scoring_request(seed, load->prompt_tokens)
                                           : request_on_text(seed, load->shared_tokens, load->prompt_tokens,
                                                             load->max_tokens, MAX(load->choices, 1));
    if (load->grammar) constrained(request, load->grammar - 1, &(struct random){.seed = seed});
    /* Two batches are open at a time. */
    const uint32_t batch = load->is_batch ? 1 + crowd->sent / (load->open / 2) : 0;
    request->origin.arrived_seconds = batch;
    request->priority = load->priority;
    crowd->sent++;
    return from_caller(request, crowd->caller.id, crowd->caller.weight);
}

static void refill(struct crowd *crowd, struct sim *sim)
{
    for (struct client *client = crowd->clients; client < crowd->clients + crowd->load.open; client++) {
        if (client->job) {
            if (crowd->load.stalls && client->output_count > 0)
                scheduler_pause(client->job, true, sim->now_seconds);
            continue;
        }
        if (client->request) {
            if (!client->complete) ck_abort_msg("a request has failed");
            crowd->finished++;
            request_destroy(client->request);
        }
        client_start(client, next_request(crowd), sim->scheduler, false);
    }
}

void crowds_run(struct crowd *crowds, size_t count, struct sim *sim, uint32_t turns)
{
    for (uint32_t turn = 0; turn < turns; turn++) {
        for (size_t i = 0; i < count; i++) refill(&crowds[i], sim);
        sim_run(sim, sim_plan(sim));
    }
}
