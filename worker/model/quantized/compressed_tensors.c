/* compressed-tensors, as llm-compressor writes it. Each of its config_groups adds a form. */
#include "worker/model/quantized/scheme.h"

enum format { FORMAT_NAIVE, FORMAT_FLOAT, FORMAT_INT, FORMAT_PACK, FORMAT_MXFP4 };
static const char *const formats[] = {"naive-quantized", "float-quantized",      "int-quantized",
                                      "pack-quantized",  "mxfp4-pack-quantized", NULL};

static void read_code(struct config_reader *reader, enum format format, struct quantized_form *form)
{
    const bool is_float = read_choice(reader, "type", (const char *const[]){"int", "float", NULL}) == 1;
    const bool is_narrow = read_integer_code(reader, "num_bits", 8) == CODE_INT4;
    if (format == FORMAT_MXFP4 ? !is_float || !is_narrow : is_float && (is_narrow || format == FORMAT_PACK))
        REFUSE(reader, ERROR_UNSUPPORTED, "type: %s with num_bits %d is not supported in the format %s",
               is_float ? "float" : "int", is_narrow ? 4 : 8, formats[format]);
    if (format == FORMAT_MXFP4)
        *form = (struct quantized_form){PACKING_NIBBLES, .code = CODE_FP4};
    else if (format == FORMAT_PACK)
        *form = (struct quantized_form){PACKING_WORDS, .code = is_narrow ? CODE_INT4 : CODE_INT8};
    else /* Integers of 4 bits that are not packed take a byte each. */
        *form = (struct quantized_form){PACKING_BYTES, .code = is_float ? CODE_FP8 : CODE_INT8};
    form->needs_zeros = !read_switch(reader, "symmetric", true);
    if (is_float) require_switch(reader, "symmetric", true);
}

static void read_strategy(struct config_reader *reader, struct quantized_form *form)
{
    enum { TENSOR, CHANNEL, GROUP, BLOCK };
    static const char *const strategies[] = {"tensor", "channel", "group", "block", NULL};
    const bool has_size = json_member(reader->json, "group_size") != NULL;
    size_t strategy = read_choice(reader, "strategy", strategies);
    if (has_size && !json_member(reader->json, "strategy")) strategy = GROUP;
    form->block_outputs = strategy != TENSOR;
    if (strategy == GROUP && !has_size) REFUSE(reader, ERROR_INVALID, "group_size: missing");
    if (strategy == GROUP) form->group_inputs = read_group_inputs(reader, "group_size", 0);
    if (strategy == BLOCK) read_block(reader, "block_structure", form);
}

/* "weight" and "static" only changed the order of rounding. */
static bool read_activation_order(struct config_reader *reader)
{
    static const char *const orders[] = {"weight", "static", "group", "dynamic", NULL};
    if (json_object_is_type(json_member(reader->json, "actorder"), json_type_boolean))
        return read_switch(reader, "actorder", false);
    return read_choice(reader, "actorder", orders) >= 2;
}

static void read_weights(struct config_reader *reader, enum format format)
{
    struct quantized_form form;
    refuse_if_set(reader, "dynamic");
    read_code(reader, format, &form);
    read_strategy(reader, &form);
    form.needs_order = read_activation_order(reader);
    add_form(reader, form);
}

static void read_group(struct config_reader *reader, const struct json_object *group)
{
    struct config_reader inner = reader_enter(reader, group);
    if (json_member(group, "weights")) {
        struct config_reader *owner = json_member(group, "format") ? &inner : reader;
        const enum format format = (enum format)read_choice(owner, "format", formats);
        if (reader_has_failed(reader)) return;
        struct config_reader weights = reader_enter(&inner, json_member(group, "weights"));
        read_weights(&weights, format);
        reader_leave(&inner, &weights, "weights");
    }
    reader_leave(reader, &inner, "config_groups");
}

/* Weights that were pruned and then stored whole need nothing more. */
static void check_sparsity(struct config_reader *reader)
{
    static const char key[] = "sparsity_config";
    struct config_reader inner = reader_enter(reader, json_member(reader->json, key));
    read_choice(&inner, "format", (const char *const[]){"dense", NULL});
    reader_leave(reader, &inner, key);
    refuse_if_set(reader, "moe_sparsity_config");
}

void read_compressed_tensors(struct config_reader *reader)
{
    check_sparsity(reader);
    refuse_if_set(reader, "transform_config");
    struct json_object *groups = json_member(reader->json, "config_groups");
    if (groups && !json_object_is_type(groups, json_type_object))
        REFUSE(reader, ERROR_INVALID, "config_groups: must be an object");
    if (!groups || reader_has_failed(reader)) return;
    json_object_object_foreach(groups, name, group) {
        (void)name;
        read_group(reader, group);
    }
}
