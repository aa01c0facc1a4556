/* Load for any OpenAI-compatible server, as streamed calls to /v1/completions. */
#include <curl/curl.h>
#include <errno.h>

#include "cli/bench/completions.h"
#include "cli/client/credentials.h"
#include "common/check.h"
#include "common/clock.h"
#include "common/json.h"
#include "common/memory.h"
#include "common/numbers.h"

enum { MAX_PENDING_BYTES = 64 << 20, POLL_MILLISECONDS = 1000, CONNECT_SECONDS = 20 };

struct transfer {
    CURL *curl;
    bool in_flight;
    struct timeline *timeline;  /* NULL for a reply that is not a stream. */
    struct buffer *fingerprint; /* The target's. */
    struct buffer body, pending;
    struct error failure;
};

struct http_target {
    struct target base;
    const struct load *load;
    char *root; /* The URL before /v1. */
    char *model;
    struct buffer fingerprint; /* The first that the server named, if it names any. */
    enum reach reach;
    struct credentials credentials;
    struct curl_slist *headers;
    CURLM *multi;
    struct transfer *transfers; /* One for each stream. */
};

static long status_of(const struct transfer *transfer)
{
    long status = 0;
    curl_easy_getinfo(transfer->curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static size_t receive(char *data, size_t unit, size_t count, void *context)
{
    struct transfer *transfer = context;
    buffer_append(&transfer->pending, (struct span){data, unit * count});
    bool ok = transfer->pending.size <= MAX_PENDING_BYTES ||
              error_set(&transfer->failure, ERROR_INTERNAL, "a message of over %d bytes", MAX_PENDING_BYTES);
    if (ok && transfer->timeline && status_of(transfer) == 200)
        ok = completions_read_events(&transfer->pending, clock_seconds(), transfer->timeline,
                                     transfer->fingerprint, &transfer->failure);
    return ok ? unit * count : 0;
}

static void set_pem(CURL *curl, CURLoption option, const struct buffer *pem)
{
    struct curl_blob blob = {pem->data, pem->size, CURL_BLOB_NOCOPY};
    if (pem->data) curl_easy_setopt(curl, option, &blob);
}

static CURL *create_handle(const struct tls *tls)
{
    CURL *curl = curl_easy_init();
    CHECK(curl != NULL);
    set_pem(curl, CURLOPT_CAINFO_BLOB, &tls->authority);
    set_pem(curl, CURLOPT_SSLCERT_BLOB, &tls->certificate);
    set_pem(curl, CURLOPT_SSLKEY_BLOB, &tls->key);
    if (tls->authority.data) curl_easy_setopt(curl, CURLOPT_CAPATH, NULL); /* Not the system's as well. */
    return curl;
}

static void prepare(struct http_target *target, struct transfer *transfer, const char *route)
{
    if (!transfer->curl) transfer->curl = create_handle(&target->credentials.tls);
    buffer_truncate(&transfer->pending, 0);
    transfer->fingerprint = &target->fingerprint;
    transfer->failure.kind = ERROR_NONE;
    char *url = string_format("%s/v1/%s", target->root, route);
    curl_easy_setopt(transfer->curl, CURLOPT_URL, url);
    curl_easy_setopt(transfer->curl, CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(transfer->curl, CURLOPT_PROXY, ""); /* As with gRPC, measure the server itself. */
    curl_easy_setopt(transfer->curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(transfer->curl, CURLOPT_HTTPHEADER, target->headers);
    curl_easy_setopt(transfer->curl, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(transfer->curl, CURLOPT_WRITEDATA, transfer);
    curl_easy_setopt(transfer->curl, CURLOPT_PRIVATE, transfer);
    free(url);
}

static void note_reach(struct http_target *target, const struct transfer *transfer)
{
    long cause = 0;
    curl_easy_getinfo(transfer->curl, CURLINFO_OS_ERRNO, &cause);
    if (status_of(transfer) != 0) target->reach = REACH_SERVER;
    if (target->reach == REACH_NOTHING && cause == ECONNREFUSED) target->reach = REACH_HOST;
}

static bool check_transfer(struct http_target *target, const struct transfer *transfer, CURLcode result,
                           struct error *err)
{
    note_reach(target, transfer);
    if (transfer->failure.kind != ERROR_NONE)
        return error_set(err,
                         transfer->failure.kind == ERROR_INVALID ? ERROR_INTERNAL : transfer->failure.kind,
                         "%s: %s", target->root, transfer->failure.message);
    if (result != CURLE_OK)
        return error_set(err, ERROR_UNAVAILABLE, "%s: %s; check --url, and that the server runs",
                         target->root, curl_easy_strerror(result));
    const long status = status_of(transfer);
    if (status == 200) return true;
    const bool may_pass = status == 429 || (status >= 502 && status <= 504);
    return error_set(err, may_pass ? ERROR_UNAVAILABLE : ERROR_INTERNAL, "%s: HTTP %ld: %.300s", target->root,
                     status, buffer_span(&transfer->pending).data);
}

static void start(struct target *base, const struct bench_request *request, struct timeline *timeline)
{
    struct http_target *target = (struct http_target *)base;
    struct transfer *transfer = target->transfers;
    while (transfer->in_flight) transfer++;
    transfer->in_flight = true;
    transfer->timeline = timeline;
    prepare(target, transfer, "completions");
    buffer_truncate(&transfer->body, 0);
    completions_write_request(&transfer->body, target->model, target->load, request);
    curl_easy_setopt(transfer->curl, CURLOPT_POSTFIELDS, transfer->body.data);
    CHECK(curl_multi_add_handle(target->multi, transfer->curl) == CURLM_OK);
}

static bool finish(struct http_target *target, const CURLMsg *message, struct error *err)
{
    char *private;
    curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &private);
    struct transfer *transfer = (struct transfer *)private;
    transfer->timeline->end_seconds = clock_seconds();
    if (!check_transfer(target, transfer, message->data.result, err)) return false;
    curl_multi_remove_handle(target->multi, transfer->curl);
    transfer->in_flight = false;
    /* A chunk may hold several tokens or none, so counting chunks would give a wrong rate. */
    return transfer->timeline->output_tokens > 0 ||
           error_set(err, ERROR_UNSUPPORTED, "%s: the stream has no usage, so its tokens cannot be counted",
                     target->root);
}

static bool wait_for_one(struct target *base, struct error *err)
{
    struct http_target *target = (struct http_target *)base;
    for (int count;;) {
        CHECK(curl_multi_perform(target->multi, &count) == CURLM_OK);
        const CURLMsg *message = curl_multi_info_read(target->multi, &count);
        if (message) return finish(target, message, err);
        curl_multi_poll(target->multi, NULL, 0, POLL_MILLISECONDS, NULL);
    }
}

static void destroy(struct target *base)
{
    struct http_target *target = (struct http_target *)base;
    for (uint32_t i = 0; i < target->load->streams; i++) {
        struct transfer *transfer = &target->transfers[i];
        if (transfer->in_flight) curl_multi_remove_handle(target->multi, transfer->curl);
        curl_easy_cleanup(transfer->curl);
        buffer_free(&transfer->body);
        buffer_free(&transfer->pending);
    }
    curl_multi_cleanup(target->multi);
    curl_slist_free_all(target->headers);
    credentials_free(&target->credentials);
    free(target->transfers);
    buffer_free(&target->fingerprint);
    free(target->model);
    free(target->root);
    free(target);
}

static bool ask_for_model(struct http_target *target, struct error *err)
{
    struct transfer *transfer = target->transfers;
    prepare(target, transfer, "models");
    if (!check_transfer(target, transfer, curl_easy_perform(transfer->curl), err)) return false;
    struct json_object *list = json_parse_object(buffer_span(&transfer->pending), err), *name = NULL;
    if (list && json_pointer_get(list, "/data/0/id", &name) == 0 && json_span(name).size)
        target->model = string_format("%s", json_span(name).data);
    json_object_put(list);
    return target->model ||
           error_set(err, ERROR_NOT_FOUND, "%s/v1/models: lists no model; give --model", target->root);
}

static bool reset(struct target *base, struct error *err)
{
    struct http_target *target = (struct http_target *)base;
    for (uint32_t i = 0; i < target->load->streams; i++) {
        struct transfer *transfer = &target->transfers[i];
        if (transfer->in_flight) curl_multi_remove_handle(target->multi, transfer->curl);
        transfer->in_flight = false;
    }
    return target->model || ask_for_model(target, err);
}

static enum reach reach(const struct target *base)
{
    return ((const struct http_target *)base)->reach;
}

static bool load_credentials(struct http_target *target, const struct client_options *options,
                             struct error *err)
{
    if (!credentials_load(options, &target->credentials, err)) return false;
    if (target->credentials.uses_tls && !span_starts_with(span_of(target->root), span_of("https://")))
        return error_set(err, ERROR_INVALID, "--url: must begin with https:// to go with the flags of TLS");
    if (!target->credentials.authorization) return true;
    char *line = string_format("Authorization: %s", target->credentials.authorization);
    target->headers = curl_slist_append(target->headers, line);
    free(line);
    return true;
}

/* People give the root, the base URL of OpenAI's clients, or the route itself. */
static char *root_of(const char *url)
{
    static const char *const endings[] = {"/", "/completions", "/v1"};
    struct span root = span_of(url);
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        const size_t size = strlen(endings[i]);
        if (root.size > size && span_is(span_from(root, root.size - size), endings[i])) root.size -= size;
    }
    return string_format("%.*s", (int)root.size, root.data);
}

struct target *http_target_create(const struct client_options *options, const struct load *load,
                                  struct error *err)
{
    struct http_target *target = NEW(struct http_target);
    *target = (struct http_target){.base = {start, wait_for_one, reset, reach, destroy},
                                   .load = load,
                                   .root = root_of(options->bench.url),
                                   .model = options->model ? string_format("%s", options->model) : NULL,
                                   .headers = curl_slist_append(NULL, "Content-Type: application/json"),
                                   .multi = curl_multi_init(),
                                   .transfers = NEW_ARRAY(struct transfer, load->streams)};
    target->headers = curl_slist_append(target->headers, "Expect:"); /* Saves a round trip. */
    if (load_credentials(target, options, err)) return &target->base;
    destroy(&target->base);
    return NULL;
}
