/* The kernels behind the reference's table. */
#pragma once

#include "kernels/backend.h"

/* What the reference's `struct matrix` pointers point to. */
struct plain_matrix {
    struct matrix_shape shape;
    float *weights;  /* [outputs, inputs], for each expert of a stack. */
    uint32_t *order; /* [inputs] for each expert, or NULL: the input that each weight multiplies. */
};

/* A block holds operands of [TOKENS_PER_BLOCK, 2, heads.keys, heads.size]: keys, then values. */
size_t reference_kv_block_bytes(struct backend *backend, struct head_shape heads, struct error *err);
/* A state holds [value_heads, value_size, key_size]. */
size_t reference_delta_state_floats(struct backend *backend, struct delta_shape shape, struct error *err);

void reference_embed(struct backend *backend, const struct embed_args *args);
void reference_norm(struct backend *backend, const struct norm_args *args);
void reference_matmul(struct backend *backend, const struct matmul_args *args);
void reference_pointwise(struct backend *backend, const struct pointwise_args *args);
void reference_route(struct backend *backend, const struct route_args *args);
void reference_grouped_matmul(struct backend *backend, const struct grouped_matmul_args *args);
void reference_combine(struct backend *backend, const struct combine_args *args);
void reference_lora(struct backend *backend, const struct lora_args *args);
void reference_store_kv(struct backend *backend, const struct store_kv_args *args);
void reference_attention(struct backend *backend, const struct attention_args *args);
void reference_convolve(struct backend *backend, const struct convolve_args *args);
void reference_delta_rule(struct backend *backend, const struct delta_rule_args *args);
void reference_sample(struct backend *backend, const struct sample_args *args);
void reference_accept(struct backend *backend, const struct accept_args *args);
void reference_update(struct backend *backend, const struct update_args *args);
void reference_copy(struct backend *backend, const struct copy_args *copies, uint32_t count);
void reference_move(struct backend *backend, const struct move_args *args);

static inline uint32_t *slot_tokens(const struct sequence_tables *tables, uint32_t slot)
{
    return tables->tokens + (size_t)slot * tables->token_stride;
}
