# tests/cuda compiles the same files for its emulator.
set(sources adapters.c attention.c cublaslt.c experts.c limits.cu main.c matmuls.c model.c recurrent.c sampler.c
    support.c)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set(GPU_BENCH_SOURCES ${sources} CACHE INTERNAL "The C and CUDA files of the GPU benchmark.")

# Only cuBLASLt's header is needed. The library is loaded at run time.
if(NOT LOCKSTEP_CUDA OR NOT TARGET CUDA::cublasLt)
    return()
endif()

enable_language(CUDA)
add_executable(bench_gpu ${sources})
target_link_libraries(bench_gpu PRIVATE lockstep_decoder lockstep_gpu_conformance lockstep_cuda)

add_executable(probe_wgmma wgmma.cu)
target_link_libraries(probe_wgmma PRIVATE CUDA::cudart_static)
set_target_properties(probe_wgmma PROPERTIES CUDA_ARCHITECTURES 90a-real)

set_target_properties(bench_gpu probe_wgmma PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY None
                      RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests/bin)
