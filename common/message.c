#include "common/message.h"

#include "common/cancel.h"
#include "common/check.h"

/* Two bytes on the wire can stand for a message of a hundred bytes, so unpacking has a limit of its own.
 * docs/api.md lists it. */
enum { MAX_UNPACKED_BYTES = 1 << 30 };

struct budget {
    struct arena *arena;
    size_t most_arena_bytes;
    bool exhausted;
};

static void *allocate(void *context, size_t bytes)
{
    struct budget *budget = context;
    budget->exhausted |= budget->arena->used_bytes + bytes > budget->most_arena_bytes;
    return budget->exhausted || work_is_cancelled() ? NULL : arena_allocate(budget->arena, bytes, 1);
}

static void keep(void *context, void *memory)
{
    (void)context;
    (void)memory;
}

void *message_unpack(const ProtobufCMessageDescriptor *type, struct span bytes, struct arena *arena,
                     struct error *err)
{
    struct budget budget = {.arena = arena, .most_arena_bytes = arena->used_bytes + MAX_UNPACKED_BYTES};
    ProtobufCAllocator allocator = {.alloc = allocate, .free = keep, .allocator_data = &budget};
    void *message = protobuf_c_message_unpack(type, &allocator, bytes.size, (const uint8_t *)bytes.data);
    if (message) return message;
    if (budget.exhausted)
        error_set(
            err, ERROR_INVALID,
            "message: has so many parts that it would take over %d MiB once unpacked; split the request",
            MAX_UNPACKED_BYTES >> 20);
    else if (check_not_cancelled(err))
        error_set(err, ERROR_INVALID, "message: not a valid %s", type->name);
    return NULL;
}

void *message_create(const ProtobufCMessageDescriptor *type, struct arena *arena)
{
    void *message = arena_allocate(arena, 1, type->sizeof_message);
    protobuf_c_message_init(type, message);
    return message;
}

/* ---- Fields by path */

/* Takes the first name off `*path`. */
static const ProtobufCFieldDescriptor *take_field(const ProtobufCMessageDescriptor *type, const char **path)
{
    const struct span name = {*path, strcspn(*path, ".")};
    *path += name.size + (name.data[name.size] == '.');
    for (unsigned i = 0; i < type->n_fields; i++)
        if (span_is(name, type->fields[i].name)) return &type->fields[i];
    return NULL;
}

bool message_has_path(const ProtobufCMessageDescriptor *type, const char *path)
{
    const ProtobufCFieldDescriptor *field = take_field(type, &path);
    return field && (!*path || message_has_path(field->descriptor, path));
}

const void *message_find(const ProtobufCMessage *message, const char *path)
{
    const ProtobufCFieldDescriptor *field = take_field(message->descriptor, &path);
    const char *start = (const char *)message;
    CHECK(field && !*path);
    const bool is_unset = field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF &&
                          *(const uint32_t *)(start + field->quantifier_offset) != field->id;
    return is_unset ? NULL : start + field->offset;
}

struct message_place message_reach(ProtobufCMessage *message, const char *path, struct arena *arena)
{
    const ProtobufCFieldDescriptor *field = take_field(message->descriptor, &path);
    CHECK(field != NULL);
    void *value = (char *)message + field->offset, *quantifier = (char *)message + field->quantifier_offset;
    if (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF) {
        CHECK(*(uint32_t *)quantifier == 0 || *(uint32_t *)quantifier == field->id);
        *(uint32_t *)quantifier = field->id;
    }
    if (!*path)
        return (struct message_place){value, field->label == PROTOBUF_C_LABEL_REPEATED ? quantifier : NULL};
    ProtobufCMessage **child = value;
    if (!*child) *child = message_create(field->descriptor, arena);
    return message_reach(*child, path, arena);
}
