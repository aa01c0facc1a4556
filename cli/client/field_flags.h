/* The flags that set a request's fields, made from common/request_fields.h. */
#pragma once

#include "cli/client/api.h"
#include "cli/command.h"
#include "common/request_fields.h"

/* One for each row of the table of fields. */
union field_value {
    float number;
    uint32_t count;
    int64_t integer;
    bool on;
    struct flag_texts texts;
};

/* Writes at most `room` rows, and returns their number. */
size_t field_flags_list(struct flag *rows, size_t room);

/* Refuses flags whose effect would not be shown. */
bool field_flags_check(const struct invocation *invocation, struct error *err);

/* Sets the fields whose flags were given. The request, to generate or to score, has its prompt. */
void field_flags_apply(const struct invocation *invocation, ProtobufCMessage *request, struct arena *arena);
