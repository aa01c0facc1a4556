/* The input is a client's text, which the byte-level tokenizer and the chat template of model/ encode. */
#include <stdlib.h>
#include <utf8proc.h>

#include "common/utf8.h"
#include "router/text/chat.h"
#include "router/text/unicode.h"
#include "tests/fuzz/fuzz.h"

static const struct tokenizer *tokenizer;
static const struct chat_template *chat;

static size_t count_special(const struct id_list *ids)
{
    size_t count = 0;
    for (size_t i = 0; i < ids->count; i++) count += tokenizer_is_special(tokenizer, ids->ids[i]);
    return count;
}

/* The tokenizers library, and so Lockstep, leaves alone the characters that its tables lack. And utf8proc,
 * given a whole text, drops U+11A7 after a Hangul syllable. */
static bool utf8proc_may_differ(struct span text)
{
    if (memmem(text.data, text.size, "\u11a7", strlen("\u11a7"))) return true;
    for (size_t at = 0, size; at < text.size; at += size)
        if (unicode_is_newer_than_nfc(utf8_decode(span_from(text, at), &size))) return true;
    return false;
}

/* Lockstep composes a text piece by piece. Here utf8proc gets all of it at once. */
static void check_round_trip(struct span text)
{
    struct id_list ids = {0};
    struct buffer decoded = {0};
    struct error err;
    CHECK(tokenizer_encode(tokenizer, text, (struct encode_options){0}, &ids, &err));
    CHECK(count_special(&ids) == 0);
    tokenizer_decode(tokenizer, ids.ids, ids.count, false, &decoded);
    uint8_t *composed = NULL;
    const utf8proc_ssize_t size = utf8proc_map((const uint8_t *)text.data, (utf8proc_ssize_t)text.size,
                                               &composed, UTF8PROC_STABLE | UTF8PROC_COMPOSE);
    CHECK(size >= 0);
    CHECK(span_equal(buffer_span(&decoded), (struct span){(const char *)composed, (size_t)size}) ||
          utf8proc_may_differ(text));
    free(composed);
    buffer_free(&decoded);
    id_list_free(&ids);
}

/* The template joins the messages of one role, so a token's spelling can arrive in two halves. */
static void check_no_turn_is_forged(struct span first, struct span second)
{
    const struct chat_message messages[] = {{.role = span_of("user"), .content = first},
                                            {.role = span_of("user"), .content = second}};
    struct id_list ids = {0};
    struct error err;
    CHECK(chat_template_encode(chat, &(struct conversation){.messages = messages, .message_count = 2}, &ids,
                               &err));
    CHECK(count_special(&ids) == 2);
    id_list_free(&ids);
}

/* Any ids decode to valid UTF-8, and to their own bytes if those are valid. */
static void check_decoding(struct span bytes)
{
    struct id_list ids = {0};
    struct buffer decoded = {0};
    for (size_t i = 0; i < bytes.size; i++)
        id_list_push(&ids, (uint8_t)bytes.data[i]); /* A byte is its own id. */
    tokenizer_decode(tokenizer, ids.ids, ids.count, true, &decoded);
    CHECK(utf8_valid(buffer_span(&decoded)) && span_equal(buffer_span(&decoded), bytes) == utf8_valid(bytes));
    buffer_free(&decoded);
    id_list_free(&ids);
}

void fuzz_one(struct span input)
{
    if (!chat) {
        struct error err;
        tokenizer = tokenizer_load(MODEL_FOLDER, &err);
        chat = tokenizer ? chat_template_load(MODEL_FOLDER, tokenizer, &err) : NULL;
        CHECK(chat != NULL);
    }
    check_decoding(input);
    struct buffer text = {0};
    utf8_repair(&text, input, false);
    struct span rest = buffer_span(&text);
    const struct span first = fuzz_take_part(&rest);
    check_round_trip(first);
    check_no_turn_is_forged(first, rest);
    buffer_free(&text);
}
