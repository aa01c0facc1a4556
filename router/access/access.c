#include "router/access/access.h"

#include <ctype.h>
#include <openssl/ssl.h>
#include <semaphore.h>
#include <sodium.h>
#include <strings.h>

#include "common/check.h"
#include "common/memory.h"
#include "router/access/callers_file.h"
#include "router/access/key_set.h"
#include "router/access/names.h"
#include "router/access/watched.h"

enum { LOOK_NANOSECONDS = 500 * 1000 * 1000 };

enum source { USER_KEYS, ADMIN_KEYS, CALLERS, CERTIFICATES, SOURCE_COUNT };

struct access {
    struct watched *sources; /* [SOURCE_COUNT] */
    struct tls entrance;     /* Only its context, in which every session begins. */
    char *caller_header;
    pthread_t thread;
    sem_t told_to_stop;
};

/* ---- Keys and callers */

static void *read_keys(const struct watched *source, struct error *err)
{
    struct key_set *set = key_set_read(source->paths[0], err);
    if (!set) error_prefix(err, "%s", source->flag);
    return set;
}

static void destroy_keys(void *set)
{
    key_set_destroy(set);
}

static void *read_callers(const struct watched *source, struct error *err)
{
    struct callers_file *file = callers_file_read(source->paths[0], err);
    if (!file) error_prefix(err, "%s", source->flag);
    return file;
}

static void destroy_callers(void *file)
{
    callers_file_destroy(file);
}

/* ---- TLS */

/* ALPN, without which gRPC's clients hang up. A session's data is the name of its port's protocol. */
static int choose_protocol(SSL *session, const unsigned char **chosen, unsigned char *chosen_size,
                           const unsigned char *offers, unsigned size, void *context)
{
    (void)context;
    for (unsigned i = 0; i < size; i += 1 + offers[i]) { /* OpenSSL has checked the lengths. */
        if (!span_is((struct span){(const char *)offers + i + 1, offers[i]}, SSL_get_app_data(session)))
            continue;
        *chosen = offers + i + 1;
        *chosen_size = offers[i];
        return SSL_TLSEXT_ERR_OK;
    }
    return SSL_TLSEXT_ERR_NOACK;
}

static void destroy_tls(void *tls)
{
    tls_free(tls);
    free(tls);
}

static void *read_tls(const struct watched *source, struct error *err)
{
    const struct tls_paths paths = {source->paths[0], source->paths[1], source->paths[2], "--tls-client-ca"};
    struct tls *tls = NEW(struct tls);
    if (!tls_load(paths, tls, err)) {
        destroy_tls(tls);
        return NULL;
    }
    SSL_CTX_set_alpn_select_cb(tls->context, choose_protocol, NULL);
    /* So no client resumes a session that an authority of earlier files has let in. */
    unsigned char generation[SSL_MAX_SID_CTX_LENGTH];
    randombytes_buf(generation, sizeof generation);
    SSL_CTX_set_session_id_context(tls->context, generation, sizeof generation);
    return tls;
}

/* At a client's first words. The session keeps the context alive. */
static int move_to_latest_context(SSL *session, int *alert, void *source)
{
    const struct tls *tls = watched_lock(source);
    const bool ok = SSL_set_SSL_CTX(session, tls->context) != NULL;
    watched_unlock(source);
    *alert = SSL_AD_INTERNAL_ERROR;
    return ok ? SSL_CLIENT_HELLO_SUCCESS : SSL_CLIENT_HELLO_ERROR;
}

static void open_entrance(struct access *access)
{
    struct watched *source = &access->sources[CERTIFICATES];
    const struct tls *first = source->value;
    if (!first) return;
    CHECK(SSL_CTX_up_ref(first->context) == 1);
    access->entrance.context = first->context;
    SSL_CTX_set_client_hello_cb(first->context, move_to_latest_context, source);
}

/* ---- Starting and stopping */

/* These would put secrets into the log and the metrics. */
static bool holds_secret(const char *header)
{
    return strcasecmp(header, "authorization") == 0 || strcasecmp(header, "proxy-authorization") == 0 ||
           strcasecmp(header, "cookie") == 0;
}

static bool check_header_name(const char *name, struct error *err)
{
    /* gRPC takes no others. */
    static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.";
    if (!name[0] || name[strspn(name, allowed)])
        return error_set(err, ERROR_INVALID,
                         "--caller-header: a header's name has only letters, digits, dashes, dots and "
                         "underscores");
    return !holds_secret(name) ||
           error_set(err, ERROR_INVALID, "--caller-header: %s holds a secret, and callers' names are logged",
                     name);
}

static bool check_flags(const struct settings *settings, struct error *err)
{
    if (settings->admin_key_file && !settings_takes_new_weights(settings))
        return error_set(err, ERROR_INVALID, "--admin-key-file: needs --weights-dir or --spool-dir");
    if (settings_takes_new_weights(settings) && settings->api_key_file && !settings->admin_key_file)
        return error_set(err, ERROR_INVALID,
                         "%s: with --api-key-file, --admin-key-file must say who may load weights",
                         settings->weights_dir ? "--weights-dir" : "--spool-dir");
    if (settings->tls_client_ca && !settings->tls_cert && !settings->tls_key)
        return error_set(err, ERROR_INVALID, "--tls-client-ca: needs --tls-cert and --tls-key");
    return !settings->caller_header || check_header_name(settings->caller_header, err);
}

static void close_sources(struct watched *sources)
{
    for (enum source each = 0; each < SOURCE_COUNT; each++) watched_close(&sources[each]);
    free(sources);
}

static struct watched *open_sources(const struct settings *settings, struct error *err)
{
    const struct watched described[SOURCE_COUNT] = {
        [USER_KEYS] = {"--api-key-file", {settings->api_key_file}, read_keys, .destroy = destroy_keys},
        [ADMIN_KEYS] = {"--admin-key-file", {settings->admin_key_file}, read_keys, .destroy = destroy_keys},
        [CALLERS] = {"--callers-file", {settings->callers_file}, read_callers, .destroy = destroy_callers},
        [CERTIFICATES] = {"--tls-cert",
                          {settings->tls_cert, settings->tls_key, settings->tls_client_ca},
                          read_tls,
                          .destroy = destroy_tls},
    };
    struct watched *sources = memory_duplicate(described, sizeof described);
    for (enum source each = 0; each < SOURCE_COUNT; each++) {
        if (watched_open(&sources[each], err)) continue;
        close_sources(sources);
        return NULL;
    }
    return sources;
}

/* Returns false when it is told to stop. */
static bool rest(struct access *access)
{
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    const long nanoseconds = until.tv_nsec + LOOK_NANOSECONDS;
    until = (struct timespec){until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    return sem_timedwait(&access->told_to_stop, &until) != 0;
}

static void *watch(void *context)
{
    struct access *access = context;
    while (rest(access))
        for (enum source each = 0; each < SOURCE_COUNT; each++) watched_refresh(&access->sources[each]);
    return NULL;
}

struct access *access_create(const struct settings *settings, struct error *err)
{
    struct watched *sources = check_flags(settings, err) ? open_sources(settings, err) : NULL;
    if (!sources) return NULL;
    struct access *access = NEW(struct access);
    access->sources = sources;
    open_entrance(access);
    if (settings->caller_header) access->caller_header = string_format("%s", settings->caller_header);
    for (char *at = access->caller_header; at && *at; at++) *at = (char)tolower(*at);
    CHECK(sem_init(&access->told_to_stop, 0, 0) == 0);
    CHECK(pthread_create(&access->thread, NULL, watch, access) == 0);
    return access;
}

void access_destroy(struct access *access)
{
    sem_post(&access->told_to_stop);
    pthread_join(access->thread, NULL);
    sem_destroy(&access->told_to_stop);
    tls_free(&access->entrance);
    close_sources(access->sources);
    free(access->caller_header);
    free(access);
}

/* ---- Requests */

const struct tls *access_tls(const struct access *access)
{
    return access->entrance.context ? &access->entrance : NULL;
}

/* Empty if the header has another scheme. */
static struct span bearer_token(struct span authorization)
{
    static const char scheme[] = "Bearer ";
    if (authorization.size < strlen(scheme) || strncasecmp(authorization.data, scheme, strlen(scheme)) != 0)
        return (struct span){0};
    struct span token = span_from(authorization, strlen(scheme));
    while (span_starts_with(token, span_of(" "))) token = span_from(token, 1);
    return token;
}

static bool check_key(struct watched *keys, const char *kind, struct span authorization,
                      struct origin *origin, struct error *err)
{
    if (!keys->paths[0]) return true;
    const struct span token = bearer_token(authorization);
    if (token.size == 0)
        return error_set(err, ERROR_INVALID, "authorization: this server needs an %s key, as \"Bearer KEY\"",
                         kind);
    const bool is_known = key_set_find(watched_lock(keys), token, origin);
    watched_unlock(keys);
    return is_known || error_set(err, ERROR_INVALID, "authorization: not one of this server's %s keys", kind);
}

bool access_check(const struct access *access, struct span authorization, struct origin *origin,
                  struct error *err)
{
    return check_key(&access->sources[USER_KEYS], "API", authorization, origin, err);
}

bool access_check_admin(const struct access *access, struct span authorization, struct origin *origin,
                        struct error *err)
{
    struct watched *keys = &access->sources[ADMIN_KEYS];
    if (!keys->paths[0]) return access_check(access, authorization, origin, err);
    return check_key(keys, "admin", authorization, origin, err);
}

const char *access_caller_header(const struct access *access)
{
    return access->caller_header;
}

void access_identify(const struct access *access, struct span header_value, struct span peer_name,
                     struct origin *origin)
{
    struct span name = header_value;
    if (name.size > 0 && strcmp(access->caller_header, "x-forwarded-client-cert") == 0)
        name = forwarded_client_name(name);
    if (name.size == 0 && origin->key_line == 0) name = peer_name;
    if (name.size > 0) {
        origin->caller = (struct caller){.weight = 1};
        caller_set_name(&origin->caller, name);
    }
    const struct callers_file *file = watched_lock(&access->sources[CALLERS]);
    if (file) callers_file_apply(file, &origin->caller);
    watched_unlock(&access->sources[CALLERS]);
}

void access_write_metrics(const struct access *access, struct buffer *out)
{
    buffer_append_string(out,
                         "# HELP lockstep_stale_file 1 while a flag's file has changed and cannot be used.\n"
                         "# TYPE lockstep_stale_file gauge\n");
    for (const struct watched *source = access->sources; source < access->sources + SOURCE_COUNT; source++)
        if (source->paths[0])
            buffer_printf(out, "lockstep_stale_file{flag=\"%s\"} %d\n", source->flag, (int)source->is_stale);
}
