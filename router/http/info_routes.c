/* What trainers ask a server about itself, under vLLM's and prime-rl's paths and names. */
#include "common/numbers.h"
#include "common/version.h"
#include "router/http/fields.h"
#include "router/http/parameters.h"
#include "router/http/routes.h"

static const char *torch_type(const char *dtype)
{
    return strcmp(dtype, "bf16") == 0 ? "bfloat16" : strcmp(dtype, "f16") == 0 ? "float16" : "float32";
}

static void write_model_config(const struct served_model *model, const struct settings *settings,
                               struct buffer *out)
{
    const bool returns_experts = settings->enable_return_routed_experts && model->sparsity.layers > 0;
    buffer_append_string(out, "{\"served_model_name\":");
    json_write_string(out, span_of(model->name));
    buffer_printf(out,
                  ",\"dtype\":\"torch.%s\",\"max_model_len\":%u,\"logprobs_mode\":\"%s\","
                  "\"enable_return_routed_experts\":%s,\"return_sampling_mask\":false}",
                  torch_type(model->dtype), model->context_tokens,
                  logprobs_mode_name(settings->logprobs_mode), returns_experts ? "true" : "false");
}

/* TRL takes null to mean that no adapter can be served. */
static void write_lora_config(const struct settings *settings, struct buffer *out)
{
    const uint32_t most = MIN(settings->max_loras, settings_adapter_places(settings));
    if (most == 0)
        buffer_append_string(out, "null");
    else
        buffer_printf(out, "{\"max_loras\":%u,\"max_lora_rank\":%u}", most, settings->max_lora_rank);
}

static bool server_info(struct exchange *exchange, struct json_object *body, struct error *err)
{
    struct span format = span_of("json");
    if (!refuse_other_members(body, "config_format ", err) ||
        !json_get_span(body, "config_format", &format, err))
        return false;
    if (!span_is(format, "json")) return error_set(err, ERROR_UNSUPPORTED, "config_format: only json");
    struct buffer *out = &exchange->answer;
    buffer_append_string(out, "{\"vllm_config\":{\"model_config\":");
    write_model_config(exchange->model, exchange->context->settings, out);
    buffer_append_string(out, ",\"lora_config\":");
    write_lora_config(exchange->context->settings, out);
    buffer_printf(out,
                  ",\"parallel_config\":{\"tensor_parallel_size\":%u,\"pipeline_parallel_size\":1,"
                  "\"data_parallel_size\":1,\"world_size\":%u},\"weight_transfer_config\":null}}",
                  exchange->model->ranks, exchange->model->ranks);
    return true;
}

static bool world_size(struct exchange *exchange, struct json_object *body, struct error *err)
{
    if (!refuse_other_members(body, "include_dp ", err) || !check_query_switch(body, "include_dp", err))
        return false;
    buffer_printf(&exchange->answer, "{\"world_size\":%u}", exchange->model->ranks);
    return true;
}

static bool is_paused(struct exchange *exchange, struct json_object *body, struct error *err)
{
    (void)body;
    (void)err;
    buffer_printf(&exchange->answer, "{\"is_paused\":%s}", exchange->model->paused ? "true" : "false");
    return true;
}

static bool version(struct exchange *exchange, struct json_object *body, struct error *err)
{
    (void)body;
    (void)err;
    buffer_printf(&exchange->answer, "{\"version\":\"%s\"}", lockstep_version());
    return true;
}

/* It holds while the workers restart, since a probe that killed the server then would cut every stream. */
static bool liveness(struct exchange *exchange, struct json_object *body, struct error *err)
{
    (void)body;
    (void)err;
    buffer_append_string(&exchange->answer, "{\"status\":\"ok\"}");
    return true;
}

const struct route info_routes[] = {
    {EVHTTP_REQ_GET, "/server_info", .prepare = server_info, .takes_query = true, .needs_admin_key = true},
    {EVHTTP_REQ_GET, "/get_world_size", .prepare = world_size, .takes_query = true, .needs_admin_key = true},
    {EVHTTP_REQ_GET, "/is_paused", .prepare = is_paused, .needs_admin_key = true},
    {EVHTTP_REQ_GET, "/version", .prepare = version, .needs_no_model = true},
    {EVHTTP_REQ_GET, "/liveness", .prepare = liveness, .needs_no_model = true, .needs_no_key = true},
    {0},
};
