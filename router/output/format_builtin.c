/* The files of formats/, and which of them a chat template calls for. */
#include "common/check.h"
#include "common/numbers.h"
#include "router/output/format_parts.h"

struct builtin {
    const char *name;
    const unsigned char *json;
    size_t size;
};

/* Defines `builtins`, in the order in which they are tried, and `builtin_names`. */
#include "builtin_formats.inc"

const char *output_format_names(void)
{
    return builtin_names;
}

static struct json_object *read_builtin(const struct builtin *builtin)
{
    struct error err;
    struct json_object *definition =
        json_parse_object((struct span){(const char *)builtin->json, builtin->size}, &err);
    CHECK(definition);
    return definition;
}

struct json_object *builtin_format_named(const char *wanted, const char **name)
{
    for (size_t i = 0; i < COUNT_OF(builtins); i++) {
        if (strcmp(builtins[i].name, wanted) != 0) continue;
        *name = builtins[i].name;
        return read_builtin(&builtins[i]);
    }
    return NULL;
}

static bool mentions_all(const struct chat_template *chat, const struct json_object *texts)
{
    for (size_t i = 0; i < json_object_array_length(texts); i++)
        if (!chat_template_spells(chat, json_span(json_object_array_get_idx(texts, i)))) return false;
    return true;
}

static bool is_recognised(const struct json_object *definition, const struct chat_template *chat)
{
    const struct json_object *signs = json_member(definition, "recognised_by");
    for (size_t i = 0; i < json_object_array_length(signs); i++)
        if (mentions_all(chat, json_object_array_get_idx(signs, i))) return true;
    return false;
}

struct json_object *builtin_format_of(const struct chat_template *chat, const char **name)
{
    for (size_t i = 0; i < COUNT_OF(builtins); i++) {
        struct json_object *definition = read_builtin(&builtins[i]);
        if (is_recognised(definition, chat)) {
            *name = builtins[i].name;
            return definition;
        }
        json_object_put(definition);
    }
    return NULL;
}
