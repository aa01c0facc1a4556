/* The kernels as their definitions read: plain loops in double precision, on one thread. The other
 * back ends are tested against it; it serves no request. */
#pragma once

#include "kernels/backend.h"

/* Operands, keys, values and weights that come as numbers are rounded to `operand_type`, to mirror the back
 * end under test. Codes give their exact weights. Release it with ops->destroy. */
struct backend *reference_backend_create(enum number_type operand_type);
