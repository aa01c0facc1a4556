/* What the cases of both kinds of matmul share. */
#pragma once

#include <math.h>

#include "kernels/math/epilogue.h"
#include "tests/kernels/trial.h"

/* With inputs from -1 to 1, this scale gives the sums a variance of 1. */
static inline float *random_weights(struct trial *trial, size_t outputs, uint32_t inputs)
{
    return random_factors(trial, outputs * inputs, 3 / sqrtf((float)inputs));
}

/* Where there are clamps, it carries sums past them on both sides. */
static inline float *random_bias(struct trial *trial, size_t outputs, enum epilogue epilogue)
{
    return random_floats(trial, outputs, epilogue == EPILOGUE_CLAMPED_SWIGLU ? 1.5F * GLU_LIMIT : 1);
}

static inline enum number_type product_type(const struct trial *trial, enum epilogue epilogue)
{
    return epilogue_gives_operands(epilogue) ? trial->backend->operand_type : NUMBER_F32;
}

static inline uint32_t product_columns(enum epilogue epilogue, uint32_t outputs)
{
    return epilogue_is_gated(epilogue) ? outputs / 2 : outputs;
}

static inline struct tolerance product_tolerance(const struct trial *trial, enum epilogue epilogue,
                                                 uint32_t inputs, bool low_bit)
{
    struct tolerance tolerance = tolerance_of(product_type(trial, epilogue));
    if (inputs > 1024) tolerance.absolute *= (float)inputs / 1024;
    /* Sixteen levels leave an error of a fifteenth of the outputs' spread. This is six times that. */
    if (low_bit) tolerance.absolute = 0.4F;
    /* The error of one factor grows with the other. */
    if (epilogue_is_gated(epilogue))
        tolerance.absolute *= epilogue == EPILOGUE_CLAMPED_SWIGLU ? GLU_LIMIT : 2;
    return tolerance;
}

/* Floats `first` to `first + count` of each row. */
static inline float *columns_from(struct trial *trial, const float *floats, size_t rows, size_t width,
                                  size_t first, size_t count)
{
    float *part = TRIAL_ARRAY(trial, float, rows *count);
    for (size_t row = 0; row < rows; row++)
        memcpy(part + row * count, floats + row * width + first, count * sizeof(float));
    return part;
}
