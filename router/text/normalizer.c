#include "router/text/normalizer.h"

#include "common/numbers.h"
#include "common/utf8.h"
#include "router/text/unicode.h"

static bool find_form(const struct json_object *json, struct normal_form *form)
{
    form->composes = step_is(json, "NFC") || step_is(json, "NFKC");
    form->compatible = step_is(json, "NFKC") || step_is(json, "NFKD");
    return form->composes || form->compatible || step_is(json, "NFD");
}

static bool load_replace(struct normalizer_step *step, const struct json_object *json,
                         struct loading *loading)
{
    struct json_object *regex = json_member(json_member(json, "pattern"), "Regex");
    if (!regex) return load_replacement(loading, json, &step->replacement);
    digest_text(loading, span_of("")); /* No String is empty, so this sets a Regex apart. */
    digest_text(loading, json_span(regex));
    step->pattern = pattern_compile(json_span(regex), false, loading->err);
    return (step->pattern && load_text(loading, json, "content", &step->replacement.to)) ||
           error_prefix(loading->err, "Replace");
}

static bool load_step(struct normalizer_step *step, const struct json_object *json, struct loading *loading)
{
    step->kind = step_is(json, "Prepend")     ? NORMALIZE_PREPEND
                 : step_is(json, "Replace")   ? NORMALIZE_REPLACE
                 : step_is(json, "Lowercase") ? NORMALIZE_LOWER
                 : step_is(json, "Strip")     ? NORMALIZE_STRIP
                                              : NORMALIZE_FORM;
    switch (step->kind) {
    case NORMALIZE_PREPEND: return load_text(loading, json, "prepend", &step->prefix);
    case NORMALIZE_REPLACE: return load_replace(step, json, loading);
    case NORMALIZE_LOWER: return true;
    case NORMALIZE_STRIP:
        return load_flag(loading, json, "strip_left", &step->strips_left) &&
               load_flag(loading, json, "strip_right", &step->strips_right);
    default:
        return find_form(json, &step->form) ||
               refuse_step(loading, json, "NFC, NFD, NFKC, NFKD, Lowercase, Strip, Prepend and Replace");
    }
}

bool normalizer_load(struct normalizer *normalizer, struct json_object *section, struct loading *loading)
{
    struct step_list list;
    if (!load_steps(loading, section, "normalizers", &list)) return false;
    size_t growth = 1, compatible_steps = 0;
    for (size_t i = 0; i < list.count; i++) {
        struct normalizer_step *step = &normalizer->steps[normalizer->step_count++];
        if (!load_step(step, list.steps[i], loading)) return false;
        if (step->kind == NORMALIZE_REPLACE && !limit_growth(loading, step->replacement, &growth))
            return false;
        compatible_steps += step->form.compatible;
    }
    /* Each can make a text 11 times as long, and a Replace between two can let it do so again. */
    return compatible_steps <= 1 ||
           error_set(loading->err, ERROR_UNSUPPORTED, "a second NFKC or NFKD is not supported");
}

void normalizer_free(struct normalizer *normalizer)
{
    for (size_t i = 0; i < normalizer->step_count; i++) pattern_destroy(normalizer->steps[i].pattern);
}

void replacement_apply(struct replacement replacement, struct marked text, struct marked_buffer *out)
{
    size_t at = 0;
    for (size_t found; (found = marked_find(text, replacement.from, at)) != SIZE_MAX;) {
        marked_append(out, marked_slice(text, at, found));
        at = found + replacement.from.size;
        marked_append_as(out, replacement.to, marked_anywhere(marked_slice(text, found, at)));
    }
    marked_append(out, marked_slice(text, at, text.size));
}

static size_t character_bytes(struct marked text, size_t at)
{
    size_t size = 1;
    if (at < text.size) utf8_decode(span_from(marked_span(text), at), &size);
    return size;
}

static bool replace_matches(struct normalizing *run, const struct normalizer_step *step, struct marked text,
                            struct marked_buffer *out)
{
    size_t copied = 0;
    for (size_t from = 0; text.size > 0 && from <= text.size;) {
        struct match match;
        if (!pattern_find(step->pattern, run->matcher, marked_span(text), from, &match, run->err))
            return false;
        if (match.start == SIZE_MAX) break;
        from = match.end + (match.start == match.end ? character_bytes(text, match.end) : 0);
        if (match.end == copied && copied > 0) continue; /* An empty match cannot touch the one before. */
        /* The library counts what replaces a match as the match's last character. */
        if (match.start == 0)
            run->lost_start |= match.end > (step->replacement.to.size ? character_bytes(text, 0) : 0);
        marked_append(out, marked_slice(text, copied, match.start));
        marked_append_as(out, step->replacement.to,
                         marked_anywhere(marked_slice(text, match.start, match.end)));
        copied = match.end;
    }
    marked_append(out, marked_slice(text, copied, text.size));
    return true;
}

static void append_lowered(struct marked text, struct marked_buffer *out)
{
    enum { DOTTED_CAPITAL_I = 0x130, DOT_ABOVE = 0x307 };
    for (size_t at = 0, size; at < text.size; at += size) {
        const int32_t character = utf8_decode(span_from(marked_span(text), at), &size);
        const bool is_marked = marked_anywhere(marked_slice(text, at, at + size));
        marked_append_character(out, (uint32_t)unicode_to_lower(character), is_marked);
        if (character == DOTTED_CAPITAL_I) marked_append_character(out, DOT_ABOVE, is_marked);
    }
}

static struct marked strip(struct normalizing *run, const struct normalizer_step *step, struct marked text)
{
    size_t first = text.size, end = 0; /* Of all that is not white space. */
    for (size_t at = 0, size; at < text.size; at += size) {
        if (unicode_is_space(utf8_decode(span_from(marked_span(text), at), &size))) continue;
        first = MIN(first, at);
        end = at + size;
    }
    if (!step->strips_left) first = 0;
    run->lost_start |= first > 0;
    return marked_slice(text, first, step->strips_right ? MAX(first, end) : text.size);
}

static bool apply_step(struct normalizing *run, const struct normalizer_step *step, struct marked text,
                       struct marked_buffer *out)
{
    if (step->pattern) return replace_matches(run, step, text, out);
    switch (step->kind) {
    case NORMALIZE_FORM: normal_form_append(out, text, step->form); break;
    case NORMALIZE_REPLACE: replacement_apply(step->replacement, text, out); break;
    case NORMALIZE_LOWER: append_lowered(text, out); break;
    case NORMALIZE_STRIP: marked_append(out, strip(run, step, text)); break;
    case NORMALIZE_PREPEND:
        if (text.size > 0) marked_append(out, unmarked(step->prefix));
        marked_append(out, text);
        break;
    }
    return true;
}

bool normalizer_apply(struct normalizing *run, struct marked *text)
{
    bool ok = true;
    run->lost_start = false;
    for (size_t i = 0; ok && i < run->normalizer->step_count; i++) {
        struct marked_buffer result = {0};
        ok = apply_step(run, &run->normalizer->steps[i], *text, &result);
        marked_free(&run->storage);
        run->storage = result;
        *text = marked_view(&run->storage);
    }
    return ok;
}
