/* How fast each pair of a head's elements turns. No libm has a say in it. */
#pragma once

#include "worker/model/spec.h"

/* In radians a position. */
float rope_frequency(const struct rope_spec *rope, uint32_t pair);

/* The natural logarithm of a positive number, with the same bits on every system. */
double portable_log(double x);
