/* --callers-file: each caller's weight and limits, and those of all others. Constant once made. */
#pragma once

#include "common/error.h"
#include "router/callers/caller.h"

struct callers_file;

/* The caller owns the result. */
struct callers_file *callers_file_read(const char *path, struct error *err);

/* Takes NULL. */
void callers_file_destroy(struct callers_file *file);

/* Gives a caller that has its id the rest. */
void callers_file_apply(const struct callers_file *file, struct caller *caller);
