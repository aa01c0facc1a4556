/* A batch on its way through the layers, and the steps that all blocks are made of. A block reads `input`
 * and writes its output, with the columns of every rank. It never touches the residual stream. */
#pragma once

#include "worker/model/kv_cache.h"
#include "worker/model/layers/builder.h"

/* What every pass has. */
struct stream_columns {
    struct columns residual, output; /* Floats. */
    struct columns normed;           /* Operands. */
};

struct flow {
    struct device *device;
    enum precision precision;
    const struct kv_cache *cache;
    const struct stream_columns *stream;
    float residual_factor;
    const struct adapters *adapters;

    /* Device memory, for at most `capacity` rows. */
    char *workspace;
    void *parts;              /* For gathering. */
    uint32_t *routed_experts; /* See struct decoder. */
    uint32_t capacity;

    const struct batch *batch;
    const uint32_t *adapter_places; /* Device memory, for each row of the batch. NULL if none has one. */
    /* Those of the batch that are still computed. The residual stream has all; a block's activations begin
     * with the first of these. */
    struct share rows;
    const void *input;   /* Operands. */
    bool output_is_owed; /* It has yet to be added to the residual stream. */
};

void *flow_memory(const struct flow *flow, const struct columns *columns);
/* The first column that this rank computes. */
void *flow_own_memory(const struct flow *flow, const struct columns *columns);
/* Of activations that have all rows of the batch, the first that is still computed. */
void *flow_first_row(const struct flow *flow, const struct columns *columns);

/* Brings in the columns of the other ranks. */
void flow_gather(const struct flow *flow, const struct columns *columns);

/* epilogue(in * weights^T + bias + what each row's adapter adds). For a stack it has a row for each pick. */
struct product {
    const void *in;
    enum epilogue epilogue;
    const struct picks *picks; /* NULL unless the weights are a stack. */
    bool in_by_pick;           /* As in grouped_matmul_args. */
};

/* Into this rank's columns of `out`, from that one of them on. */
void flow_multiply(const struct flow *flow, const struct linear *linear, struct product product,
                   const struct columns *out, uint32_t first_column);
/* This rank's columns of `out` = epilogue(in * weights^T + bias), and then the others'. */
void flow_project(const struct flow *flow, const struct linear *linear, const void *in,
                  enum epilogue epilogue, const struct columns *out);
/* The table's entry for each row's token, plus that of `positions` if it is not NULL. */
void flow_look_up(const struct flow *flow, const struct matrix *table, const struct matrix *positions,
                  const struct columns *out);
/* a = kind(a, b), where `b` has the same columns, or the one or none that the kind takes. */
void flow_update(const struct flow *flow, const struct columns *a, enum pointwise_kind kind,
                 const struct columns *b, float factor);

/* The norm of rows without gaps, with nowhere to go yet. */
struct norm_args norm_of(const struct norm *norm, const float *in, uint32_t rows);
void flow_norm_in_place(const struct flow *flow, const struct norm *norm, float *rows, uint32_t stride,
                        uint32_t count);

/* ---- The residual stream */

/* input = norm(residual) */
void normalise(struct flow *flow, const struct norm *norm);
/* residual += norm(output). The sum is left to the next `normalise`, which reads those rows anyway. */
void add_to_residual(struct flow *flow, const struct norm *norm);
/* Makes that sum now. Returns the residual stream from the first row that is still computed. */
float *flow_settle(struct flow *flow);
/* residual *= *scalar, which is device memory. */
void flow_scale_residual(struct flow *flow, const float *scalar);
