#include "router/http/experts_json.h"

#include <sodium.h>

#include "common/check.h"

enum {
    GROUP_BYTES = 3,
    GROUP_CHARACTERS = 4,
    /* NumPy pads a header to a multiple of 64. This one is whole groups too, so the ids can be spelled first.
     */
    HEADER_BYTES = 64 * GROUP_BYTES,
};

static uint32_t id_bytes(const struct sparsity *sparsity)
{
    return sparsity->experts <= UINT8_MAX + 1 ? 1 : 2;
}

uint64_t experts_json_bytes(const struct sparsity *sparsity, uint64_t positions)
{
    return positions * sparsity->all_layers * sparsity->top_k * id_bytes(sparsity) / GROUP_BYTES *
           GROUP_CHARACTERS;
}

static void append_base64(struct buffer *out, struct span bytes)
{
    const size_t room = sodium_base64_encoded_len(bytes.size, sodium_base64_VARIANT_ORIGINAL);
    sodium_bin2base64(buffer_extend(out, room), room, (const uint8_t *)bytes.data, bytes.size,
                      sodium_base64_VARIANT_ORIGINAL);
    buffer_truncate(out, out->size - 1); /* Its NUL. */
}

void experts_json_follow(struct experts_json *json, const struct experts_json *lead)
{
    if (json->follows) return;
    *json = *lead;
    json->text = (struct rope){0};
    json->follows = true;
}

static void append_position(struct buffer *bytes, const struct sparsity *sparsity, const uint16_t *experts)
{
    const size_t width = id_bytes(sparsity), layer_bytes = sparsity->top_k * width;
    for (uint32_t layer = 0; layer < sparsity->all_layers; layer++) {
        uint8_t *out = memset(buffer_extend(bytes, layer_bytes), 0, layer_bytes);
        if (!sparsity_has_layer(sparsity, layer)) continue;
        for (size_t at = 0; at < layer_bytes; at += width, experts++) {
            out[at] = (uint8_t)*experts;
            if (width > 1) out[at + 1] = (uint8_t)(*experts >> 8);
        }
    }
}

void experts_json_add(struct experts_json *json, const struct sparsity *sparsity, const struct chunk *chunk)
{
    struct buffer bytes = {0};
    buffer_append(&bytes, (struct span){json->spare, json->spare_count});
    for (size_t i = 0; i < chunk->token_count; i++) {
        if (!chunk->tokens[i].experts) continue;
        append_position(&bytes, sparsity, chunk->tokens[i].experts);
        json->positions++;
        const size_t whole = bytes.size - bytes.size % GROUP_BYTES;
        append_base64(rope_tail(&json->text), (struct span){bytes.data, whole});
        buffer_drop_front(&bytes, whole);
    }
    json->spare_count = (uint8_t)bytes.size;
    memcpy(json->spare, bytes.data, bytes.size);
    buffer_free(&bytes);
}

/* Version 1.0 of the format: a magic string, the size of the rest, and a Python dict on a padded line. */
static void write_header(const struct sparsity *sparsity, uint32_t positions, struct buffer *out)
{
    enum { PREFIX_BYTES = 10 };
    static const uint8_t prefix[PREFIX_BYTES] = {
        0x93, 'N', 'U', 'M', 'P', 'Y', 1, 0, HEADER_BYTES - PREFIX_BYTES, 0};
    struct buffer header = {0};
    buffer_append(&header, (struct span){(const char *)prefix, sizeof prefix});
    buffer_printf(&header, "{'descr': '%s', 'fortran_order': False, 'shape': (%u, %u, %u), }",
                  id_bytes(sparsity) == 1 ? "|u1" : "<u2", positions, sparsity->all_layers, sparsity->top_k);
    buffer_printf(&header, "%*c", (int)(HEADER_BYTES - header.size), '\n');
    CHECK(header.size == HEADER_BYTES);
    append_base64(out, buffer_span(&header));
    buffer_free(&header);
}

/* Ends the string. */
static void write_ids(struct experts_json *json, struct rope *lead, struct rope *out)
{
    rope_move(out, lead);
    rope_move(out, &json->text);
    append_base64(rope_tail(out), (struct span){json->spare, json->spare_count});
    buffer_append_byte(rope_tail(out), '"');
}

void experts_json_write(struct experts_json *json, struct rope *lead, const struct sparsity *sparsity,
                        struct rope *out)
{
    buffer_append_byte(rope_tail(out), '"');
    write_header(sparsity, json->positions, rope_tail(out));
    write_ids(json, lead, out);
    experts_json_free(json);
}

void experts_json_write_bare(struct experts_json *json, struct rope *lead, const struct sparsity *sparsity,
                             uint32_t start, struct rope *out)
{
    /* Its client finds the string by the bytes before it, so `data` comes first. */
    buffer_append_string(rope_tail(out), "{\"data\":\"");
    write_ids(json, lead, out);
    buffer_printf(rope_tail(out), ",\"shape\":[%u,%u,%u],\"start\":%u,\"dtype\":\"uint%u\"}", json->positions,
                  sparsity->all_layers, sparsity->top_k, start, 8 * id_bytes(sparsity));
    experts_json_free(json);
}

void experts_json_free(struct experts_json *json)
{
    rope_free(&json->text);
    *json = (struct experts_json){0};
}
