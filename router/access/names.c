#include "router/access/names.h"

#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <sodium.h>
#include <strings.h>

#include "common/check.h"
#include "common/utf8.h"

enum { HASH_BYTES = 16, HASH_DIGITS = 2 * HASH_BYTES };

/* `kind` keeps a name from spelling a key. */
static void hash(const char *kind, struct span text, uint8_t out[HASH_BYTES])
{
    crypto_generichash_state state;
    crypto_generichash_init(&state, NULL, 0, HASH_BYTES);
    crypto_generichash_update(&state, (const uint8_t *)kind, strlen(kind) + 1);
    crypto_generichash_update(&state, (const uint8_t *)text.data, text.size);
    crypto_generichash_final(&state, out, HASH_BYTES);
}

static uint64_t id_of(const char *kind, struct span text)
{
    uint8_t bytes[HASH_BYTES];
    uint64_t id;
    hash(kind, text, bytes);
    memcpy(&id, bytes, sizeof id);
    return id ? id : 1;
}

static void spell_name(struct span text, char name[MAX_CALLER_NAME_BYTES + 1])
{
    struct buffer shown = {0};
    utf8_escape(&shown, text, false);
    if (shown.size > MAX_CALLER_NAME_BYTES) {
        size_t kept = MAX_CALLER_NAME_BYTES - HASH_DIGITS - 1;
        while ((shown.data[kept] & 0xc0) == 0x80) kept--; /* Cut between characters. */
        uint8_t bytes[HASH_BYTES];
        char digits[HASH_DIGITS + 1];
        hash("name", text, bytes);
        buffer_truncate(&shown, kept);
        buffer_printf(&shown, "~%s", sodium_bin2hex(digits, sizeof digits, bytes, sizeof bytes));
    }
    memcpy(name, buffer_span(&shown).data, shown.size + 1);
    buffer_free(&shown);
}

void caller_set_name(struct caller *caller, struct span text)
{
    spell_name(text, caller->name);
    caller->id = id_of("name", span_of(caller->name));
}

void caller_set_key(struct caller *caller, struct span key, uint32_t line)
{
    snprintf(caller->name, sizeof caller->name, "key-line-%u", line);
    caller->id = id_of("key", key);
}

/* ---- Certificates. Each function returns whether it has found a name. */

static bool read_string(const ASN1_STRING *string, char *name)
{
    unsigned char *text = NULL;
    const int size = ASN1_STRING_to_UTF8(&text, string);
    if (size > 0) spell_name((struct span){(const char *)text, (size_t)size}, name);
    OPENSSL_free(text);
    return size > 0;
}

static bool read_other_name(const X509 *certificate, int type, char *name)
{
    GENERAL_NAMES *names = X509_get_ext_d2i(certificate, NID_subject_alt_name, NULL, NULL);
    bool found = false;
    for (int i = 0; !found && i < sk_GENERAL_NAME_num(names); i++) {
        const GENERAL_NAME *each = sk_GENERAL_NAME_value(names, i);
        found = each->type == type && read_string(each->d.ia5, name);
    }
    GENERAL_NAMES_free(names);
    return found;
}

/* The last is the most specific: Active Directory puts CN=Users before each user's own. */
static bool read_common_name(const X509 *certificate, char *name)
{
    const X509_NAME *subject = X509_get_subject_name(certificate);
    int last = -1;
    for (int at; (at = X509_NAME_get_index_by_NID(subject, NID_commonName, last)) >= 0;) last = at;
    return last >= 0 && read_string(X509_NAME_ENTRY_get_data(X509_NAME_get_entry(subject, last)), name);
}

void read_peer_name(const SSL *session, char name[MAX_CALLER_NAME_BYTES + 1])
{
    const X509 *certificate = session ? SSL_get0_peer_certificate(session) : NULL;
    name[0] = '\0';
    if (!certificate || read_other_name(certificate, GEN_URI, name) || read_common_name(certificate, name) ||
        read_other_name(certificate, GEN_DNS, name))
        return;
    uint8_t digest[EVP_MAX_MD_SIZE];
    unsigned size;
    CHECK(X509_digest(certificate, EVP_sha256(), digest, &size) == 1);
    sodium_bin2hex(name, MAX_CALLER_NAME_BYTES + 1, digest, size);
}

/* ---- Envoy's header */

/* What follows the last `mark` outside quotes. It reads from the end, which the trusted proxy wrote: a quote
 * that a client has left open before that changes nothing. */
static struct span last_part(struct span text, char mark)
{
    bool is_quoted = false;
    size_t start = text.size;
    for (; start > 0 && (is_quoted || text.data[start - 1] != mark); start--)
        is_quoted ^= text.data[start - 1] == '"' && (start < 2 || text.data[start - 2] != '\\');
    return span_from(text, start);
}

struct span forwarded_client_name(struct span value)
{
    static const char key[] = "URI=";
    struct span name = last_part(value, ',');
    for (struct span rest = name; rest.size > 0;) {
        const struct span pair = last_part(rest, ';');
        if (pair.size > strlen(key) && strncasecmp(pair.data, key, strlen(key)) == 0)
            name = span_from(pair, strlen(key));
        rest.size -= pair.size + (pair.size < rest.size);
    }
    const bool is_quoted = name.size > 2 && name.data[0] == '"' && name.data[name.size - 1] == '"';
    return is_quoted ? (struct span){name.data + 1, name.size - 2} : name;
}
