/* Spells a SentencePiece model as parts of a tokenizer.json, as LlamaTokenizer of transformers does. */
#pragma once

#include "common/json.h"

/* Sets "vocab" and "merges" in `model`. Appends the control and user-defined pieces to the list `markers`,
 * each as an added token. Errors begin with the path. */
bool sentencepiece_read(const char *path, struct json_object *model, struct json_object *markers,
                        struct error *err);
