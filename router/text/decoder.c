/* Each step takes tokens from the one before, and hands tokens on. ByteLevel and Fuse hand on just one,
 * the whole text, at the end. */
#include "router/text/decoder.h"

#include <ctype.h>
#include <stdlib.h>

#include "common/utf8.h"
#include "router/text/byte_alphabet.h"
#include "router/text/normalizer.h"

static bool load_spaces(struct decoder_step *step, const struct json_object *json, struct loading *loading)
{
    struct metaspace spaces;
    if (!load_metaspace(loading, json, &spaces)) return false;
    step->replacement = (struct replacement){spaces.symbol, span_of(" ")};
    step->bare_first_token = spaces.prepend != PREPEND_NEVER;
    return true;
}

static bool load_strip(struct decoder_step *step, const struct json_object *json, struct loading *loading)
{
    if (!load_text(loading, json, "content", &step->stripped) ||
        !json_get_u32(json, "start", &step->start_count, loading->err) ||
        !json_get_u32(json, "stop", &step->stop_count, loading->err))
        return error_prefix(loading->err, "Strip");
    digest_number(loading, (uint64_t)step->stop_count << 32 | step->start_count);
    return true;
}

static bool load_step(struct decoder_step *step, const struct json_object *json, struct loading *loading)
{
    step->kind = step_is(json, "ByteLevel")      ? DECODE_BYTE_LEVEL
                 : step_is(json, "ByteFallback") ? DECODE_BYTE_FALLBACK
                 : step_is(json, "Fuse")         ? DECODE_FUSE
                 : step_is(json, "Strip")        ? DECODE_STRIP
                                                 : DECODE_REPLACE;
    if (step->kind == DECODE_STRIP) return load_strip(step, json, loading);
    if (step->kind != DECODE_REPLACE) return true;
    if (step_is(json, "Replace")) return load_replacement(loading, json, &step->replacement);
    if (step_is(json, "Metaspace")) return load_spaces(step, json, loading);
    return refuse_step(loading, json, "ByteLevel, ByteFallback, Fuse, Metaspace, Replace and Strip");
}

bool decoder_load(struct decoder *decoder, struct json_object *section, struct loading *loading)
{
    struct step_list list;
    if (!load_steps(loading, section, "decoders", &list)) return false;
    if (!section) return error_set(loading->err, ERROR_UNSUPPORTED, "missing, so tokens have no bytes");
    size_t growth = 1;
    for (size_t i = 0; i < list.count; i++) {
        struct decoder_step *step = &decoder->steps[decoder->step_count++];
        if (!load_step(step, list.steps[i], loading)) return false;
        if (step->kind == DECODE_REPLACE && !limit_growth(loading, step->replacement, &growth)) return false;
    }
    return true;
}

static bool spells_byte(struct span text)
{
    return text.size == strlen("<0x00>") && span_starts_with(text, span_of("<0x")) &&
           isxdigit((uint8_t)text.data[3]) && isxdigit((uint8_t)text.data[4]) && text.data[5] == '>';
}

static struct span strip(const struct decoder_step *step, struct span text)
{
    const struct span part = step->stripped;
    for (uint32_t i = 0; i < step->start_count && part.size && span_starts_with(text, part); i++)
        text = span_from(text, part.size);
    for (uint32_t i = 0; i < step->stop_count && part.size && text.size >= part.size; i++) {
        if (!span_equal(span_from(text, text.size - part.size), part)) break;
        text.size -= part.size;
    }
    return text;
}

/* Appends what the step makes of one token, apart from its neighbours. */
static void rewrite(const struct decoder_step *step, struct span token, bool is_first, struct buffer *out)
{
    if (step->kind == DECODE_REPLACE) {
        struct replacement replacement = step->replacement;
        if (is_first && step->bare_first_token) replacement.to = span_of("");
        struct marked_buffer extended = {.text = *out};
        replacement_apply(replacement, unmarked(token), &extended);
        *out = extended.text;
    } else if (step->kind == DECODE_BYTE_FALLBACK && spells_byte(token)) {
        buffer_append_byte(out, (char)strtoul(token.data + 3, NULL, 16));
    } else if (step->kind != DECODE_BYTE_LEVEL || !byte_alphabet_decode(out, token)) {
        buffer_append(out, step->kind == DECODE_STRIP ? strip(step, token) : token);
    }
}

static bool fuses(const struct decoder_step *step)
{
    return step->kind == DECODE_BYTE_LEVEL || step->kind == DECODE_FUSE;
}

void decoder_append_piece(const struct decoder *decoder, struct span spelling, struct buffer *out)
{
    struct buffer piece = {0};
    bool is_fused = false; /* From then on, the steps see the whole text as their first token. */
    for (const struct decoder_step *step = decoder->steps; step < decoder->steps + decoder->step_count;
         step++) {
        if (is_fused && (step->kind == DECODE_STRIP || step->kind == DECODE_BYTE_FALLBACK)) continue;
        struct buffer next = {0};
        rewrite(step, spelling, is_fused, &next);
        buffer_free(&piece);
        piece = next;
        spelling = buffer_span(&piece);
        is_fused |= fuses(step);
    }
    buffer_append(out, spelling);
    buffer_free(&piece);
}

static void feed(struct decoding *decoding, size_t at, struct span token);

static void hand_on(struct decoding *decoding, size_t at)
{
    struct buffer *held = &decoding->stages[at].held;
    feed(decoding, at + 1, buffer_span(held));
    buffer_truncate(held, 0);
}

/* One bad byte spoils its whole run, as in the tokenizers library. */
static void end_fallback_run(struct decoding *decoding, size_t at)
{
    struct buffer *run = &decoding->stages[at].held;
    if (run->size > 0 && utf8_valid(buffer_span(run))) hand_on(decoding, at);
    for (size_t i = 0; i < run->size; i++) feed(decoding, at + 1, span_of("\uFFFD"));
    buffer_truncate(run, 0);
}

static void feed(struct decoding *decoding, size_t at, struct span token)
{
    if (at == decoding->decoder->step_count) {
        buffer_append(&decoding->bytes, token);
        return;
    }
    const struct decoder_step *step = &decoding->decoder->steps[at];
    struct decoding_stage *stage = &decoding->stages[at];
    const bool is_byte = step->kind == DECODE_BYTE_FALLBACK && spells_byte(token);
    if (step->kind == DECODE_BYTE_FALLBACK && !is_byte) end_fallback_run(decoding, at);
    rewrite(step, token, stage->token_count++ == 0, &stage->held);
    if (!is_byte && !fuses(step)) hand_on(decoding, at);
}

void decoding_add(struct decoding *decoding, struct span spelling)
{
    feed(decoding, 0, spelling);
}

void decoding_finish(struct decoding *decoding, struct buffer *out)
{
    for (size_t at = 0; at < decoding->decoder->step_count; at++) {
        const struct decoder_step *step = &decoding->decoder->steps[at];
        struct buffer *held = &decoding->stages[at].held, whole = {0};
        if (step->kind == DECODE_BYTE_FALLBACK) end_fallback_run(decoding, at);
        utf8_repair(&whole, buffer_span(held), false);
        buffer_free(held);
        if (fuses(step)) feed(decoding, at + 1, buffer_span(&whole));
        buffer_free(&whole);
    }
    buffer_append(out, buffer_span(&decoding->bytes));
    buffer_free(&decoding->bytes);
}
