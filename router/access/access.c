#include "router/access/access.h"

#include <openssl/ssl.h>
#include <sodium.h>
#include <strings.h>

#include "common/key_file.h"
#include "common/memory.h"

/* Keys are compared by their hashes, which all have one length. */
struct known_key {
    uint8_t hash[crypto_generichash_BYTES];
    uint32_t line;
};

struct key_set {
    struct known_key *keys;
    size_t count;
};

struct access {
    struct key_set users, admins;
    struct tls tls;
};

static struct known_key hash_key(struct api_key key)
{
    struct known_key known = {.line = key.line};
    crypto_generichash(known.hash, sizeof known.hash, (const uint8_t *)key.text.data, key.text.size, NULL, 0);
    return known;
}

static bool load_keys(struct key_set *set, const char *path, const char *flag, struct error *err)
{
    if (!path) return true;
    struct key_file file = {0};
    const bool ok = key_file_read(path, &file, err);
    set->keys = NEW_ARRAY(struct known_key, file.count);
    set->count = file.count;
    for (size_t i = 0; i < file.count; i++) set->keys[i] = hash_key(file.keys[i]);
    key_file_free(&file);
    return ok || error_prefix(err, "%s", flag);
}

static bool load_admin_keys(struct access *access, const struct settings *settings, struct error *err)
{
    if (settings->admin_key_file && !settings_takes_new_weights(settings))
        return error_set(err, ERROR_INVALID, "--admin-key-file: needs --weights-dir or --spool-dir");
    if (settings_takes_new_weights(settings) && settings->api_key_file && !settings->admin_key_file)
        return error_set(err, ERROR_INVALID,
                         "%s: with --api-key-file, --admin-key-file must say who may load weights",
                         settings->weights_dir ? "--weights-dir" : "--spool-dir");
    return load_keys(&access->admins, settings->admin_key_file, "--admin-key-file", err);
}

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

static bool load_tls(struct access *access, const struct settings *settings, struct error *err)
{
    const struct tls_paths paths = {settings->tls_cert, settings->tls_key, settings->tls_client_ca,
                                    "--tls-client-ca"};
    if (!paths.certificate && !paths.key)
        return !paths.authority ||
               error_set(err, ERROR_INVALID, "--tls-client-ca: needs --tls-cert and --tls-key");
    if (!tls_load(paths, &access->tls, err)) return false;
    SSL_CTX_set_alpn_select_cb(access->tls.context, choose_protocol, NULL);
    return true;
}

struct access *access_create(const struct settings *settings, struct error *err)
{
    struct access *access = NEW(struct access);
    if (load_keys(&access->users, settings->api_key_file, "--api-key-file", err) &&
        load_admin_keys(access, settings, err) && load_tls(access, settings, err))
        return access;
    access_destroy(access);
    return NULL;
}

void access_destroy(struct access *access)
{
    tls_free(&access->tls);
    free(access->users.keys);
    free(access->admins.keys);
    free(access);
}

const struct tls *access_tls(const struct access *access)
{
    return access->tls.context ? &access->tls : NULL;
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

static bool check_key(const struct key_set *set, const char *kind, struct span authorization,
                      struct origin *origin, struct error *err)
{
    origin->key_line = 0;
    if (set->count == 0) return true;
    const struct span token = bearer_token(authorization);
    if (token.size == 0)
        return error_set(err, ERROR_INVALID, "authorization: this server needs an %s key, as \"Bearer KEY\"",
                         kind);
    const struct known_key given = hash_key((struct api_key){.text = token});
    for (size_t i = 0; i < set->count; i++)
        if (sodium_memcmp(given.hash, set->keys[i].hash, sizeof given.hash) == 0)
            origin->key_line = set->keys[i].line;
    if (origin->key_line != 0) memcpy(&origin->caller.id, given.hash, sizeof origin->caller.id);
    return origin->key_line != 0 ||
           error_set(err, ERROR_INVALID, "authorization: not one of this server's %s keys", kind);
}

bool access_check(const struct access *access, struct span authorization, struct origin *origin,
                  struct error *err)
{
    return check_key(&access->users, "API", authorization, origin, err);
}

bool access_check_admin(const struct access *access, struct span authorization, struct origin *origin,
                        struct error *err)
{
    if (access->admins.count == 0) return access_check(access, authorization, origin, err);
    return check_key(&access->admins, "admin", authorization, origin, err);
}
