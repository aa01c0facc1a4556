#include "router/output/transcript.h"

#include <stdlib.h>

#include "common/utf8.h"
#include "router/jinja/strings.h"

enum { MARK_BYTES = sizeof TRANSCRIPT_MARK - 1 };

static int compare_spellings(const void *first, const void *second)
{
    const struct span *a = first, *b = second;
    return a->size != b->size ? (a->size > b->size) - (a->size < b->size) : memcmp(a->data, b->data, a->size);
}

void control_tokens_list(struct control_tokens *controls, const struct tokenizer *tokenizer,
                         const struct chat_template *chat, struct arena *arena)
{
    *controls = (struct control_tokens){.tokenizer = tokenizer, .chat = chat};
    size_t most = 0;
    for (uint32_t id = 0; id < tokenizer_size(tokenizer); id++) most += chat_template_is_control(chat, id);
    controls->spellings = ARENA_ARRAY(arena, struct span, most);
    controls->sizes = ARENA_ARRAY(arena, size_t, most);
    for (uint32_t id = 0; id < tokenizer_size(tokenizer); id++) {
        const struct span spelling = tokenizer_piece(tokenizer, id);
        if (!chat_template_is_control(chat, id) || !utf8_valid(spelling) || utf8_length(spelling) < 2)
            continue;
        controls->spellings[controls->count++] = spelling;
        controls->first_bytes[(uint8_t)spelling.data[0]] = true;
        controls->last_bytes[(uint8_t)spelling.data[spelling.size - 1]] = true;
    }
    qsort(controls->spellings, controls->count, sizeof *controls->spellings, compare_spellings);
    for (size_t i = 0; i < controls->count; i++)
        if (i == 0 || controls->spellings[i].size != controls->spellings[i - 1].size)
            controls->sizes[controls->size_count++] = controls->spellings[i].size;
}

static bool ends_with_spelling(const struct control_tokens *controls, struct span text)
{
    for (size_t i = 0; i < controls->size_count && controls->sizes[i] <= text.size; i++) {
        const struct span tail = span_from(text, text.size - controls->sizes[i]);
        if (controls->first_bytes[(uint8_t)tail.data[0]] &&
            bsearch(&tail, controls->spellings, controls->count, sizeof tail, compare_spellings))
            return true;
    }
    return false;
}

static size_t last_character_start(struct span text)
{
    size_t start = text.size - 1;
    while (start > 0 && byte_continues_character(text.data[start])) start--;
    return start;
}

static void mark_last_character(struct buffer *text)
{
    const size_t start = last_character_start(buffer_span(text)), size = text->size - start;
    buffer_extend(text, MARK_BYTES);
    memmove(text->data + start + MARK_BYTES, text->data + start, size);
    memcpy(text->data + start, TRANSCRIPT_MARK, MARK_BYTES);
}

static void note_source(struct transcript *transcript, enum byte_source source)
{
    const size_t size = transcript->text.size - transcript->sources.size;
    memset(buffer_extend(&transcript->sources, size), source, size);
}

void transcript_add_text(struct transcript *transcript, struct span text)
{
    size_t added = 0;
    for (size_t at = 0; at < text.size; at++) {
        if (!transcript->controls->last_bytes[(uint8_t)text.data[at]]) continue;
        buffer_append(&transcript->text, text_between(text, added, at + 1));
        added = at + 1;
        const struct span run = span_from(buffer_span(&transcript->text), transcript->last_control_end);
        if (ends_with_spelling(transcript->controls, run)) mark_last_character(&transcript->text);
    }
    buffer_append(&transcript->text, span_from(text, added));
    note_source(transcript, FROM_TEXT);
}

static void add_control_token(struct transcript *transcript, uint32_t id)
{
    const struct tokenizer *tokenizer = transcript->controls->tokenizer;
    utf8_repair(&transcript->text, tokenizer_piece(tokenizer, id), false);
    note_source(transcript, tokenizer_is_special(tokenizer, id) ? FROM_SPECIAL_TOKEN : FROM_CONTROL_TOKEN);
    transcript->last_control_end = transcript->text.size;
}

/* Takes the tokens up to the first control token, and returns their count. */
static size_t add_ordinary_tokens(struct transcript *transcript, const uint32_t *ids, size_t count)
{
    struct buffer bytes = {0}, text = {0};
    size_t taken = 0;
    for (; taken < count && !chat_template_is_control(transcript->controls->chat, ids[taken]); taken++)
        buffer_append(&bytes, tokenizer_piece(transcript->controls->tokenizer, ids[taken]));
    utf8_repair(&text, buffer_span(&bytes), false);
    transcript_add_text(transcript, buffer_span(&text));
    buffer_free(&bytes);
    buffer_free(&text);
    return taken;
}

void transcript_add_tokens(struct transcript *transcript, const uint32_t *ids, size_t count)
{
    for (size_t at = 0; at < count;) {
        if (chat_template_is_control(transcript->controls->chat, ids[at]))
            add_control_token(transcript, ids[at++]);
        else
            at += add_ordinary_tokens(transcript, ids + at, count - at);
    }
}

struct transcript transcript_copy(const struct transcript *transcript)
{
    struct transcript copy = {.controls = transcript->controls,
                              .last_control_end = transcript->last_control_end};
    buffer_append(&copy.text, buffer_span(&transcript->text));
    buffer_append(&copy.sources, buffer_span(&transcript->sources));
    return copy;
}

void transcript_free(struct transcript *transcript)
{
    buffer_free(&transcript->text);
    buffer_free(&transcript->sources);
    transcript->last_control_end = 0;
}

static size_t copy_without_marks(struct span text, char *out)
{
    size_t size = 0;
    for (size_t at = 0; at < text.size; at++) {
        if (text.data[at] == TRANSCRIPT_MARK[0] &&
            span_starts_with(span_from(text, at), span_of(TRANSCRIPT_MARK)))
            at += MARK_BYTES - 1;
        else
            out[size++] = text.data[at];
    }
    return size;
}

void transcript_write(const struct transcript *transcript, size_t start, size_t end, bool with_special_tokens,
                      struct buffer *out)
{
    const char *sources = transcript->sources.data;
    for (size_t run_end; start < end; start = run_end) {
        for (run_end = start + 1; run_end < end && sources[run_end] == sources[start];) run_end++;
        if (sources[start] == FROM_SPECIAL_TOKEN && !with_special_tokens) continue;
        const struct span run = text_between(buffer_span(&transcript->text), start, run_end);
        const size_t before = out->size;
        buffer_truncate(out, before + copy_without_marks(run, buffer_extend(out, run.size)));
    }
}

struct span text_without_marks(struct span text, struct arena *arena)
{
    if (text.size == 0 || !memmem(text.data, text.size, TRANSCRIPT_MARK, MARK_BYTES)) return text;
    char *copy = arena_allocate(arena, text.size, 1);
    return (struct span){copy, copy_without_marks(text, copy)};
}

static bool begins_with_space(struct span text, size_t *size)
{
    const int32_t character = utf8_decode(text, size);
    return character >= 0 && character_is_space(character);
}

struct span text_strip_left(struct span text)
{
    for (size_t size; text.size > 0 && begins_with_space(text, &size);)
        text = text_between(text, size, text.size);
    return text;
}

struct span text_strip_right(struct span text)
{
    for (size_t size; text.size > 0 && begins_with_space(span_from(text, last_character_start(text)), &size);)
        text.size -= size;
    return text;
}

struct span text_strip(struct span text)
{
    return text_strip_right(text_strip_left(text));
}
