/* One rank, from its flags to a model runner that is ready for plans. */
#pragma once

#include "common/settings.h"
#include "worker/group/group.h"
#include "worker/mode.h"
#include "worker/model/checkpoint.h"
#include "worker/model/config/config.h"
#include "worker/step/model_runner.h"

struct worker {
    const struct settings *settings;
    struct model_config config;
    struct group *group;
    struct device *device;
    struct mode mode;
    struct weights_hash weights_hash;
    uint64_t base_stamp; /* Of the files that the served weights came from; see checkpoint_base_stamp. */
    char *served_types;  /* Such as "bf16". The same on every rank, and for as long as the worker lives. */
    const struct destination *destinations; /* All that was filled from the model's own tensors. */
    struct model_runner *runner;
    struct drafter *drafter; /* May be NULL. */
    uint32_t adapter_mib;    /* The size of their pool. */
    size_t state_bytes;      /* Of recurrent states and journals. */
};

/* What the router wants loaded; see Order in step.proto. */
struct assignment {
    const char *folder; /* Takes the place of --model. */
    bool again, without_drafter;
    uint32_t context_tokens, tokenizer_eos_id, adapter_mib;
    /* An earlier worker's, or empty. The folder is then cast and judged as by its worker_open_weights. */
    const char *served_types, *configuration;
    struct channel **remote; /* For group_join. */
};

/* `context` is ZeroMQ's. Stop the worker even if this fails. */
bool worker_start(struct worker *worker, const struct settings *settings, const struct assignment *assignment,
                  void *context, struct error *err);
void worker_stop(struct worker *worker);

/* New weights for the worker's destinations, which must be read in their order. Each tensor is cast to its
 * served type, and checkpoint_rounded_values counts what that changed. Refuses another model's folder. One
 * without config.json is taken for this model's. Any thread. */
struct checkpoint *worker_open_weights(const struct worker *worker, const char *folder, struct error *err);
