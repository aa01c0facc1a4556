#include "router/banner.h"

#include <limits.h>
#include <unistd.h>

#include "common/address.h"
#include "common/check.h"
#include "common/memory.h"
#include "common/utf8.h"

static const char USUAL_SERVER[] = "127.0.0.1:50051";

/* The caller frees the result. With `to_dial`, "every address" becomes loopback. */
static char *spell_address(const char *listen, uint16_t port, bool to_dial)
{
    struct address address;
    struct error err;
    CHECK(address_parse(listen, &address, &err));
    address.port = port;
    if (to_dial && (strcmp(address.host, "0.0.0.0") == 0 || strcmp(address.host, "::") == 0))
        snprintf(address.host, sizeof address.host, "127.0.0.1");
    return address_spell(&address);
}

/* The `lockstep` beside this program, as it can be typed here. */
static void append_program(struct buffer *out)
{
    char path[PATH_MAX] = "", here[PATH_MAX];
    char *name = readlink("/proc/self/exe", path, sizeof path - 1) > 0 ? strrchr(path, '/') : NULL;
    *(name ? name + 1 : path) = '\0';
    struct span folder = span_of(path);
    if (getcwd(here, sizeof here) && span_starts_with(folder, span_of(here)) && path[strlen(here)] == '/')
        folder = folder.size > strlen(here) + 1 ? span_from(folder, strlen(here) + 1) : span_of("./");
    const char *quote = strchr(folder.data, ' ') ? "'" : "";
    buffer_printf(out, "%s%slockstep%s", quote, folder.data, quote);
}

static void append_command(struct buffer *out, const struct settings *settings, const char *server)
{
    buffer_append_string(out, "Try: ");
    append_program(out);
    buffer_append_string(out, " generate");
    if (strcmp(server, USUAL_SERVER) != 0) buffer_printf(out, " --server %s", server);
    if (settings->tls_cert) buffer_append_string(out, " --tls-ca FILE");
    if (settings->tls_client_ca) buffer_append_string(out, " --tls-cert FILE --tls-key FILE");
    if (settings->api_key_file) buffer_append_string(out, " --api-key-file FILE");
    buffer_append_string(out, " \"The capital of France is\"\n");
}

static void append_adapters(struct buffer *out, const struct served_model *model)
{
    struct arena arena = {0};
    size_t count;
    const struct served_adapter *adapters = served_model_list_adapters(model, &arena, &count);
    for (size_t i = 0; i < count; i++)
        buffer_printf(out, "  adapter %s (rank %u, fingerprint %s)\n", adapters[i].name, adapters[i].rank,
                      adapters[i].fingerprint.text);
    arena_free(&arena);
}

void banner_print(const struct settings *settings, const struct served_model *model, uint16_t grpc_port,
                  uint16_t http_port)
{
    char *grpc = spell_address(settings->grpc_listen, grpc_port, false);
    char *http = spell_address(settings->http_listen, http_port, false);
    char *server = spell_address(settings->grpc_listen, grpc_port, true);
    struct buffer text = {0}, shown = {0};
    buffer_printf(&text, "Lockstep is ready.\n  model   %s (context %u, fingerprint %s)\n", model->name,
                  model->context_tokens, served_model_fingerprint(model).text);
    if (settings->adapter) buffer_printf(&text, "  base    %s\n", settings->model);
    append_adapters(&text, model);
    buffer_printf(&text, "  device  %s", model->device);
    if (model->ranks > 1) buffer_printf(&text, " x %u ranks", model->ranks);
    buffer_printf(&text, "\n  mode    quantize %s, activations %s", model->quantize, model->activations);
    if (*model->stored_codes) buffer_printf(&text, ", %s checkpoint", model->stored_codes);
    buffer_printf(&text, "\n  draft   %s\n  gRPC    %s\n  HTTP    %s://%s\n", model->draft, grpc,
                  settings->tls_cert ? "https" : "http", http);
    append_command(&text, settings, server);
    utf8_escape(&shown, buffer_span(&text), true);
    fputs(shown.data, stdout);
    fflush(stdout);
    buffer_free(&shown);
    buffer_free(&text);
    free(server);
    free(http);
    free(grpc);
}
