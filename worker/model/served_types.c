#include "worker/model/served_types.h"

#include "common/memory.h"
#include "common/numbers.h"

static const char *const words[] = {[NUMBER_F32] = "f32", [NUMBER_BF16] = "bf16", [NUMBER_F16] = "f16"};
static const char letters[] = {[NUMBER_F32] = 'f', [NUMBER_BF16] = 'b', [NUMBER_F16] = 'h', 0};

bool served_types_parse(struct served_types *types, const char *text, struct error *err)
{
    *types = (struct served_types){0};
    if (!text || !*text) return true;
    const struct span word = {text, strcspn(text, ":")};
    types->wanted = span_from(span_of(text), word.size + 1);
    for (size_t type = 0; type < COUNT_OF(words); type++) {
        if (!span_is(word, words[type])) continue;
        types->given = true;
        types->usual = (enum number_type)type;
    }
    return (types->given && strspn(types->wanted.data, letters) == types->wanted.size) ||
           error_set(err, ERROR_INVALID, "\"%.80s\" describes no number types", text);
}

void served_types_free(struct served_types *types)
{
    buffer_free(&types->taken);
}

enum number_type served_types_take(struct served_types *types, enum number_type stored, bool always_f32)
{
    enum number_type type = types->given ? types->usual : stored;
    if (types->taken.size < types->wanted.size)
        type = (enum number_type)(strchr(letters, types->wanted.data[types->taken.size]) - letters);
    if (always_f32) type = NUMBER_F32;
    buffer_append_byte(&types->taken, letters[type]);
    return type;
}

char *served_types_spell(const struct served_types *types, enum number_type embedding)
{
    const struct span taken = buffer_span(&types->taken);
    if (strspn(taken.data, (const char[]){letters[embedding], 0}) == taken.size)
        return string_format("%s", words[embedding]);
    return string_format("%s:%s", words[embedding], taken.data);
}
