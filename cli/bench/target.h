/* A server under load, behind one interface, so that every server meets the same requests and clock. */
#pragma once

#include "cli/bench/timeline.h"
#include "cli/client/options.h"
#include "cli/client/patience.h"
#include "common/span.h"

/* What all requests have in common. The end-of-sequence token is ignored. */
struct load {
    uint32_t output_tokens;
    float temperature;
    bool logprobs;
    uint32_t top_logprobs;
    uint32_t streams;
};

struct bench_request {
    struct span text; /* The prompt, unless there are ids. */
    const uint32_t *ids;
    size_t id_count;
    uint64_t seed;
};

struct target {
    /* Copies the request, and fills `timeline` as the reply arrives. At most `streams` are in flight. */
    void (*start)(struct target *target, const struct bench_request *request, struct timeline *timeline);

    /* Returns once a request has ended. After a failure, `reset` or `destroy` follows. A server whose
     * fingerprint changes gives ERROR_PRECONDITION. */
    bool (*wait)(struct target *target, struct error *err);

    /* Drops the requests in flight, and learns what a request must know of the server. It comes first. */
    bool (*reset)(struct target *target, struct error *err);

    enum reach (*reach)(const struct target *target);

    void (*destroy)(struct target *target);
};

/* Both borrow their arguments, and read `load` at each start. */
struct target *grpc_target_create(const struct client_options *options, const struct load *load,
                                  struct error *err);
struct target *http_target_create(const struct client_options *options, const struct load *load,
                                  struct error *err);
