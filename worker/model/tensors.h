/* Where weights come from: a model's files, or a generator in a benchmark. */
#pragma once

#include "kernels/backend.h"

struct tensor_shape {
    uint32_t rows, columns; /* A vector has 0 columns. */
};

struct tensor {
    struct tensor_shape shape;
    uint32_t taps; /* If not 0, it is a vector that is stored as a convolution's [rows / taps, 1, taps]. */
    enum number_type type;
    void *handle; /* The source's own. */
};

struct module_request {
    const char *module; /* Without a suffix. */
    uint32_t outputs, inputs;
    bool transposed; /* Its plain weights would be [inputs, outputs]. */
};

/* The weights of a quantised module, however many tensors they are stored in. A zeroed one is none. */
struct coded_weights {
    struct coding coding; /* The least that holds them. */
    uint64_t order_hash;  /* Equal for equal orders of inputs. */
    bool transposed;      /* Any outputs take a read for each input, or each few. */
    const void *handle;   /* The source's own. */
};

struct records_args {
    void *to;
    size_t stride_bytes;
    uint32_t first, count;       /* Outputs: at least one. */
    const struct coding *coding; /* The weights' own, or one that also has zeros or an order. */
};

struct tensor_source {
    /* Fills the type and handle of a tensor whose shape is set. Fails if it is absent or has another shape.
     */
    bool (*find)(struct tensor_source *, const char *name, struct tensor *, struct error *);
    /* Copies bytes of the tensor, which is stored row by row, to the host. */
    bool (*read)(struct tensor_source *, const struct tensor *, size_t offset_bytes, size_t bytes, void *to,
                 struct error *);
    /* These three are NULL in a source that has only plain weights. The first leaves a plain module alone. */
    bool (*find_codes)(struct tensor_source *, const struct module_request *, struct coded_weights *,
                       struct error *);
    /* As backend_ops.matrix_reorder takes it, even if the inputs keep their own. */
    bool (*read_order)(struct tensor_source *, const struct coded_weights *, uint32_t *order, struct error *);
    bool (*read_records)(struct tensor_source *, const struct coded_weights *, const struct records_args *,
                         struct error *);
    /* The loader lists here, in order, what it has filled from this source. The device owns them. */
    struct destination *destinations, *last_destination;
};
