/* The number type that each tensor of a model is served in, and a short text for all of them.
 *
 * The text is "bf16", "f16" or "f32" if all have that type. Otherwise it is the embedding's type, a colon,
 * and a letter for each tensor in the order of loading: b, h or f. That order depends on the model alone. */
#pragma once

#include "common/buffer.h"
#include "common/error.h"
#include "kernels/backend.h"

/* A zeroed one leaves every tensor in its stored type. */
struct served_types {
    bool given;
    enum number_type usual; /* The embedding's, if `given`. */
    struct span wanted;     /* Letters. */
    struct buffer taken;    /* A letter for each tensor so far. */
};

/* `text` must outlive the result. NULL or empty, it gives no types. */
bool served_types_parse(struct served_types *types, const char *text, struct error *err);
void served_types_free(struct served_types *types);

/* The type of the next tensor. */
enum number_type served_types_take(struct served_types *types, enum number_type stored, bool always_f32);

/* The text for those that have been taken. The caller frees it. */
char *served_types_spell(const struct served_types *types, enum number_type embedding);
