#include "kernels/cuda/tensor_map.h"

#include <cudaTypedefs.h>

enum { BOX_INPUTS = 64 };

/* The driver is not linked, so that a worker starts without one. */
static cudaError_t find_encoder(void **function)
{
#if CUDART_VERSION >= 12050
    return cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", function, 12000, cudaEnableDefault,
                                            NULL);
#else
    return cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", function, cudaEnableDefault, NULL);
#endif
}

bool map_rows(struct cuda_device *device, CUtensorMap *map, const void *numbers, uint32_t rows,
              uint32_t inputs, uint32_t box_rows)
{
    static PFN_cuTensorMapEncodeTiled_v12000 encode;
    if (!encode && !device_check(device, find_encoder((void **)&encode), "asking the driver for tensor maps"))
        return false;
    const cuuint64_t sizes[] = {inputs, rows}, strides[] = {inputs * sizeof(uint16_t)};
    const cuuint32_t box[] = {BOX_INPUTS, box_rows}, steps[] = {1, 1};
    const bool mapped =
        encode &&
        encode(map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, COUNT_OF(sizes), (void *)numbers, sizes, strides, box,
               steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
               CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
    return device_check(device, mapped ? cudaSuccess : cudaErrorInvalidValue, "mapping a matmul's rows");
}
