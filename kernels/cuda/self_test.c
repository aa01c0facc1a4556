#include "kernels/cuda/self_test.h"

#include "kernels/cuda/probe.h"
#include "kernels/reference/reference.h"

/* Of two that are replayed, the first records the graph. */
static const struct probe_trial MATMUL_TRIALS[] = {
    {97, 40, 1, false},     {90, 50, 4, false},    {100, 41, 1000, false},
    {119, 20, 1000, false}, {125, 9, 1000, false}, {5, 1, 1, false},
    {126, 4, 1000, true},   {126, 4, 1000, true},  {0},
};

static const struct probe_trial ATTENTION_TRIALS[] = {
    {119, 20, 1000, false}, {130, 1, 1, false}, {126, 4, 1000, true}, {126, 4, 1000, true}, {0},
};

static const struct probe_trial LORA_TRIALS[] = {
    {35, 20, 1, false}, {5, 1, 1, false}, {124, 4, 1000, true}, {124, 4, 1000, true}, {0},
};

static const struct probe_trial RECURRENT_TRIALS[] = {
    {30, 40, 1, false}, {68, 1, 1, false}, {69, 1, 1, false}, {100, 4, 1, true}, {100, 4, 1, true}, {0},
};

static const struct probe_heads HEADS[] = {
    {64, .has_sinks = true}, {80, .rotary_size = 32},     {96, .rotary_size = 72, .has_sinks = true},
    {.size = 128},           {256, .norms_values = true}, {512, .rotary_size = 128, .norms_values = true},
};

static bool check_probes(struct backend *backend, struct backend *reference, struct error *err)
{
    const struct probe_plan plans[] = {probe_dense_plan(), probe_experts_plan(), probe_coded_plan()};
    for (size_t i = 0; i < COUNT_OF(plans); i++)
        if (!self_test_probe(backend, reference, &plans[i], MATMUL_TRIALS, err)) return false;
    const struct probe_plan lora = probe_lora_plan();
    if (!self_test_probe(backend, reference, &lora, LORA_TRIALS, err)) return false;
    const struct probe_plan recurrent = probe_recurrent_plan();
    if (!self_test_probe(backend, reference, &recurrent, RECURRENT_TRIALS, err)) return false;
    for (const struct probe_heads *heads = HEADS; heads < HEADS + COUNT_OF(HEADS); heads++) {
        const struct probe_plan attention = probe_attention_plan(heads);
        if (!self_test_probe(backend, reference, &attention, ATTENTION_TRIALS, err))
            return error_prefix(err, "with heads of %u", heads->size);
    }
    return true;
}

bool cuda_self_test(struct backend *backend, struct error *err)
{
    struct backend *reference = reference_backend_create(backend->operand_type);
    const bool passed = check_probes(backend, reference, err) && self_test_tokens(backend, reference, err);
    reference->ops->destroy(reference);
    return passed;
}
