#include "router/text/sentencepiece.h"

#include "common/file.h"
#include "common/message.h"
#include "common/utf8.h"
#include "lockstep/sentencepiece/v1/outline.pb-c.h"
#include "router/text/merges.h"
#include "router/text/tokenizer_folder.h"

enum { MAX_FILE_BYTES = 16 << 20, MAX_PIECE_BYTES = 1024 };

typedef Lockstep__Sentencepiece__V1__Model Model;
typedef Lockstep__Sentencepiece__V1__Piece Piece;

static bool check_model(const Model *source, struct error *err)
{
    if (!source || source->n_pieces == 0 || !source->training)
        return error_set(err, ERROR_INVALID, "cut short, or not a SentencePiece model");
    if (source->training->algorithm != LOCKSTEP__SENTENCEPIECE__V1__TRAINING__ALGORITHM__ALGORITHM_BPE)
        return error_set(err, ERROR_UNSUPPORTED, "of SentencePiece's models, only BPE is supported");
    for (size_t id = 0; id < source->n_pieces; id++) {
        const struct span spelling = message_span(source->pieces[id]->spelling);
        if (spelling.size == 0 || spelling.size > MAX_PIECE_BYTES || !utf8_valid(spelling))
            return error_set(err, ERROR_INVALID, "piece %zu must be 1 to %d bytes of UTF-8", id,
                             MAX_PIECE_BYTES);
    }
    return true;
}

/* By way of text, since a piece may hold NUL. */
static struct json_object *list_ids(const Model *source, struct error *err)
{
    struct buffer text = {0};
    for (size_t id = 0; id < source->n_pieces; id++) {
        buffer_append_byte(&text, id ? ',' : '{');
        json_write_string(&text, message_span(source->pieces[id]->spelling));
        buffer_printf(&text, ":%zu", id);
    }
    buffer_append_byte(&text, '}');
    struct json_object *ids = tokenizer_file_parse(buffer_span(&text), err);
    buffer_free(&text);
    return ids;
}

/* The file lists no merges. Any two pieces that spell a third are one, ranked by the third's id. */
static struct json_object *list_merges(const struct vocabulary *vocabulary)
{
    struct json_object *merges = new_array();
    for (uint32_t id = 0; id < vocabulary->size && json_object_array_length(merges) <= MAX_MERGES; id++) {
        const struct span whole = vocabulary->spellings[id];
        for (size_t cut = 1; cut < whole.size; cut++) {
            const struct span left = {whole.data, cut}, right = span_from(whole, cut);
            if (vocabulary_find(vocabulary, left) == NO_TOKEN ||
                vocabulary_find(vocabulary, right) == NO_TOKEN)
                continue;
            struct json_object *pair = new_array();
            append_item(pair, new_string(left));
            append_item(pair, new_string(right));
            append_item(merges, pair);
        }
    }
    return merges;
}

static void list_markers(const Model *source, struct json_object *markers)
{
    for (size_t id = 0; id < source->n_pieces; id++) {
        const Piece *piece = source->pieces[id];
        const bool is_control = piece->kind == LOCKSTEP__SENTENCEPIECE__V1__PIECE__KIND__KIND_CONTROL;
        if (!is_control && piece->kind != LOCKSTEP__SENTENCEPIECE__V1__PIECE__KIND__KIND_USER_DEFINED)
            continue;
        struct json_object *token = new_object();
        set_member(token, "content", new_string(message_span(piece->spelling)));
        set_member(token, "special", json_object_new_boolean(is_control));
        set_member(token, "normalized", json_object_new_boolean(false));
        append_item(markers, token);
    }
}

static bool convert(const Model *source, struct json_object *model, struct arena *arena, struct error *err)
{
    struct json_object *ids = list_ids(source, err);
    if (!ids) return false;
    set_member(model, "vocab", ids);
    struct loading loading = {.arena = arena, .err = err};
    crypto_generichash_init(&loading.digest, NULL, 0, crypto_generichash_BYTES);
    struct vocabulary vocabulary = {0};
    const bool ok = vocabulary_load(&vocabulary, ids, &loading) &&
                    (vocabulary.token_count == source->n_pieces ||
                     error_set(err, ERROR_INVALID, "two pieces have the same spelling"));
    if (ok) set_member(model, "merges", list_merges(&vocabulary));
    return ok;
}

static bool parse(struct span bytes, struct json_object *model, struct json_object *markers,
                  struct error *err)
{
    if (!file_check_not_lfs_pointer(bytes, err)) return false;
    struct arena arena = {0};
    const Model *source = message_unpack(&lockstep__sentencepiece__v1__model__descriptor, bytes, &arena, err);
    const bool ok = check_model(source, err) && convert(source, model, &arena, err);
    if (ok) list_markers(source, markers);
    arena_free(&arena);
    return ok;
}

bool sentencepiece_read(const char *path, struct json_object *model, struct json_object *markers,
                        struct error *err)
{
    struct buffer bytes = {0};
    const bool ok = file_read(path, MAX_FILE_BYTES, &bytes, err) &&
                    (parse(buffer_span(&bytes), model, markers, err) || error_prefix(err, "%s", path));
    buffer_free(&bytes);
    return ok;
}
