/* Finds the tensors of a quantised module, and checks their types and shapes. It reads none of them. */
#pragma once

#include "worker/model/catalog.h"
#include "worker/model/quantization.h"
#include "worker/model/tensors.h"

/* A tensor with a row for each output, or for each few. */
struct stored_grid {
    const struct catalog_item *item; /* NULL if the module lacks it. */
    const char *suffix;              /* Of its name, after the module's. */
    uint32_t rows, columns, element_bytes;
    uint32_t row_outputs;  /* So many outputs share a row. */
    uint32_t first_output; /* The module's, if the tensor serves both halves of a fused expert. */
    bool transposed;       /* It is stored as [columns, rows]. */
};

enum module_tensor { MODULE_CODES, MODULE_SCALES, MODULE_ZEROS, MODULE_GROUPS, MODULE_SHAPE, MODULE_TENSORS };

struct quantized_module {
    struct quantized_form form; /* Its group_inputs is neither 0 nor longer than it need be. */
    uint32_t outputs, inputs;
    enum scale_type scale_type;
    struct stored_grid tensors[MODULE_TENSORS]; /* MODULE_GROUPS is g_idx: the group of each input. */
};

struct module_search {
    const struct catalog *catalog;
    const char *prefix; /* See catalog_find. */
    const struct quantization *quantization;
};

/* The tensor of codes, of any packing, or NULL if the module is plain or absent. */
const struct catalog_item *module_codes(const struct module_search *search, const char *module);

/* Plain or quantised. */
bool module_exists(const struct module_search *search, const char *module);

/* For a module that has codes. Errors begin with a file's path. */
bool module_find(const struct module_search *search, const struct module_request *request,
                 struct quantized_module *module, struct error *err);

/* For one that has none: refuses scales beside plain weights. */
bool module_check_plain(const struct module_search *search, const char *module, struct error *err);

/* All that gives the bytes of one of its tensors their meaning, for the fingerprint. The caller frees it. */
char *module_label(const struct quantized_module *module, const char *name, const struct stored_grid *grid);

/* Sets an error that names one of the module's tensors, and returns false. */
__attribute__((format(printf, 3, 4))) bool grid_refuse(const struct stored_grid *grid, struct error *err,
                                                       const char *format, ...);
