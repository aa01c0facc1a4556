/* Turns the instructions and the input items of a response into the messages of a chat. */
#pragma once

#include "common/json.h"

/* A zeroed one is empty. */
struct input {
    struct json_object *given;    /* The member of the body. */
    struct json_object *messages; /* A list. */
    struct id_list first_items;   /* For each message, where it begins in `given`. */
    bool has_instructions;        /* They are the first message. */
};

/* The caller frees it, after a failure too. */
bool input_read(struct input *input, struct json_object *body, struct error *err);
void input_free(struct input *input);

/* Appends the path in the body of what a chat calls `messages[message]` and then `rest`. */
void input_write_path(const struct input *input, size_t message, const char *rest, struct buffer *out);
