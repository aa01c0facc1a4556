/* What a model's folder says about chats, read from the files in which transformers looks for it. */
#pragma once

#include "common/json.h"

/* A model may have a second template, for requests that bring tools. */
enum chat_purpose { CHAT_DEFAULT, CHAT_TOOL_USE, CHAT_PURPOSES };

struct chat_files {
    struct buffer sources[CHAT_PURPOSES]; /* Valid UTF-8; empty if there is none. */
    const char *file_names[CHAT_PURPOSES];
    struct json_object
        *special_tokens; /* The spellings that a template sees, under names such as "bos_token". */
    struct json_object
        *written_tokens; /* Those in the files: with a stale map's, without a class's defaults. */
    struct json_object *control_tokens; /* NULL, or the list chat_control_tokens. */
};

/* Every file is optional. Call chat_files_free even if this fails. */
bool chat_files_read(struct chat_files *files, const char *folder, struct error *err);
void chat_files_free(struct chat_files *files);
