/* Text passes the sections of tokenizer.json in this order: added tokens that are not normalized,
 * the normalizer, the other added tokens, the pre-tokenizer, the model, the post-processor. */
#include "router/text/tokenizer.h"

#include <malloc.h>
#include <sodium/core.h>

#include "common/cancel.h"
#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "router/text/tokenizer_parts.h"

static bool load_sections(struct tokenizer *tokenizer, const struct json_object *root,
                          struct loading *loading)
{
    struct error *err = loading->err;
    if (!bpe_load(&tokenizer->bpe, json_member(root, "model"), loading)) return error_prefix(err, "model");
    if (!normalizer_load(&tokenizer->normalizer, json_member(root, "normalizer"), loading))
        return error_prefix(err, "normalizer");
    if (!added_tokens_load(&tokenizer->added, json_member(root, "added_tokens"), &tokenizer->bpe.vocabulary,
                           &tokenizer->normalizer, loading))
        return error_prefix(err, "added_tokens");
    if (!pre_tokenizer_load(&tokenizer->pre_tokenizer, json_member(root, "pre_tokenizer"), loading))
        return error_prefix(err, "pre_tokenizer");
    if (!post_processor_load(&tokenizer->post_processor, json_member(root, "post_processor"),
                             tokenizer->added.id_end, loading))
        return error_prefix(err, "post_processor");
    return decoder_load(&tokenizer->decoder, json_member(root, "decoder"), loading) ||
           error_prefix(err, "decoder");
}

static void list_added(struct token *tokens, const struct added_set *set)
{
    for (const struct added_token *added = set->tokens; added < set->tokens + set->count; added++)
        tokens[added->id] = (struct token){.spelling = added->spelling, .added = added};
}

static void list_tokens(struct tokenizer *tokenizer)
{
    const struct vocabulary *vocabulary = &tokenizer->bpe.vocabulary;
    struct token *tokens = ARENA_ARRAY(&tokenizer->arena, struct token, tokenizer_size(tokenizer));
    for (uint32_t id = 0; id < vocabulary->size; id++) tokens[id].spelling = vocabulary->spellings[id];
    list_added(tokens, &tokenizer->added.raw);
    list_added(tokens, &tokenizer->added.normalized);

    struct buffer piece = {0};
    for (uint32_t id = 0; id < tokenizer_size(tokenizer); id++) {
        buffer_truncate(&piece, 0);
        decoder_append_piece(&tokenizer->decoder, tokens[id].spelling, &piece);
        tokenizer->longest_spelling_bytes = MAX(tokenizer->longest_spelling_bytes, tokens[id].spelling.size);
        tokens[id].piece = arena_copy(&tokenizer->arena, buffer_span(&piece));
    }
    buffer_free(&piece);
    tokenizer->tokens = tokens;
}

static struct tokenizer *from_json(const struct json_object *root, struct error *err)
{
    struct tokenizer *tokenizer = NEW(struct tokenizer);
    struct loading loading = {.arena = &tokenizer->arena, .err = err};
    crypto_generichash_init(&loading.digest, NULL, 0, sizeof tokenizer->digest);
    if (!load_sections(tokenizer, root, &loading)) {
        tokenizer_destroy(tokenizer);
        return NULL;
    }
    crypto_generichash_final(&loading.digest, tokenizer->digest, sizeof tokenizer->digest);
    tokenizer->pipeline = pipeline_of(root);
    list_tokens(tokenizer);
    return tokenizer;
}

struct tokenizer *tokenizer_parse(struct span json, struct error *err)
{
    CHECK(sodium_init() >= 0);
    struct json_object *root = tokenizer_file_parse(json, err);
    struct tokenizer *tokenizer = root ? from_json(root, err) : NULL;
    json_object_put(root);
    return tokenizer;
}

struct tokenizer *tokenizer_load(const char *folder, struct error *err)
{
    CHECK(sodium_init() >= 0);
    struct tokenizer_origin origin = {0};
    const char *source;
    struct json_object *root = tokenizer_folder_read(folder, &origin, &source, err);
    if (!root) return NULL;
    struct tokenizer *tokenizer = from_json(root, err);
    if (tokenizer)
        tokenizer->origin = origin;
    else
        error_prefix(err, "%s/%s", folder, source);
    json_object_put(root);
    malloc_trim(0); /* The parsed file was several times the size of what is kept. */
    return tokenizer;
}

void tokenizer_destroy(struct tokenizer *tokenizer)
{
    if (!tokenizer) return;
    normalizer_free(&tokenizer->normalizer);
    pre_tokenizer_free(&tokenizer->pre_tokenizer);
    post_processor_free(&tokenizer->post_processor);
    arena_free(&tokenizer->arena);
    free(tokenizer);
}

struct encoding {
    const struct tokenizer *tokenizer;
    bool parse_special;
    const bool *control_tokens;
    bool at_start;
    uint32_t token_limit;
    bool *passed_limit;
    struct normalizing normalizing;
    struct word_splitter splitter;
    struct bpe_scratch scratch;
    struct id_list *out;
    struct error *err;
};

/* A text that is only somewhat too long is encoded to its end, so that the caller can say by how much. */
static bool check_limit(const struct encoding *encoding, size_t coming_bytes)
{
    if (!check_not_cancelled(encoding->err)) return false;
    const size_t least_tokens =
        encoding->out->count + coming_bytes / MAX(encoding->tokenizer->longest_spelling_bytes, 1);
    if (encoding->token_limit == 0 || least_tokens <= 2 * (size_t)encoding->token_limit + 4096) return true;
    if (encoding->passed_limit) *encoding->passed_limit = true;
    return error_set(encoding->err, ERROR_INVALID, "over %zu tokens, but the limit is %u", least_tokens,
                     encoding->token_limit);
}

static bool encode_word(void *context, struct span word)
{
    struct encoding *encoding = context;
    return check_limit(encoding, word.size) &&
           bpe_encode(&encoding->tokenizer->bpe, word, &encoding->scratch, encoding->out, encoding->err);
}

static bool encode_words(struct encoding *encoding, struct marked text)
{
    return word_splitter_run(&encoding->splitter, marked_span(text), encoding->at_start);
}

/* Encodes the tokens of `set`, and leaves the text between them to `encode_between`. */
static bool encode_around(struct encoding *encoding, const struct added_set *set, struct marked text,
                          bool (*encode_between)(struct encoding *, struct marked))
{
    struct added_search search = {.set = set,
                                  .text = text,
                                  .parse_special = encoding->parse_special,
                                  .control_tokens = encoding->control_tokens};
    for (;;) {
        struct marked before;
        const struct added_token *token = added_search_next(&search, &before);
        if (!check_limit(encoding, 0) || !encode_between(encoding, before)) return false;
        if (!token) return true;
        id_list_push(encoding->out, token->id);
        encoding->at_start = false;
    }
}

static bool encode_normalized(struct encoding *encoding, struct marked text)
{
    if (!normalizer_apply(&encoding->normalizing, &text)) return false;
    if (encoding->normalizing.lost_start) encoding->at_start = false;
    return encode_around(encoding, &encoding->tokenizer->added.normalized, text, encode_words);
}

bool tokenizer_encode_marked(const struct tokenizer *tokenizer, struct marked text,
                             struct encode_options options, struct id_list *out, struct error *err)
{
    struct pattern_matcher *matcher = pattern_matcher_create(text.size);
    struct encoding encoding = {
        .tokenizer = tokenizer,
        .parse_special = options.parse_special_tokens,
        .control_tokens = options.control_tokens,
        .at_start = true,
        .token_limit = options.token_limit,
        .passed_limit = options.passed_limit,
        .normalizing = {.normalizer = &tokenizer->normalizer, .matcher = matcher, .err = err},
        .splitter = {.pre_tokenizer = &tokenizer->pre_tokenizer,
                     .matcher = matcher,
                     .take_word = encode_word,
                     .context = &encoding,
                     .err = err},
        .out = out,
        .err = err,
    };
    const struct post_processor *around = &tokenizer->post_processor;
    if (options.add_special_tokens) id_list_append(out, around->before.ids, around->before.count);
    const bool ok = encode_around(&encoding, &tokenizer->added.raw, text, encode_normalized);
    if (options.add_special_tokens) id_list_append(out, around->after.ids, around->after.count);
    marked_free(&encoding.normalizing.storage);
    word_splitter_free(&encoding.splitter);
    bpe_scratch_free(&encoding.scratch);
    return ok;
}

bool tokenizer_encode(const struct tokenizer *tokenizer, struct span text, struct encode_options options,
                      struct id_list *out, struct error *err)
{
    return tokenizer_encode_marked(tokenizer, unmarked(text), options, out, err);
}

void tokenizer_decode(const struct tokenizer *tokenizer, const uint32_t *ids, size_t count, bool skip_special,
                      struct buffer *out)
{
    struct decoding decoding = {.decoder = &tokenizer->decoder};
    for (size_t i = 0; i < count; i++) {
        const struct token *token = find_token(tokenizer, ids[i]);
        /* The library skips by spelling, and so misses a special token that was respelled. */
        const bool is_skipped =
            skip_special && tokenizer_is_special(tokenizer, ids[i]) && !token->added->respelled;
        if (token && !is_skipped) decoding_add(&decoding, token->spelling);
    }
    decoding_finish(&decoding, out);
}

struct span tokenizer_piece(const struct tokenizer *tokenizer, uint32_t id)
{
    const struct token *token = find_token(tokenizer, id);
    return token ? token->piece : span_of("");
}

bool tokenizer_is_special(const struct tokenizer *tokenizer, uint32_t id)
{
    const struct token *token = find_token(tokenizer, id);
    return token && token->added && token->added->special;
}

bool tokenizer_is_added(const struct tokenizer *tokenizer, uint32_t id)
{
    const struct token *token = find_token(tokenizer, id);
    return token && token->added;
}

uint32_t tokenizer_size(const struct tokenizer *tokenizer)
{
    return tokenizer->added.id_end;
}

bool tokenizer_eos_id(const struct tokenizer *tokenizer, uint32_t *id)
{
    *id = tokenizer->origin.eos_id;
    return tokenizer->origin.names_eos;
}

const char *tokenizer_warning(const struct tokenizer *tokenizer, size_t index)
{
    return index < tokenizer->origin.warning_count ? tokenizer->origin.warnings[index].message : NULL;
}

const uint8_t *tokenizer_digest(const struct tokenizer *tokenizer)
{
    return tokenizer->digest;
}
