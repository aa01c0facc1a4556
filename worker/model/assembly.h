/* The host's half of loading: finds the tensors of a weight mapping, and gathers pieces of its matrix from
 * them, as numbers or as the records of a coding. The loader keeps any failure. */
#pragma once

#include "worker/model/loader.h"

/* A mapping whose tensors have been found: in a stack, those of one expert. A vector is a matrix with one
 * input. */
struct assembly {
    struct weight_mapping mapping;
    const char *suffix;
    struct matrix_shape shape; /* Plain or coded. */
    struct tensor tensors[MAX_PARTS];
    struct coded_weights codes[MAX_PARTS]; /* In place of a tensor, where they have a handle. */
};

static inline uint32_t stack_height(const struct weight_mapping *mapping)
{
    return mapping->experts ? mapping->experts : 1;
}

enum agreement { ALL_PLAIN, ALL_CODED_ALIKE, CODED_UNALIKE };

/* Whether the modules of all parts and experts can share a coding, which it then gives, and each expert's an
 * order. It takes no plain tensor from the source. */
enum agreement mapping_agreement(struct loader *loader, const struct weight_mapping *mapping,
                                 struct coding *coding);

/* Fills in the shape. Modules that are coded unalike become floats. */
bool assembly_find_shape(struct loader *loader, struct assembly *assembly);

bool assembly_find_expert(struct loader *loader, struct assembly *assembly, uint32_t expert);

/* The expert's order of inputs, for a reordered coding. */
void assembly_read_order(struct loader *loader, const struct assembly *assembly, uint32_t *order);

/* Writes matrix_output_bytes for each of the piece's outputs. */
void assembly_read(struct loader *loader, const struct assembly *assembly, struct share piece, char *to);

/* A small piece stays in a cache between reading, hashing and packing. A large one is for where each
 * piece has a price: a wait for the device, or a read for each input of a transposed tensor. */
enum { SMALL_PIECE_BYTES = 1 << 20, LARGE_PIECE_BYTES = 8 << 20 };

/* A multiple of MATRIX_FILL_UNIT. */
uint32_t outputs_in(size_t piece_bytes, const struct matrix_shape *shape);

/* The size of piece that suits the reading of the expert at hand. */
size_t assembly_piece_bytes(const struct assembly *assembly);

/* Writes a record's weights in the inputs' own order. `order` counts only if the coding is reordered. */
void dequantize_record(const uint8_t *record, const struct coding *coding, uint32_t inputs,
                       const uint32_t *order, float *to);
