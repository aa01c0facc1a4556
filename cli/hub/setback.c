#include "cli/hub/setback.h"

#include <stdio.h>
#include <unistd.h>

#include "common/json.h"
#include "common/log.h"
#include "common/numbers.h"

/* The hub counts requests in windows of five minutes. */
enum { MAX_WAIT_SECONDS = 900, MAX_QUOTED_BYTES = 200 };

const char *response_header(CURL *curl, const char *name)
{
    struct curl_header *header;
    return curl_easy_header(curl, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK ? header->value : "";
}

long response_status(CURL *curl)
{
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

struct setback setback_of_transport(CURLcode result, const char *cause, struct error *err)
{
    if (result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE) {
        error_set(err, ERROR_UNAVAILABLE, "%s; set REQUESTS_CA_BUNDLE to the certificates to trust", cause);
        return (struct setback){SETBACK_LASTING, 0};
    }
    error_set(err, ERROR_UNAVAILABLE, "cannot reach the hub (%s); check the network and HF_ENDPOINT", cause);
    const bool misspelled = result == CURLE_URL_MALFORMAT || result == CURLE_UNSUPPORTED_PROTOCOL;
    return (struct setback){misspelled ? SETBACK_LASTING : SETBACK_BROKEN, 0};
}

/* -1 unless `digits` is a number and nothing else. */
static long read_seconds(const char *digits)
{
    return digits[0] && !digits[strspn(digits, "0123456789")] ? MIN(strtol(digits, NULL, 10), INT32_MAX - 1)
                                                              : -1;
}

/* RateLimit reads `"resolvers";r=0;t=55`: no request remains for 55 seconds. Both headers round down. */
static long asked_wait_seconds(CURL *curl)
{
    char remaining[12], reset[12];
    const bool limited = response_status(curl) == 429 &&
                         sscanf(response_header(curl, "RateLimit"), "%*[^;]; r = %11[0-9] ; t = %11[0-9]",
                                remaining, reset) == 2 &&
                         read_seconds(remaining) == 0;
    return read_seconds(limited ? reset : response_header(curl, "Retry-After")) + 1;
}

static bool may_pass(long status)
{
    return status == 408 || status == 429 || status == 500 || (status >= 502 && status <= 504);
}

static const char *token_advice(const struct hub_environment *environment)
{
    if (environment->withholds_token)
        return "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, which withholds your token";
    return environment->token ? "check that your token has access to it" : "set HF_TOKEN";
}

/* The hub answers 401 for a model that does not exist, so as not to reveal the private ones. */
static void explain_refusal(CURL *curl, struct span code, const struct hub_environment *environment,
                            struct error *err)
{
    const long status = response_status(curl);
    const struct span message = span_of(response_header(curl, "X-Error-Message"));
    if (span_is(code, "GatedRepo"))
        error_set(err, ERROR_PRECONDITION, "the model is gated; ask for access on its page, and %s",
                  token_advice(environment));
    else if (span_is(code, "EgressLimitReached"))
        error_set(err, ERROR_PRECONDITION, "the hub's limit on downloaded bytes has been reached");
    else if (span_is(message, "Access to this resource is disabled."))
        error_set(err, ERROR_PRECONDITION, "the hub has disabled the model");
    else if (span_is(message, "Invalid credentials in Authorization header"))
        error_set(err, ERROR_PRECONDITION, "the hub refuses your token; renew it, or send none");
    else if (span_is(code, "RepoNotFound") || status == 401)
        error_set(err, ERROR_NOT_FOUND,
                  "the hub has no such model; check the spelling, and if it is private or gated, %s",
                  token_advice(environment));
    else if (status == 403)
        error_set(err, ERROR_PRECONDITION, "the hub refused; if the model is gated or private, %s",
                  token_advice(environment));
    else if (status == 404)
        error_set(err, ERROR_NOT_FOUND,
                  "not found, but the answer lacks the hub's X-Error-Code; check HF_ENDPOINT and any proxy");
    else
        error_set(err, status >= 500 ? ERROR_UNAVAILABLE : ERROR_INTERNAL, "the hub refused");
}

static void quote(struct buffer *facts, struct span text)
{
    while (text.size && strchr(" \r\n", text.data[text.size - 1])) text.size--;
    if (text.size) buffer_printf(facts, ": %.*s", (int)MIN(text.size, MAX_QUOTED_BYTES), text.data);
}

static void quote_page(struct buffer *facts, CURL *curl, struct span page)
{
    struct error ignored;
    struct json_object *object = json_parse_object(page, &ignored);
    if (object)
        quote(facts, json_span(json_member(object, "error")));
    else if (!strcasestr(response_header(curl, "Content-Type"), "html"))
        quote(facts, page);
    json_object_put(object);
}

/* Adds the status, the server's own words, and the id by which its staff can find the request. */
static void add_facts(CURL *curl, struct span page, struct error *err)
{
    struct buffer facts = {0};
    buffer_printf(&facts, "HTTP %ld", response_status(curl));
    const char *request_id = response_header(curl, "X-Request-Id");
    if (*request_id) buffer_printf(&facts, ", request %.80s", request_id);
    const char *message = response_header(curl, "X-Error-Message");
    if (*message)
        quote(&facts, span_of(message));
    else
        quote_page(&facts, curl, page);
    error_set(err, err->kind, "%s (%s)", err->message, facts.data);
    buffer_free(&facts);
}

struct setback setback_of_status(CURL *curl, struct span page, const struct hub_environment *environment,
                                 struct error *err)
{
    const long status = response_status(curl);
    char code[32];
    snprintf(code, sizeof code, "%s", response_header(curl, "X-Error-Code"));
    struct setback setback = {SETBACK_LASTING, 0};
    if (may_pass(status)) {
        setback = (struct setback){SETBACK_BUSY, asked_wait_seconds(curl)};
        error_set(err, ERROR_UNAVAILABLE,
                  status == 429 ? "the hub's rate limit has been reached" : "the hub is busy or down");
    } else if (strcmp(code, "RevisionNotFound") == 0) {
        setback.kind = SETBACK_NO_REVISION;
        error_set(err, ERROR_NOT_FOUND,
                  "the model has no such revision; --revision takes a branch, tag or commit");
    } else if (strcmp(code, "EntryNotFound") == 0) {
        setback.kind = SETBACK_NO_FILE;
        error_set(err, ERROR_NOT_FOUND, "the model has no such file");
    } else {
        if (status == 404 && !code[0]) setback.kind = SETBACK_BARE_404;
        explain_refusal(curl, span_of(code), environment, err);
    }
    add_facts(curl, page, err);
    return setback;
}

bool setback_may_pass(struct setback setback)
{
    return setback.kind == SETBACK_BUSY || setback.kind == SETBACK_BROKEN;
}

bool retries_wait(struct retries *retries, struct setback setback, struct error *err)
{
    static const long back_off_seconds[] = {0, 1, 2, 4, 8, 8};
    enum { MAX_RETRIES = COUNT_OF(back_off_seconds) };
    if (!setback_may_pass(setback)) return false;
    if (retries->failures == MAX_RETRIES)
        return error_prefix(err, "gave up after %d attempts", MAX_RETRIES + 1);
    long seconds = back_off_seconds[retries->failures++];
    if (retries->downloading && setback.kind == SETBACK_BROKEN) seconds = MIN(seconds, 1);
    if (setback.wait_seconds) seconds = setback.wait_seconds;
    if (seconds > MAX_WAIT_SECONDS) return error_prefix(err, "try again in %ld s", seconds);
    log_warning("%s: %s; trying again in %ld s (%d of %d)", retries->label, err->message, seconds,
                retries->failures, MAX_RETRIES);
    sleep((unsigned)seconds);
    return true;
}
