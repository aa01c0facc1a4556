/* A folder's weights as a source of tensors, which are cast and then hashed as they are read. Those of
 * a quantised module are never cast. */
#pragma once

#include "worker/model/spec.h"
#include "worker/model/tensors.h"

struct checkpoint;

struct weights_hash {
    uint64_t low, high;
};

struct checkpoint_options {
    uint32_t rank, ranks; /* Each tensor is hashed, whole, by one rank. With 0 ranks, none is. */
    const char
        *types; /* What to cast to, as served_types.h spells it, or NULL. Must outlive the checkpoint. */
    bool counts_rounding;
    bool bf16_matrices; /* The device will round them to that, which counts too. */
};

/* As transformers does, it unties the head of `spec` if the files hold one that is not the embedding. */
struct checkpoint *checkpoint_open(const char *folder, struct model_spec *spec,
                                   struct checkpoint_options options, struct error *err);
/* For an EAGLE head, which is neither hashed nor cast, and may call its layer `midlayer`. */
struct checkpoint *checkpoint_open_head(const char *folder, struct error *err);
/* Gives a head its scheme, which is known only once its config.json has been read. */
void checkpoint_set_quantization(struct checkpoint *checkpoint, const struct quantization *quantization);
void checkpoint_close(struct checkpoint *checkpoint);

struct tensor_source *checkpoint_source(struct checkpoint *checkpoint);

bool checkpoint_has(const struct checkpoint *checkpoint, const char *name);
/* Plain or quantised. */
bool checkpoint_has_matrix(const struct checkpoint *checkpoint, const char *module);
bool checkpoint_has_codes(const struct checkpoint *checkpoint, const char *module);

/* Reads a vector of exactly `count` integers. */
bool checkpoint_read_integers(struct checkpoint *checkpoint, const char *name, uint32_t count, int64_t *to,
                              struct error *err);

/* The size of a served weight, as the embedding has it. */
size_t checkpoint_number_bytes(const struct checkpoint *checkpoint);

/* The types of the tensors that have been found, for checkpoint_options.types. The caller frees it. */
char *checkpoint_served_types(const struct checkpoint *checkpoint);

/* This rank's part of the hash of the tensors that have been found, as Hello defines it. Refuses the others
 * unless they are harmless, or has rank 0 warn of them if the spec tolerates them. */
bool checkpoint_hash(struct checkpoint *checkpoint, struct weights_hash *hash, struct error *err);

/* Of all tensors as they are stored, for a drafter. It is not the hash that Hello defines. */
bool checkpoint_hash_stored(struct checkpoint *checkpoint, struct weights_hash *hash, struct error *err);

/* After checkpoint_hash: this rank's part of the count of values that rounding changed. The sum over ranks
 * does not depend on their number. */
uint64_t checkpoint_rounded_values(const struct checkpoint *checkpoint);

/* Call it after all reading. Fails if a file has been written to since it was opened. Otherwise the stamp
 * stands for the files, and for their sizes and times. */
bool checkpoint_stamp(const struct checkpoint *checkpoint, uint64_t *stamp, struct error *err);

/* The same stamp without the files of partial uploads. */
uint64_t checkpoint_base_stamp(const struct checkpoint *checkpoint);

/* Refuses a partial upload that lies over other files than those of this stamp. */
bool checkpoint_check_base(const struct checkpoint *checkpoint, uint64_t base_stamp, struct error *err);
