/* The kernels that only compare and move words. They run on the caller's thread. */
#pragma once

#include "kernels/backend.h"

void cpu_accept(struct backend *backend, const struct accept_args *args);
void cpu_update(struct backend *backend, const struct update_args *args);
void cpu_copy(struct backend *backend, const struct copy_args *copies, uint32_t count);
void cpu_move(struct backend *backend, const struct move_args *args);
