/* The text in which markers are sought. A control token stands in it as its spelling. Where other tokens
 * spell one, a mark goes before the last character, so that no marker matches there and nothing has to be
 * held back. The mark is a surrogate, which no text holds. */
#pragma once

#include "common/arena.h"
#include "router/text/chat.h"

#define TRANSCRIPT_MARK "\xed\xbf\xbf"

/* It lives in an arena. */
struct control_tokens {
    const struct tokenizer *tokenizer;
    const struct chat_template *chat;
    struct span *spellings; /* By size, and then by bytes. */
    size_t *sizes;          /* Each once, rising. */
    size_t count, size_count;
    bool first_bytes[256], last_bytes[256];
};

void control_tokens_list(struct control_tokens *controls, const struct tokenizer *tokenizer,
                         const struct chat_template *chat, struct arena *arena);

enum byte_source { FROM_TEXT, FROM_CONTROL_TOKEN, FROM_SPECIAL_TOKEN };

/* Set `controls`, and zero the rest. */
struct transcript {
    const struct control_tokens *controls;
    struct buffer text;
    struct buffer sources; /* An enum byte_source for each byte. */
    size_t last_control_end;
};

/* `text` is valid UTF-8. */
void transcript_add_text(struct transcript *transcript, struct span text);

/* Tokens of any kind, with U+FFFD for invalid bytes. */
void transcript_add_tokens(struct transcript *transcript, const uint32_t *ids, size_t count);

/* The caller frees the result. */
struct transcript transcript_copy(const struct transcript *transcript);
void transcript_free(struct transcript *transcript);

/* Appends the bytes from `start` to `end` as the model wrote them. */
void transcript_write(const struct transcript *transcript, size_t start, size_t end, bool with_special_tokens,
                      struct buffer *out);

/* The same for any part of a transcript's text. The result may point into it. */
struct span text_without_marks(struct span text, struct arena *arena);

/* As Python's strip methods. */
struct span text_strip_left(struct span text);
struct span text_strip_right(struct span text);
struct span text_strip(struct span text);

static inline struct span text_between(struct span text, size_t start, size_t end)
{
    return (struct span){text.data + start, end - start};
}

static inline bool byte_continues_character(char byte)
{
    return ((uint8_t)byte & 0xc0) == 0x80;
}
