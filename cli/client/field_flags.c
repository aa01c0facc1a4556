#include "cli/client/field_flags.h"

#include "cli/client/options.h"
#include "common/check.h"

enum { MAX_FLAG_NAME_BYTES = 32 };

static const char *flag_name(const struct request_field *field)
{
    static char names[MAX_REQUEST_FIELDS][MAX_FLAG_NAME_BYTES];
    char *name = names[field - request_fields];
    snprintf(name, MAX_FLAG_NAME_BYTES, "%s", field->name);
    for (char *at = name; (at = strchr(at, '_'));) *at = '-';
    return name;
}

static struct flag flag_of(const struct request_field *field)
{
    static const struct flag forms[] = {
        [FIELD_NUMBER] = {.type = FLAG_NUMBER, .value_name = "X"},
        [FIELD_COUNT] = {.type = FLAG_COUNT, .value_name = "N", .most = UINT32_MAX},
        [FIELD_INTEGER] = {.type = FLAG_I64, .value_name = "N"},
        [FIELD_SWITCH] = {.type = FLAG_SWITCH},
        [FIELD_TEXTS] = {.type = FLAG_TEXTS, .value_name = "TEXT"},
    };
    struct flag flag = forms[field->type];
    flag.name = flag_name(field);
    flag.help = field->help;
    flag.offset = offsetof(struct client_options, generate.fields) +
                  (size_t)(field - request_fields) * sizeof(union field_value);
    flag.audience = request_field_is_of_chat(field) ? FOR_CHAT : FOR_GENERATE | FOR_CHAT;
    if (field->score_has_flag) flag.audience |= FOR_SCORE;
    return flag;
}

size_t field_flags_list(struct flag *rows, size_t room)
{
    size_t count = 0;
    for (const struct request_field *field = request_fields; field->name; field++) {
        if (!field->help) continue;
        CHECK(count < room);
        rows[count++] = flag_of(field);
    }
    return count;
}

static void set_texts(struct message_place place, const struct flag_texts *texts, struct arena *arena)
{
    ProtobufCBinaryData *items = ARENA_ARRAY(arena, ProtobufCBinaryData, texts->count);
    for (uint32_t i = 0; i < texts->count; i++) items[i] = message_bytes(span_of(texts->items[i]));
    *(ProtobufCBinaryData **)place.value = items;
    *place.count = texts->count;
}

bool field_flags_check(const struct invocation *invocation, struct error *err)
{
    const struct client_options *options = invocation->options;
    if (client_flag_given(invocation, "return-routed-experts"))
        return options->json || error_set(err, ERROR_INVALID, "--return-routed-experts: needs --json");
    return !client_flag_given(invocation, "routed-experts-prompt-start") ||
           error_set(err, ERROR_INVALID, "--routed-experts-prompt-start: needs --return-routed-experts");
}

void field_flags_apply(const struct invocation *invocation, ProtobufCMessage *request, struct arena *arena)
{
    const struct client_options *options = invocation->options;
    for (const struct request_field *field = request_fields; field->name; field++) {
        if (!field->help || !client_flag_given(invocation, flag_name(field))) continue;
        const union field_value *value = &options->generate.fields[field - request_fields];
        const struct message_place place = message_reach(request, field->path, arena);
        switch (field->type) {
        case FIELD_NUMBER: *(float *)place.value = value->number; break;
        case FIELD_COUNT: *(uint32_t *)place.value = value->count; break;
        case FIELD_INTEGER: *(int64_t *)place.value = value->integer; break;
        case FIELD_SWITCH: *(protobuf_c_boolean *)place.value = value->on; break;
        case FIELD_TEXTS: set_texts(place, &value->texts, arena); break;
        default: UNREACHABLE();
        }
    }
}
