/* The values of --lora-modules, each NAME=PATH. Errors leave it to the caller to name the flag. */
#pragma once

#include "common/settings.h"

/* Checks what needs no download. */
bool lora_modules_check(const struct settings *settings, struct error *err);

/* The same value with a folder for its path, for the caller to free. */
char *lora_module_resolve(const char *value, struct error *err);
