/* Sends every probe in one way, and compares the replies with those of the first run. */
#pragma once

#include "cli/verify/probes.h"

struct trial {
    const struct way *way;
    uint64_t tokens, numbers; /* That were compared. */
    struct error difference;  /* The first one; ERROR_NONE if there is none. */

    /* What shows that the server really worked in this way. */
    uint32_t most_at_once; /* Streams between their first token and their end. */
    uint64_t cached_tokens, drafted_tokens, accepted_tokens;
    uint64_t shallow_hit_tokens; /* A hit of no more than this is not the one that the way is after. */
    uint32_t prompt_chunks;      /* The responses in which a prompt's logprobs came. */
    uint64_t masked_tokens;      /* At which a constraint removed some probability. */
};

/* Fills each probe's `alone`. This and the next two begin their requests again if the server is lost or busy.
 */
bool trial_run_first(struct connection *connection, struct probe *probes, uint32_t count,
                     uint32_t patience_seconds, struct error *err);

/* The same for the probes with a constraint. `*applied` is false if the server ignores constraints, as an
 * older one does, or has none for its model. Those probes are then of no use. */
bool trial_run_constrained(struct connection *connection, struct probe probes[CONSTRAINED_PROBES],
                           uint32_t patience_seconds, bool *applied, struct error *err);

/* `trial` has its way, and is otherwise zeroed. A difference is a result, not a failure. */
bool trial_run(struct trial *trial, struct connection *connection, struct probe *probes, uint32_t count,
               uint32_t patience_seconds, struct error *err);

/* Compares a reply with the probe's `alone`, from `skipped_tokens` on, and adds up its usage. */
void trial_judge(struct trial *trial, const struct probe *probe, uint32_t index, const struct reply *reply,
                 size_t skipped_tokens);

/* Keeps the first one. `kind` is a word for the probe. */
void trial_note_difference(struct trial *trial, const struct probe *probe, uint32_t index, const char *kind,
                           struct error difference);

/* Whether the server showed every feature that the way is meant to test. */
bool trial_was_exercised(const struct trial *trial);
