/* `lockstep serve` */
#include "cli/command.h"
#include "cli/hub/adapter_base.h"
#include "cli/hub/hub.h"
#include "cli/serve/link_folder.h"
#include "cli/serve/lora_modules.h"
#include "cli/serve/supervisor.h"
#include "common/address.h"
#include "common/arena.h"
#include "common/hosts.h"
#include "common/link_key.h"
#include "common/log.h"
#include "common/memory.h"

static struct flag_table serve_flags(uint32_t audience)
{
    return settings_flags(audience);
}

/* The router checks these too, but a typing error should not wait for a download. */
static bool check_addresses(const struct settings *settings, struct error *err)
{
    struct address address;
    return (address_parse(settings->grpc_listen, &address, err) || error_prefix(err, "--grpc-listen")) &&
           (address_parse(settings->http_listen, &address, err) || error_prefix(err, "--http-listen"));
}

static bool check_hosts(const struct settings *settings, struct error *err)
{
    struct link_key key;
    return hosts_check(settings, err) &&
           (settings->hosts == 1 || link_key_read(settings->link_key_file, &key, err));
}

static bool serve_folders(struct settings *settings, struct error *err)
{
    if (settings->link_dir) return supervise(settings, err);
    char *link_folder = link_folder_create(err);
    if (!link_folder) return false;
    settings->link_dir = link_folder;
    const bool ok = supervise(settings, err);
    link_folder_remove(link_folder);
    free(link_folder);
    return ok;
}

/* The settings for the router and the workers, who know only folders. */
struct resolved {
    struct settings settings;
    struct arena names;
};

/* Moves `found` into the setting, or takes NULL for a failure. A router that is already there knows which
 * folders its workers need, and what to do if they cannot load them. So their part must get as far as asking,
 * or nothing could mend the server. */
static bool settle(struct resolved *resolved, const char *flag, const char **setting, char *found,
                   struct error *err)
{
    if (found) {
        *setting = arena_copy(&resolved->names, span_of(found)).data;
        free(found);
        return true;
    }
    error_prefix(err, "%s", flag);
    const struct settings *settings = &resolved->settings;
    if (settings->part != PART_WORKERS || settings->host_index > 0 ||
        !link_folder_finds_router(settings->link_dir))
        return false;
    log_warning("%s; the router will say what to load", err->message);
    return true;
}

static bool resolve_model(struct resolved *resolved, struct error *err)
{
    struct settings *settings = &resolved->settings;
    if (!settings->model_name) settings->model_name = settings->model;
    const struct hub_request request = {.name = settings->model, .revision = settings->revision};
    if (!settle(resolved, "--model", &settings->model, hub_resolve(request, err), err)) return false;
    if (!folder_holds_adapter(settings->model)) return true;
    settings->adapter = settings->model;
    return settle(resolved, "--model", &settings->model, adapter_resolve_base(settings->adapter, false, err),
                  err);
}

static bool resolve_draft(struct resolved *resolved, struct error *err)
{
    struct settings *settings = &resolved->settings;
    if (!settings_draft_is_model(settings)) return true;
    settings->draft_name = settings->draft;
    const struct hub_request request = {.name = settings->draft, .kind = HUB_DRAFT};
    return settle(resolved, "--draft", &settings->draft, hub_resolve(request, err), err);
}

static bool resolve_lora_modules(struct resolved *resolved, struct error *err)
{
    struct flag_texts *values = &resolved->settings.lora_modules;
    for (const char **value = values->items; value < values->items + values->count; value++)
        if (!settle(resolved, "--lora-modules", value, lora_module_resolve(*value, err), err)) return false;
    return true;
}

static bool run_serve(const struct invocation *invocation, struct error *err)
{
    const struct settings *settings = invocation->options;
    log_set_format(settings->log_format);
    if (!check_addresses(settings, err) || !check_hosts(settings, err)) return false;
    if (!lora_modules_check(settings, err)) return error_prefix(err, "--lora-modules");
    if (settings->part != PART_BOTH && settings->host_index == 0 && !settings->link_dir)
        return error_set(err, ERROR_INVALID, "--part: needs --link-dir, where the two parts meet");
    struct resolved resolved = {.settings = *settings};
    if (settings->host_index > 0) resolved.settings.part = PART_WORKERS;
    const bool ok = resolve_lora_modules(&resolved, err) && resolve_model(&resolved, err) &&
                    resolve_draft(&resolved, err) && serve_folders(&resolved.settings, err);
    arena_free(&resolved.names);
    return ok;
}

const struct command serve_command = {
    .name = "serve",
    .summary = "Serve a model over gRPC and the OpenAI API",
    .details =
        "Downloads the model if need be, starts a router and its workers, and restarts workers that fail.\n"
        "Ctrl-C or SIGTERM lets running streams finish; a second one stops at once.",
    .examples = "  lockstep serve\n"
                "  lockstep serve --model openai-community/gpt2 --draft distilbert/distilgpt2\n"
                "  lockstep serve --model ./base --lora-modules terse=./terse sql=./sql\n"
                "  lockstep serve --model ./checkpoint --tensor-parallel 2 --grpc-listen 0.0.0.0:50051\n",
    .flags = serve_flags,
    .audience = FOR_SERVE,
    .options_bytes = sizeof(struct settings),
    .run = run_serve,
};
