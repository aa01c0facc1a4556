/* The responses of one Generate or Score call, with one choice or item, gathered as they arrive. */
#pragma once

#include "cli/client/api.h"
#include "cli/client/connection.h"
#include "common/buffer.h"

/* A zeroed one is empty. It must stay in place while its call is in flight. */
struct reply {
    struct arena arena;
    void *owner; /* For the caller. */

    const ApiToken **tokens; /* Those of the prompt that are scored, then the output's. */
    size_t token_count, token_capacity;
    const ApiToken **routed; /* All that came with routed experts, the prompt's first. */
    size_t routed_count, routed_capacity;
    struct buffer text;
    ApiFinishReason finish_reason;
    ApiUsage usage;
    uint64_t seed;
    struct span fingerprint; /* Empty until the first response. */

    bool complete; /* The stream's last response has come. */
    bool ended;    /* The call is over, for better or worse. */
};

/* A reply that has tokens already goes on from them. */
void reply_start_generate(struct reply *reply, struct connection *connection,
                          const ApiGenerateRequest *request);
void reply_start_score(struct reply *reply, struct connection *connection, const ApiScoreRequest *request);

/* Waits until some reply grows or ends, and points `*changed` at it. Returns false if it failed. */
bool reply_advance(struct connection *connection, struct reply **changed, struct error *err);

/* The ids of the tokens, in the reply's arena. */
uint32_t *reply_ids(struct reply *reply);

/* Leaves it empty. Its call has ended, or has been cancelled. */
void reply_free(struct reply *reply);
