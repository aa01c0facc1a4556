/* The values of the keyword "format". Each term admits only what its RFC, jsonschema and Pydantic all accept.
 */
#pragma once

#include "router/grammar/schema/term.h"

enum format_support {
    FORMAT_UNKNOWN, /* No draft of JSON Schema defines it, so it is an annotation. */
    FORMAT_ENFORCED,
    FORMAT_REFUSED,
};

enum format_support string_format_support(struct span name);

/* For one that is enforced. The term may still admit texts longer than `max_length`. */
struct term *string_format_term(struct terms *terms, struct span name, uint32_t max_length);
