# The CUDA back end, checked without a GPU. Nothing built here is installed.

function(add_cuda_test name)
    add_test(NAME ${name} COMMAND ${ARGN})
    set_tests_properties(${name} PROPERTIES LABELS cuda SKIP_REGULAR_EXPRESSION "^SKIP: ")
endfunction()

function(skip_cuda_test name reason)
    add_cuda_test(${name} ${CMAKE_COMMAND} -E echo "SKIP: ${reason}")
endfunction()

# The conformance suite for this back end.
add_library(lockstep_gpu_conformance INTERFACE)
target_sources(lockstep_gpu_conformance INTERFACE gpu_conformance.c self_test_once.c)
target_link_libraries(lockstep_gpu_conformance INTERFACE lockstep_conformance)
target_link_options(lockstep_gpu_conformance INTERFACE LINKER:--wrap=cuda_self_test)

function(add_conformance_program name backend)
    add_executable(${name} ${name}.c)
    target_link_libraries(${name} PRIVATE lockstep_gpu_conformance ${backend})
endfunction()

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests/bin)

# scripts/setup puts CuTe's headers and cuobjdump here.
file(GLOB python_packages ${PROJECT_SOURCE_DIR}/build/venv/lib/python*/site-packages)
find_package(CUDAToolkit 12 QUIET)

if(LOCKSTEP_CUDA)
    add_conformance_program(test_gpu_kernels lockstep_cuda) # Unlike bench_gpu, it needs only the toolkit.

    find_program(CUOBJDUMP cuobjdump HINTS ${CUDAToolkit_BIN_DIR} ${python_packages}/nvidia/cu13/bin)
    if(CUOBJDUMP)
        add_cuda_test(cuda_machine_code ${CMAKE_CURRENT_SOURCE_DIR}/check-machine-code ${CUOBJDUMP}
                      $<TARGET_FILE:lockstep_cuda> ${CMAKE_CUDA_ARCHITECTURES})
        add_cuda_test(cuda_early_start_faults ${CMAKE_CURRENT_SOURCE_DIR}/test-early-start ${CUOBJDUMP}
                      ${CMAKE_CUDA_COMPILER})
    else()
        skip_cuda_test(cuda_machine_code "cuobjdump was not found")
    endif()
endif()

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(NOT (LOCKSTEP_SERVER AND CUDAToolkit_FOUND AND NCCL_INCLUDE_DIR AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64))
    skip_cuda_test(cuda_emulator "the emulator needs x86-64, the headers of CUDA and NCCL, and LOCKSTEP_SERVER")
    return()
endif()

enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_C_COMPILER_LAUNCHER})
endif()

add_subdirectory(emulator)

# The shipped sources, with the C++ compiler in nvcc's place.
add_library(lockstep_cuda_emulated STATIC ${LOCKSTEP_CUDA_SOURCES})
set(kernel_sources ${LOCKSTEP_CUDA_SOURCES} ${GPU_BENCH_SOURCES})
list(FILTER kernel_sources INCLUDE REGEX "\\.cu$")
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)
target_link_libraries(lockstep_cuda_emulated PUBLIC cuda_emulator lockstep_reference ${CMAKE_DL_LIBS})

# Unrolled kernels are slow to compile with full debugging information, and slower still with a sanitizer.
target_compile_options(lockstep_cuda_emulated PRIVATE -g1)
if(LOCKSTEP_SANITIZE)
    target_compile_options(lockstep_cuda_emulated PRIVATE -O1)
endif()

# Builds `source` as a test with check, linked with the libraries that follow.
function(add_emulator_test name source)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE unit_main ${ARGN})
    add_cuda_test(${name} ${name})
endfunction()

add_emulator_test(test_emulator_defects test_defects.cc cuda_emulator)
add_emulator_test(test_emulator_runtime test_runtime.cc cuda_emulator)
add_emulator_test(test_nccl test_nccl.c lockstep_cuda_emulated)
target_link_options(test_nccl PRIVATE LINKER:--wrap=cuda_self_test)

add_conformance_program(test_emulated_kernels lockstep_cuda_emulated)
if(LOCKSTEP_SANITIZE MATCHES thread)
    # A barrier takes TSan long, and a race shows at any size, so these run each kernel and little more.
    set(cases update copy/words move/rows embed/bf16 norm/layer/768 matmul/store/19 matmul/swiglu/70
        matmul/low-bit-add attention/long-window attention/size-256-window
        sample/random/515 sample/invalid accept recurrent/snapshots recurrent/prompt recurrent/mixed/2x2)
    add_cuda_test(emulated_experts test_emulated_kernels --size small pointwise/add route/groups/ route/softmax-tall
                  grouped/swiglu/19 grouped/swiglu-tall grouped/low-bit/23 combine/9 lora/store/83 lora/experts-swiglu)
    add_cuda_test(emulated_codes test_emulated_kernels --size small quantized/matmul/int8-row quantized/matmul/int4-order
                  quantized/matmul/int4-zeros quantized/matmul/int4-deep quantized/grouped/int8-order quantized/embed/fp4)
endif()
add_cuda_test(emulated_kernels test_emulated_kernels --size small ${cases})

if(NOT LOCKSTEP_SANITIZE)
    add_test_server(emulated)
    target_link_libraries(emulated_worker PRIVATE lockstep_cuda_emulated)

    find_path(CUTE_INCLUDE_DIR cute/layout.hpp HINTS ${python_packages}/cutlass_library/source/include)
    if(CUTE_INCLUDE_DIR)
        add_emulator_test(test_emulator_layouts test_layouts.cc cuda_emulator)
        target_include_directories(test_emulator_layouts SYSTEM PRIVATE ${CUTE_INCLUDE_DIR}
                                   ${CUDAToolkit_INCLUDE_DIRS}/cccl)
    else()
        skip_cuda_test(test_emulator_layouts "CuTe's headers (nvidia-cutlass) were not found")
    endif()
endif()

# These run the same kernels again from one host thread, so they would show TSan nothing new.
if(NOT LOCKSTEP_SANITIZE MATCHES thread)
    add_subdirectory(backend)

    # For tests/e2e/test_kit.py. The benchmark finds the stand-in for cuBLASLt beside that for NCCL.
    add_executable(emulated_bench ${GPU_BENCH_SOURCES})
    target_link_libraries(emulated_bench PRIVATE lockstep_decoder lockstep_gpu_conformance lockstep_cuda_emulated)
    add_library(cublaslt_stand_in MODULE emulator/cublaslt.cc)
    set_target_properties(cublaslt_stand_in PROPERTIES OUTPUT_NAME cublasLt SUFFIX .so.${CUDAToolkit_VERSION_MAJOR}
                          LIBRARY_OUTPUT_DIRECTORY emulator)
    target_include_directories(cublaslt_stand_in PRIVATE emulator)
    target_include_directories(cublaslt_stand_in SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
    add_dependencies(emulated_bench cublaslt_stand_in)
    add_cuda_test(emulated_bench emulated_bench --size tiny)
endif()
