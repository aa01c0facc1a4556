#include "worker/hello.h"

#include "common/message.h"
#include "worker/model/config/match.h"
#include "worker/sizing.h"

static void describe_model(const struct worker *worker, struct arena *arena,
                           Lockstep__Worker__V1__Hello *hello)
{
    const struct model_config *config = &worker->config;
    struct buffer architecture = {0};
    spec_describe(&config->spec, &architecture);
    hello->architecture = message_bytes(arena_copy(arena, buffer_span(&architecture)));
    buffer_free(&architecture);
    struct buffer configuration = {0};
    config_describe(config, &configuration);
    hello->configuration = message_bytes(arena_copy(arena, buffer_span(&configuration)));
    buffer_free(&configuration);
    hello->served_types = message_bytes(span_of(worker->served_types));
    hello->weights_hash_low = worker->weights_hash.low;
    hello->weights_hash_high = worker->weights_hash.high;
    if (config->bos.count) hello->bos_id_presence_case = LOCKSTEP__WORKER__V1__HELLO__BOS_ID_PRESENCE_BOS_ID;
    hello->bos_id = config->bos.items[0];
    hello->eos_ids = (uint32_t *)config->eos.items;
    hello->n_eos_ids = config->eos.count;
    hello->classifier =
        message_bytes((struct span){(const char *)&config->spec.classifier, sizeof config->spec.classifier});
    struct sparsity *sparsity = ARENA_NEW(arena, struct sparsity);
    *sparsity = model_runner_decoder(worker->runner)->model->sparsity;
    if (sparsity->layers)
        sparsity->routed_share = sizing_routed_share(&config->spec, mode_weight_bits(&worker->mode));
    hello->sparsity = message_bytes((struct span){(const char *)sparsity, sizeof *sparsity});
}

static void describe_mode(const struct worker *worker, struct arena *arena,
                          Lockstep__Worker__V1__Hello *hello)
{
    const struct mode_names names = mode_names(&worker->mode);
    hello->quantize = message_bytes(span_of(names.quantize));
    hello->activations = message_bytes(span_of(names.activations));
    hello->stored_codes = message_bytes(arena_copy(arena, span_of(names.stored_codes)));
    hello->dtype = message_bytes((struct span){worker->served_types, strcspn(worker->served_types, ":")});
    const char *host_type = worker->settings->kv_cache_type == KV_CACHE_F16 ? "f16" : "f32";
    hello->kv_cache_type =
        message_bytes(span_of(worker->device->backend->shares_host_memory ? host_type : "bf16"));
    struct buffer arithmetic = {0};
    mode_describe_arithmetic(&worker->mode, worker->device->backend, &arithmetic);
    hello->arithmetic = message_bytes(arena_copy(arena, buffer_span(&arithmetic)));
    buffer_free(&arithmetic);
}

Lockstep__Worker__V1__Hello hello_describe(const struct worker *worker, const char *folder,
                                           struct arena *arena)
{
    const struct step_limits *limits = model_runner_limits(worker->runner);
    Lockstep__Worker__V1__Hello hello = LOCKSTEP__WORKER__V1__HELLO__INIT;
    describe_model(worker, arena, &hello);
    describe_mode(worker, arena, &hello);
    hello.folder = message_bytes(span_of(folder));
    hello.group = group_id(worker->group);
    hello.device = message_bytes(span_of(worker->device->backend->description));
    hello.drafter = message_bytes(span_of(worker->drafter ? worker->drafter->kind : ""));
    hello.vocabulary_size = limits->vocabulary;
    hello.context_tokens = limits->context_tokens;
    hello.kv_blocks = limits->kv_blocks;
    hello.full_pages = limits->cache.full_pages;
    hello.sliding_pages = limits->cache.sliding_pages;
    hello.window_blocks = limits->cache.window_blocks;
    hello.slots = limits->slots;
    hello.states = limits->states;
    hello.batch_rows = limits->batch_rows;
    hello.report_words = limits->report_words;
    hello.mask_places = limits->mask_places;
    hello.adapter_places = settings_adapter_places(worker->settings);
    hello.lora_memory_mib = worker->adapter_mib;
    return hello;
}
