#include "router/access/key_set.h"

#include <sodium.h>

#include "common/key_file.h"
#include "common/memory.h"
#include "router/access/names.h"

_Static_assert((int)MAX_KEY_NAME_BYTES <= (int)MAX_CALLER_NAME_BYTES, "A key's name is never cut.");

struct known_key {
    uint8_t hash[crypto_generichash_BYTES];
    uint32_t line;
    struct caller caller;
};

/* Keys are searched by a hash with a secret, so where a search goes is nothing that a client could learn
 * from. */
struct key_set {
    uint8_t secret[crypto_generichash_KEYBYTES];
    struct known_key *keys; /* By hash. */
    size_t count;
};

static void hash_key(const struct key_set *set, struct span key, struct known_key *known)
{
    crypto_generichash(known->hash, sizeof known->hash, (const uint8_t *)key.data, key.size, set->secret,
                       sizeof set->secret);
}

static int compare_hashes(const void *left, const void *right)
{
    const struct known_key *a = left, *b = right;
    return memcmp(a->hash, b->hash, sizeof a->hash);
}

static int compare_hashes_and_lines(const void *left, const void *right)
{
    const struct known_key *a = left, *b = right;
    const int order = compare_hashes(a, b);
    return order ? order : (a->line > b->line) - (a->line < b->line);
}

static void learn_key(const struct key_set *set, struct api_key key, struct known_key *known)
{
    hash_key(set, key.text, known);
    known->line = key.line;
    known->caller = (struct caller){.weight = 1, .is_listed = key.caller.size > 0};
    if (key.caller.size > 0)
        caller_set_name(&known->caller, key.caller);
    else
        caller_set_key(&known->caller, key.text, key.line);
}

/* Of a key that is repeated, the last line stays. */
static bool drop_repeats(struct key_set *set, const char *path, struct error *err)
{
    size_t count = 0;
    for (size_t i = 0; i < set->count; i++) {
        const struct known_key *key = &set->keys[i];
        if (i + 1 == set->count || compare_hashes(key, key + 1) != 0)
            set->keys[count++] = *key;
        else if (key[0].caller.id != key[1].caller.id)
            return error_set(err, ERROR_INVALID, "%s: lines %u and %u give one key to two callers", path,
                             key[0].line, key[1].line);
    }
    set->count = count;
    return true;
}

struct key_set *key_set_read(const char *path, struct error *err)
{
    struct key_file file = {0};
    const bool was_read = key_file_read(path, &file, err);
    struct key_set *set = NEW(struct key_set);
    randombytes_buf(set->secret, sizeof set->secret);
    set->keys = NEW_ARRAY(struct known_key, file.count);
    set->count = file.count;
    for (size_t i = 0; i < file.count; i++) learn_key(set, file.keys[i], &set->keys[i]);
    key_file_free(&file);
    qsort(set->keys, set->count, sizeof *set->keys, compare_hashes_and_lines);
    if (was_read && drop_repeats(set, path, err)) return set;
    key_set_destroy(set);
    return NULL;
}

void key_set_destroy(struct key_set *set)
{
    if (set) free(set->keys);
    free(set);
}

bool key_set_find(const struct key_set *set, struct span key, struct origin *origin)
{
    struct known_key given;
    hash_key(set, key, &given);
    const struct known_key *known = bsearch(&given, set->keys, set->count, sizeof given, compare_hashes);
    if (!known) return false;
    origin->key_line = known->line;
    origin->caller = known->caller;
    return true;
}
