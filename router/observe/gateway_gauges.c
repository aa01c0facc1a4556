#include "router/observe/gateway_gauges.h"

#include <inttypes.h>
#include <time.h>

#include "common/bounds.h"

/* Up to the first label. */
static void begin_gauge(struct buffer *out, const char *name, const char *help)
{
    buffer_printf(out, "# HELP %s %s\n# TYPE %s gauge\n%s{", name, help, name, name);
}

static void write_load(struct buffer *out, const char *name, const char *help, const char *model,
                       double value)
{
    begin_gauge(out, name, help);
    metrics_append_label(out, "model_name", span_of(model));
    buffer_printf(out, "} %.10g\n", value);
}

static void write_cache(struct buffer *out, const struct settings *settings, uint64_t blocks)
{
    begin_gauge(out, "vllm:cache_config_info", "The shape of the KV cache, in the labels.");
    buffer_printf(out, "block_size=\"%d\",enable_prefix_caching=\"%s\",num_gpu_blocks=\"%" PRIu64 "\"} 1\n",
                  TOKENS_PER_BLOCK, settings->no_prefix_cache ? "False" : "True", blocks);
}

/* Pickers take the series with the greatest value as the current one. No request waits for an adapter to be
 * swapped in. */
static void write_adapters(struct buffer *out, const struct settings *settings, struct metrics *metrics)
{
    struct buffer names = {0};
    metrics_read_adapters(metrics, &names);
    begin_gauge(out, "vllm:lora_requests_info", "The adapters that are ready, in the labels, and the time.");
    buffer_printf(out, "max_lora=\"%u\",", settings->max_loras);
    metrics_append_label(out, "running_lora_adapters", buffer_span(&names));
    buffer_printf(out, ",waiting_lora_adapters=\"\"} %jd\n", (intmax_t)time(NULL));
    buffer_free(&names);
}

void gateway_gauges_write(struct metrics *metrics, const struct settings *settings, const char *model,
                          struct buffer *out)
{
    const uint64_t blocks = metrics_get(metrics, METRIC_KV_BLOCKS);
    const double used_blocks = (double)metrics_get(metrics, METRIC_KV_USED_BLOCKS);
    write_load(out, "vllm:num_requests_waiting", "As lockstep_waiting_requests.", model,
               (double)metrics_get(metrics, METRIC_WAITING_REQUESTS));
    write_load(out, "vllm:num_requests_running", "As lockstep_running_sequences.", model,
               (double)metrics_get(metrics, METRIC_RUNNING_SEQUENCES));
    write_load(out, "vllm:kv_cache_usage_perc",
               "The share of the KV cache that open requests hold, from 0 to 1.", model,
               blocks ? used_blocks / (double)blocks : 0);
    if (blocks == 0) return; /* No workers have come yet. */
    write_cache(out, settings, blocks);
    write_adapters(out, settings, metrics);
}
