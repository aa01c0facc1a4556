#include "router/text/pipeline.h"

#include "router/text/decoder.h"
#include "router/text/normalizer.h"
#include "router/text/pre_tokenizer.h"

static const char *const part_names[PIPELINE_PARTS] = {"normalizer", "pre_tokenizer", "decoder",
                                                       "byte_fallback or ignore_merges"};

static bool digest_part(enum pipeline_part part, const struct json_object *file, struct loading *loading)
{
    struct json_object *section = json_member(file, part == PART_MODEL_OPTIONS ? "model" : part_names[part]);
    struct normalizer normalizer = {0};
    struct pre_tokenizer pre_tokenizer = {0};
    struct decoder decoder = {0};
    bool ok;
    switch (part) {
    case PART_NORMALIZER: ok = normalizer_load(&normalizer, section, loading); break;
    case PART_PRE_TOKENIZER: ok = pre_tokenizer_load(&pre_tokenizer, section, loading); break;
    case PART_DECODER: ok = decoder_load(&decoder, section, loading); break;
    default:
        ok = load_flag(loading, section, "byte_fallback", &(bool){false}) &&
             load_flag(loading, section, "ignore_merges", &(bool){false});
    }
    normalizer_free(&normalizer);
    pre_tokenizer_free(&pre_tokenizer);
    return ok;
}

struct pipeline pipeline_of(const struct json_object *file)
{
    struct pipeline pipeline = {0};
    struct arena arena = {0};
    struct error ignored;
    for (enum pipeline_part part = 0; part < PIPELINE_PARTS; part++) {
        struct loading loading = {.arena = &arena, .err = &ignored};
        crypto_generichash_init(&loading.digest, NULL, 0, sizeof pipeline.digests[part]);
        if (digest_part(part, file, &loading))
            crypto_generichash_final(&loading.digest, pipeline.digests[part], sizeof pipeline.digests[part]);
    }
    arena_free(&arena);
    return pipeline;
}

const char *pipeline_difference(const struct pipeline *a, const struct pipeline *b)
{
    for (enum pipeline_part part = 0; part < PIPELINE_PARTS; part++)
        if (memcmp(a->digests[part], b->digests[part], sizeof a->digests[part]) != 0) return part_names[part];
    return NULL;
}
