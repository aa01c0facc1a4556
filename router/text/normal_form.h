/* Unicode's normalization forms, in time near linear and with the marks of the text kept. */
#pragma once

#include "router/jinja/marked.h"

struct normal_form {
    bool composes;   /* NFC and NFKC. */
    bool compatible; /* NFKC and NFKD. */
};

void normal_form_append(struct marked_buffer *out, struct marked text, struct normal_form form);
