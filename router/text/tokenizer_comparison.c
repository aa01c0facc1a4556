/* Compares two tokenizers by what they mean, since each tool that saves one writes it in its own way. */
#include "common/numbers.h"
#include "router/text/tokenizer_parts.h"

/* As the file spells it, before any normalizer. */
static struct span content_of(const struct token *token)
{
    return !token ? span_of("") : token->added ? token->added->content : token->spelling;
}

static bool report_ids(uint32_t id, struct span ours, struct span theirs, struct error *err)
{
    return error_set(err, ERROR_INVALID, "id %u is \"%.*s\" in one and \"%.*s\" in the other", id,
                     SPAN_EXCERPT(ours), SPAN_EXCERPT(theirs));
}

bool tokenizer_agrees_with(const struct tokenizer *tokenizer, const struct tokenizer *other,
                           struct error *err)
{
    for (uint32_t id = 0; id < tokenizer_size(tokenizer); id++) {
        const struct token *ours = find_token(tokenizer, id), *theirs = find_token(other, id);
        if (!ours || !theirs || span_equal(ours->piece, theirs->piece)) continue;
        if (ours->added && theirs->added && span_equal(content_of(ours), content_of(theirs))) continue;
        return report_ids(id, ours->piece, theirs->piece, err) || error_prefix(err, "the tokenizers differ");
    }
    return true;
}

/* `normalized` counts only where the normalizer changes the token. */
static bool is_added_alike(const struct added_token *a, const struct added_token *b)
{
    if (!a || !b) return a == b;
    return a->special == b->special && a->single_word == b->single_word && a->strips_left == b->strips_left &&
           a->strips_right == b->strips_right && span_equal(a->spelling, b->spelling);
}

static bool compare_tokens(const struct tokenizer *a, const struct tokenizer *b, struct error *err)
{
    for (uint32_t id = 0; id < MAX(tokenizer_size(a), tokenizer_size(b)); id++) {
        const struct token *ours = find_token(a, id), *theirs = find_token(b, id);
        if (!ours && !theirs) continue;
        if (!ours || !theirs)
            return error_set(err, ERROR_INVALID, "vocabulary: only one has id %u, \"%.*s\"", id,
                             SPAN_EXCERPT(content_of(ours ? ours : theirs)));
        if (!span_equal(content_of(ours), content_of(theirs)))
            return report_ids(id, content_of(ours), content_of(theirs), err) ||
                   error_prefix(err, "vocabulary");
        if (!is_added_alike(ours->added, theirs->added))
            return error_set(err, ERROR_INVALID,
                             "added tokens: \"%.*s\" is not added with the same flags in both",
                             SPAN_EXCERPT(content_of(ours)));
    }
    return true;
}

static bool compare_merges(const struct tokenizer *a, const struct tokenizer *b, struct error *err)
{
    struct id_list ours = {0}, theirs = {0};
    merges_list(&a->bpe.merges, &ours);
    merges_list(&b->bpe.merges, &theirs);
    size_t same = 0;
    while (same < MIN(ours.count, theirs.count) && ours.ids[same] == theirs.ids[same]) same++;
    const bool agree = same == MAX(ours.count, theirs.count);
    if (!agree)
        error_set(err, ERROR_INVALID, "merges: one has %zu and the other %zu, and only the first %zu agree",
                  ours.count / 2, theirs.count / 2, same / 2);
    id_list_free(&ours);
    id_list_free(&theirs);
    return agree;
}

static bool lists_equal(const struct id_list *a, const struct id_list *b)
{
    return a->count == b->count && (a->count == 0 || memcmp(a->ids, b->ids, a->count * sizeof *a->ids) == 0);
}

/* Whether `saved` has the steps that AutoTokenizer writes when it saves `original`. */
static bool is_saved_from(const struct tokenizer *saved, const struct tokenizer *original)
{
    return original->origin.has_class &&
           !pipeline_difference(&saved->pipeline, &original->origin.class_pipeline);
}

static const char *differing_step(const struct tokenizer *a, const struct tokenizer *b)
{
    if (!lists_equal(&a->post_processor.before, &b->post_processor.before) ||
        !lists_equal(&a->post_processor.after, &b->post_processor.after))
        return "post_processor";
    if (is_saved_from(a, b) || is_saved_from(b, a)) return NULL;
    if (a->bpe.unknown_id != b->bpe.unknown_id ||
        (a->bpe.unknown_id != NO_TOKEN && a->bpe.fuse_unknown != b->bpe.fuse_unknown))
        return "unk_token or fuse_unk";
    return pipeline_difference(&a->pipeline, &b->pipeline);
}

bool tokenizer_means_the_same(const struct tokenizer *tokenizer, const struct tokenizer *other,
                              struct error *err)
{
    if (!compare_tokens(tokenizer, other, err) || !compare_merges(tokenizer, other, err)) return false;
    const char *step = differing_step(tokenizer, other);
    return !step || error_set(err, ERROR_INVALID, "%s: not the same in both", step);
}
