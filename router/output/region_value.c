#include "router/output/region_value.h"

#include "common/utf8.h"
#include "router/output/transform.h"

void captures_add(struct datum_items *captures, const struct marker *marker, const struct regex_run *run,
                  struct span text, struct arena *arena)
{
    for (size_t i = 0; marker->pattern && regex_group_name(marker->pattern, i).size > 0; i++) {
        const struct span name = regex_group_name(marker->pattern, i);
        struct span captured;
        if (regex_group(marker->pattern, run, text, name, &captured))
            datum_items_push(captures, name, datum_string(text_without_marks(captured, arena)));
    }
}

static bool transform_each(const struct datum *transform, const struct datum *list,
                           const struct datum *captures, struct arena *arena, struct datum *out)
{
    struct datum_items items = {0};
    bool ok = list->kind == DATUM_LIST;
    for (size_t i = 0; ok && i < list->count; i++) {
        struct datum item = {0};
        ok = list->items[i].kind == DATUM_OBJECT &&
             transform_apply(transform, &list->items[i], captures, arena, &item);
        datum_items_push(&items, span_of(""), item);
    }
    *out = datum_list(&items, arena);
    return ok;
}

bool region_value(const struct field *field, struct span text, const struct datum *captures,
                  struct arena *arena, struct datum *out)
{
    if (!reader_read(field->reader, text, arena, out)) return false;
    if (!field->transform) return true;
    const struct datum content = *out;
    if (field->transforms_each) return transform_each(field->transform, &content, captures, arena, out);
    struct datum_items members = {0};
    datum_items_push(&members, span_of("content"), content);
    const struct datum scope = datum_object(&members, false, arena);
    return transform_apply(field->transform, &scope, captures, arena, out);
}

static bool add_call(const struct field *field, const struct datum *value,
                     const struct signatures *signatures, struct arena *arena, struct datum_items *calls)
{
    const struct datum *wrapped = datum_member(value, "function"), *function = wrapped ? wrapped : value;
    const struct datum *name = datum_member(function, "name"),
                       *arguments = datum_member(function, "arguments");
    if (!name || name->kind != DATUM_STRING || name->text.size == 0 || !utf8_valid(name->text)) return false;
    /* With any other member, the arguments may be there under another key. */
    if (function->count == 1 && signatures_have(signatures, name->text)) {
        datum_items_push(calls, name->text, datum_object(&(struct datum_items){0}, false, arena));
        return true;
    }
    if (!arguments || arguments->kind != DATUM_OBJECT) return false;
    const bool model_gave_types = field->reader->choosing_group.size > 0;
    datum_items_push(calls, name->text,
                     model_gave_types ? *arguments
                                      : signatures_cast(signatures, name->text, arguments,
                                                        reader_is_typed(field->reader), arena));
    return true;
}

bool region_calls(const struct field *field, const struct datum *value, const struct signatures *signatures,
                  struct arena *arena, struct datum_items *calls)
{
    if (value->kind != DATUM_LIST) return add_call(field, value, signatures, arena, calls);
    for (size_t i = 0; i < value->count; i++)
        if (!region_calls(field, &value->items[i], signatures, arena, calls)) return false;
    return value->count > 0;
}
