/* Classes of characters, as the tokenizers library sees them. */
#pragma once

#include "common/buffer.h"

bool unicode_is_space(int32_t character);
bool unicode_is_word(int32_t character);
int32_t unicode_to_lower(int32_t character);

/* Whether the library's normalization knows nothing of a character, and so leaves it where it is. */
bool unicode_is_newer_than_nfc(int32_t character);

/* Appends, as ranges for a PCRE2 class, the characters of a property such as "L" that PCRE2 may lack. */
void unicode_append_recent(struct buffer *out, struct span property);
