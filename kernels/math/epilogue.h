/* What the epilogues have in common. */
#pragma once

#include "kernels/math/formats.h"
#include "kernels/operations.h"

/* Whether it makes one result of each two outputs. */
MATH_INLINE bool epilogue_is_gated(enum epilogue epilogue)
{
    return epilogue == EPILOGUE_SWIGLU || epilogue == EPILOGUE_GEGLU || epilogue == EPILOGUE_CLAMPED_SWIGLU;
}

MATH_INLINE bool epilogue_gives_operands(enum epilogue epilogue)
{
    return epilogue == EPILOGUE_GELU || epilogue_is_gated(epilogue);
}
