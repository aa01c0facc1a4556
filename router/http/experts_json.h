/* Spells routed experts as vLLM does: the base64 of a NumPy file of shape [positions, all layers, top_k],
 * with zeros for a dense layer. The ids are spelled as they come, and the file's header last of all. */
#pragma once

#include "common/sparsity.h"
#include "router/http/rope.h"
#include "router/request/chunk.h"

/* A zeroed one is empty. */
struct experts_json {
    struct rope text;
    uint32_t positions;
    char spare[2]; /* The last bytes, until base64 has a whole group of three. */
    uint8_t spare_count;
    bool follows;
};

/* Makes an empty one go on from `lead`, which is complete. That one's text is not copied. Later calls do
 * nothing. */
void experts_json_follow(struct experts_json *json, const struct experts_json *lead);

/* Adds those of the chunk's tokens that have any. */
void experts_json_add(struct experts_json *json, const struct sparsity *sparsity, const struct chunk *chunk);

/* Appends the JSON string, and empties both sources. `lead` is the text of what it follows, if anything. */
void experts_json_write(struct experts_json *json, struct rope *lead, const struct sparsity *sparsity,
                        struct rope *out);

/* The same in prime-rl's form: an object with the base64 of the ids alone, their shape and type, and `start`,
 * the first one's position. */
void experts_json_write_bare(struct experts_json *json, struct rope *lead, const struct sparsity *sparsity,
                             uint32_t start, struct rope *out);

/* Leaves it empty. */
void experts_json_free(struct experts_json *json);

/* What this many positions are spelled in, at least. */
uint64_t experts_json_bytes(const struct sparsity *sparsity, uint64_t positions);
