/* What the readers of both formats of weights need. Errors leave it to the caller to name the file. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/span.h"

enum { STORED_FILE_START_BYTES = 64 };

/* Files are read and not mapped, so that their pages never count as the worker's memory. */
bool stored_file_read(int descriptor, uint64_t offset_bytes, size_t bytes, void *to, struct error *err);
