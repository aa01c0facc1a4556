#include "cli/hub/remote.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/check.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "common/version.h"

enum {
    MAX_REDIRECTS = 20,
    RECEIVE_BUFFER_BYTES = 256 << 10,
    MAX_ERROR_PAGE_BYTES = 4096,
    MAX_LISTING_BYTES = 16 << 20,
};

struct remote {
    const struct hub_environment *environment;
    CURL *curl;
    char failure[CURL_ERROR_SIZE];
    struct buffer error_page;
    struct setback setback;
    bool has_warned;
};

struct reception {
    struct remote *remote;
    uint64_t asked_offset, received_bytes;
    remote_sink *sink;
    void *context;
    struct error sink_error;
};

struct remote *remote_create(const struct hub_environment *environment)
{
    struct remote *remote = NEW(struct remote);
    remote->environment = environment;
    remote->curl = curl_easy_init();
    CHECK(remote->curl != NULL);
    return remote;
}

void remote_destroy(struct remote *remote)
{
    curl_easy_cleanup(remote->curl);
    buffer_free(&remote->error_page);
    free(remote);
}

struct setback remote_setback(const struct remote *remote)
{
    return remote->setback;
}

static void trust_certificates(CURL *curl)
{
    static const char *const bundles[] = {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"};
    const char *bundle = NULL, *folder = environment_value("SSL_CERT_DIR");
    for (size_t i = 0; i < COUNT_OF(bundles) && !bundle; i++) bundle = environment_value(bundles[i]);
    if (bundle) curl_easy_setopt(curl, CURLOPT_CAINFO, bundle);
    if (folder) curl_easy_setopt(curl, CURLOPT_CAPATH, folder);
}

/* Forgets the last request's options, and keeps its connection. */
static void begin_request(struct remote *remote)
{
    const char *origin = environment_value("HF_HUB_USER_AGENT_ORIGIN");
    char agent[256];
    snprintf(agent, sizeof agent, "lockstep/%s%s%s", lockstep_version(), origin ? "; origin/" : "",
             origin ? origin : "");
    agent[strcspn(agent, "\r\n")] = '\0';
    remote->setback = (struct setback){SETBACK_LASTING, 0};
    curl_easy_reset(remote->curl);
    curl_easy_setopt(remote->curl, CURLOPT_USERAGENT, agent);
    curl_easy_setopt(remote->curl, CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(remote->curl, CURLOPT_ERRORBUFFER, remote->failure);
    trust_certificates(remote->curl);
}

/* Whether `url` has the endpoint's scheme, host and port. */
static bool is_at_endpoint(const struct remote *remote, const char *url)
{
    const char *endpoint = remote->environment->endpoint, *host = strstr(endpoint, "://") + 3;
    const struct span origin = {endpoint, (size_t)(host - endpoint) + strcspn(host, "/")};
    return span_starts_with(span_of(url), origin) && url[origin.size] == '/';
}

/* libcurl reads every variable for proxies that Python reads, but for this one in capitals. */
static void choose_proxy(CURL *curl, const char *url)
{
    const bool is_ours = span_starts_with(span_of(url), span_of("http://")) && !getenv("http_proxy");
    curl_easy_setopt(curl, CURLOPT_PROXY, is_ours ? environment_value("HTTP_PROXY") : NULL);
}

/* The header reads "TOPIC; TEXT", and comes with every response. */
static void pass_on_warning(struct remote *remote)
{
    const char *warning = response_header(remote->curl, "X-HF-Warning"), *topic_end = strchr(warning, ';');
    if (!*warning || remote->has_warned) return;
    remote->has_warned = true;
    if (topic_end) warning = topic_end + 1 + strspn(topic_end + 1, " ");
    log_warning("the hub says: %.400s", warning);
}

static bool check_response(struct remote *remote, CURLcode result, struct error *err)
{
    if (response_status(remote->curl) >= 400) {
        remote->setback =
            setback_of_status(remote->curl, buffer_span(&remote->error_page), remote->environment, err);
        return false;
    }
    if (result == CURLE_OK) return true;
    remote->setback =
        setback_of_transport(result, remote->failure[0] ? remote->failure : curl_easy_strerror(result), err);
    return false;
}

static bool send_once(struct remote *remote, const char *url, struct error *err)
{
    /* Otherwise a proxy may give the size of a compressed form. */
    struct curl_slist *headers = curl_slist_append(NULL, "Accept-Encoding: identity");
    if (remote->environment->token && is_at_endpoint(remote, url)) {
        char *line = string_format("Authorization: Bearer %s", remote->environment->token);
        headers = curl_slist_append(headers, line);
        free(line);
    }
    buffer_truncate(&remote->error_page, 0);
    choose_proxy(remote->curl, url);
    curl_easy_setopt(remote->curl, CURLOPT_URL, url);
    curl_easy_setopt(remote->curl, CURLOPT_HTTPHEADER, headers);
    const CURLcode result = curl_easy_perform(remote->curl);
    curl_slist_free_all(headers);
    pass_on_warning(remote);
    return check_response(remote, result, err);
}

static bool has_header(const struct remote *remote, const char *name)
{
    return response_header(remote->curl, name)[0] != '\0';
}

/* Whether a redirect to `next` leads to a file's storage, and describes the file itself. */
static bool redirect_describes(const struct remote *remote, const char *next)
{
    return has_header(remote, "X-Linked-Etag") || has_header(remote, "X-Linked-Size") ||
           (!is_at_endpoint(remote, next) && has_header(remote, "X-Repo-Commit") &&
            has_header(remote, "ETag"));
}

static bool send_following(struct remote *remote, const char *first_url, bool until_described,
                           struct error *err)
{
    char *url = string_format("%s", first_url);
    for (int redirects = 0; redirects <= MAX_REDIRECTS; redirects++) {
        const bool ok = send_once(remote, url, err);
        free(url);
        char *next = NULL;
        curl_easy_getinfo(remote->curl, CURLINFO_REDIRECT_URL, &next);
        if (!ok || !next || (until_described && redirect_describes(remote, next))) return ok;
        url = string_format("%s", next);
    }
    free(url);
    return error_set(err, ERROR_UNAVAILABLE, "more than %d redirects", MAX_REDIRECTS);
}

/* The hub describes a file that it keeps elsewhere in X-Linked headers. */
static bool read_etag(const struct remote *remote, struct remote_file *file)
{
    const char *etag =
        response_header(remote->curl, has_header(remote, "X-Linked-Etag") ? "X-Linked-Etag" : "ETag");
    if (strncmp(etag, "W/", 2) == 0) etag += 2;
    if (*etag == '"') etag++;
    const size_t size = strspn(etag, "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ-_");
    if (size == 0 || size >= sizeof file->etag || (etag[size] && etag[size] != '"')) return false;
    memcpy(file->etag, etag, size);
    return true;
}

/* A redirect's Content-Length is that of its own page. */
static bool read_size(const struct remote *remote, struct remote_file *file)
{
    const char *digits = response_header(remote->curl, "X-Linked-Size");
    if (!*digits && response_status(remote->curl) < 300)
        digits = response_header(remote->curl, "Content-Length");
    if (!*digits) return true;
    char *end;
    file->size_bytes = strtoull(digits, &end, 10);
    return !*end && file->size_bytes <= INT64_MAX;
}

static bool read_commit(const struct remote *remote, struct remote_file *file)
{
    const char *commit = response_header(remote->curl, "X-Repo-Commit");
    if (!is_commit(commit)) return false;
    snprintf(file->commit, sizeof file->commit, "%s", commit);
    return true;
}

bool remote_describe(struct remote *remote, const char *url, long timeout_seconds, struct remote_file *file,
                     struct error *err)
{
    begin_request(remote);
    curl_easy_setopt(remote->curl, CURLOPT_NOBODY, 1L);
    curl_easy_setopt(remote->curl, CURLOPT_TIMEOUT, timeout_seconds);
    *file = (struct remote_file){.size_bytes = SIZE_UNKNOWN};
    const bool answered = send_following(remote, url, true, err), has_commit = read_commit(remote, file);
    if (!answered) return false;
    if (has_commit && read_etag(remote, file) && read_size(remote, file)) return true;
    return error_set(err, ERROR_UNAVAILABLE,
                     "the answer lacks a valid commit, ETag or size; check HF_ENDPOINT and any proxy");
}

static size_t receive(char *data, size_t unit, size_t count, void *context)
{
    struct reception *reception = context;
    struct remote *remote = reception->remote;
    const struct span bytes = {data, unit * count};
    const long status = response_status(remote->curl);
    if (status >= 400) {
        buffer_append(&remote->error_page, bytes);
        return remote->error_page.size <= MAX_ERROR_PAGE_BYTES ? bytes.size : 0;
    }
    if (status >= 300) return bytes.size;
    const uint64_t offset = (status == 206 ? reception->asked_offset : 0) + reception->received_bytes;
    reception->received_bytes += bytes.size;
    return reception->sink(reception->context, offset, bytes, &reception->sink_error) ? bytes.size : 0;
}

static bool get(struct reception *reception, const char *url, long stall_seconds, struct error *err)
{
    struct remote *remote = reception->remote;
    char range[32];
    snprintf(range, sizeof range, "%" PRIu64 "-", reception->asked_offset);
    begin_request(remote);
    if (reception->asked_offset > 0) curl_easy_setopt(remote->curl, CURLOPT_RANGE, range);
    curl_easy_setopt(remote->curl, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(remote->curl, CURLOPT_WRITEDATA, reception);
    curl_easy_setopt(remote->curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER_BYTES);
    curl_easy_setopt(remote->curl, CURLOPT_CONNECTTIMEOUT, stall_seconds);
    curl_easy_setopt(remote->curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(remote->curl, CURLOPT_LOW_SPEED_TIME, stall_seconds);
    if (send_following(remote, url, false, err)) return true;
    if (reception->sink_error.kind == ERROR_NONE) return false;
    *err = reception->sink_error;
    remote->setback.kind = SETBACK_LASTING;
    return false;
}

bool remote_fetch(struct remote *remote, const char *url, uint64_t offset, remote_sink *sink, void *context,
                  struct error *err)
{
    struct reception reception = {.remote = remote, .asked_offset = offset, .sink = sink, .context = context};
    return get(&reception, url, remote->environment->stall_seconds, err);
}

static bool append_to_page(void *page, uint64_t offset, struct span bytes, struct error *err)
{
    buffer_append(page, bytes);
    return offset + bytes.size <= MAX_LISTING_BYTES ||
           error_set(err, ERROR_UNSUPPORTED, "a listing of over %d bytes", MAX_LISTING_BYTES);
}

/* Link reads `<URL>; rel="next"`. */
static char *next_page_url(const struct remote *remote)
{
    const char *links = response_header(remote->curl, "Link"), *relation = strstr(links, "rel=\"next\"");
    const char *start = relation ? memrchr(links, '<', (size_t)(relation - links)) : NULL;
    return start ? string_format("%.*s", (int)strcspn(start + 1, ">"), start + 1) : NULL;
}

bool remote_read_page(struct remote *remote, const char *url, long timeout_seconds, struct buffer *page,
                      char **next_url, struct error *err)
{
    struct reception reception = {.remote = remote, .sink = append_to_page, .context = page};
    const bool ok = get(&reception, url, timeout_seconds, err);
    *next_url = ok ? next_page_url(remote) : NULL;
    return ok;
}
