/* The settings of each quant_method. A scheme only says which forms its modules may take. */
#pragma once

#include "worker/model/config/reader.h"

/* Reads the quantization_config of `config`, if it has one. Refuses by name any other scheme or setting. */
bool scheme_read(const struct json_object *config, struct model_spec *spec, struct error *err);

/* ---- For the schemes, whose reader is of that object */

void read_awq(struct config_reader *reader);
void read_compressed_tensors(struct config_reader *reader);
void read_gptq(struct config_reader *reader);

void add_form(struct config_reader *reader, struct quantized_form form);

/* CODE_INT4 or CODE_INT8, from a number of bits. */
enum code_type read_integer_code(struct config_reader *reader, const char *key, uint32_t fallback_bits);
/* For quantized_form.group_inputs, which -1 makes 0. */
uint32_t read_group_inputs(struct config_reader *reader, const char *key, uint32_t fallback);
/* A list of two sizes. */
void read_block(struct config_reader *reader, const char *key, struct quantized_form *form);

/* Which of `choices`, which end with NULL, the text is in any case. If absent it is the first. */
size_t read_choice(struct config_reader *reader, const char *key, const char *const *choices);
/* Refuses a setting unless it is absent, null, false or an empty object. */
void refuse_if_set(struct config_reader *reader, const char *key);
