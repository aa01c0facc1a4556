/* Helpers for protobuf-c messages, whose strings are bytes here (see cmake/AdaptProto.cmake). */
#pragma once

#include <protobuf-c/protobuf-c.h>

#include "common/arena.h"
#include "common/error.h"

/* The message lives in `arena`. Its memory has a limit. */
void *message_unpack(const ProtobufCMessageDescriptor *type, struct span bytes, struct arena *arena,
                     struct error *err);

/* A message with default values, in `arena`. */
void *message_create(const ProtobufCMessageDescriptor *type, struct arena *arena);

/* Sets a field that the schema calls optional. The case of its oneof is its number. */
#define SET_OPTIONAL(message, field, value) \
    ((message)->field = (value),            \
     (message)->field##_presence_case =     \
         protobuf_c_message_descriptor_get_field_by_name((message)->base.descriptor, #field)->id)

/* Fields by their paths, such as "sampling.top_p". */
bool message_has_path(const ProtobufCMessageDescriptor *type, const char *path);

/* A field of the message itself, or NULL if it is optional and not set. */
const void *message_find(const ProtobufCMessage *message, const char *path);

struct message_place {
    void *value;
    size_t *count; /* Of a repeated field. */
};

/* Where to write a field, which counts as set from now on. Makes the messages on the way, in `arena`. */
struct message_place message_reach(ProtobufCMessage *message, const char *path, struct arena *arena);

static inline struct span message_span(ProtobufCBinaryData field)
{
    return (struct span){field.len ? (const char *)field.data : "", field.len};
}

/* Borrows the bytes. protobuf-c does not write through the pointer when it packs. */
static inline ProtobufCBinaryData message_bytes(struct span span)
{
    return (ProtobufCBinaryData){.len = span.size, .data = (uint8_t *)span.data};
}
