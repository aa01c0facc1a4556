/* `lockstep serve` */
#include "cli/command.h"
#include "cli/hub/hub.h"
#include "cli/serve/link_folder.h"
#include "cli/serve/supervisor.h"
#include "common/address.h"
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

static bool serve_folders(const struct settings *given, const char *model, const char *draft,
                          struct error *err)
{
    struct settings settings = *given;
    settings.model = model;
    settings.model_name = given->model_name ? given->model_name : given->model;
    settings.draft = draft;
    settings.draft_name = settings_draft_is_model(given) ? given->draft : NULL;
    if (given->link_dir) return supervise(&settings, err);
    char *link_folder = link_folder_create(err);
    if (!link_folder) return false;
    settings.link_dir = link_folder;
    const bool ok = supervise(&settings, err);
    link_folder_remove(link_folder);
    free(link_folder);
    return ok;
}

/* A router that is already there knows which folder its workers need, and what to do if they cannot load it.
 * So their part must get as far as asking, or nothing could mend the server. */
static char *resolve(const struct settings *settings, const char *flag, struct hub_request request,
                     struct error *err)
{
    char *folder = hub_resolve(request, err);
    if (folder) return folder;
    error_prefix(err, "%s", flag);
    if (settings->part != PART_WORKERS || !link_folder_finds_router(settings->link_dir)) return NULL;
    log_warning("%s; the router will say what to load", err->message);
    return string_format("%s", request.name);
}

static char *resolve_draft(const struct settings *settings, struct error *err)
{
    if (!settings_draft_is_model(settings)) return string_format("%s", settings->draft);
    return resolve(settings, "--draft", (struct hub_request){.name = settings->draft, .draft = true}, err);
}

static bool run_serve(const struct invocation *invocation, struct error *err)
{
    const struct settings *settings = invocation->options;
    log_set_format(settings->log_format);
    if (!check_addresses(settings, err)) return false;
    if (settings->part != PART_BOTH && !settings->link_dir)
        return error_set(err, ERROR_INVALID, "--part: needs --link-dir, where the two parts meet");
    char *model = resolve(settings, "--model",
                          (struct hub_request){.name = settings->model, .revision = settings->revision}, err);
    if (!model) return false;
    char *draft = resolve_draft(settings, err);
    const bool ok = draft && serve_folders(settings, model, draft, err);
    free(draft);
    free(model);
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
                "  lockstep serve --model ./checkpoint --tensor-parallel 2 --grpc-listen 0.0.0.0:50051\n",
    .flags = serve_flags,
    .audience = FOR_SERVE,
    .options_bytes = sizeof(struct settings),
    .run = run_serve,
};
