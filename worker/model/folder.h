/* What transformers settles about a folder before it reads a setting or a weight. Errors begin with a path.
 */
#pragma once

#include "common/json.h"

struct config_file {
    struct json_object *json; /* The caller releases it. */
    char name[64];
};

/* Reads config.json, or the file that its `configuration_files` name in its place. */
bool folder_read_config(const char *folder, struct config_file *file, struct error *err);

/* Refuses, as a model's weights, a folder with a PEFT adapter, which transformers would apply to them. */
bool folder_check_no_adapter(const char *folder, struct error *err);
