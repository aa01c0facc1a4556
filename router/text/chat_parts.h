/* What the files of a chat template share. */
#pragma once

#include "router/jinja/jinja.h"
#include "router/text/chat.h"
#include "router/text/chat_files.h"

/* How a template wants a message that has calls or reasoning. */
struct call_style {
    bool null_content;   /* None, where there is no text. */
    bool text_arguments; /* As JSON text. */
    bool reads_thinking; /* It may look for the reasoning under that name. */
};

struct chat_template {
    const struct tokenizer *tokenizer;
    struct chat_files files;
    struct jinja_template *compiled[CHAT_PURPOSES];
    struct error why_not[CHAT_PURPOSES]; /* Where `compiled` is NULL. */
    struct buffer identity;
    bool *control_tokens; /* For each id of the tokenizer. */
    struct call_style call_style;
};

bool chat_purpose_usable(const struct chat_template *chat, enum chat_purpose purpose, struct error *why_not);

/* Appends the text of the whole conversation, whatever its prefix. */
bool chat_render(const struct chat_template *chat, const struct conversation *conversation,
                 struct marked_buffer *text, struct error *err);

/* Sets `call_style`, by trying what shows a call. */
void chat_learn_call_style(struct chat_template *chat);
