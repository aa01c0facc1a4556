find_program(LOCKSTEP_NVCC nvcc HINTS ENV CUDA_PATH PATH_SUFFIXES bin PATHS /usr/local/cuda)
if(LOCKSTEP_NVCC OR CMAKE_CUDA_COMPILER)
    set(has_nvcc ON)
else()
    set(has_nvcc OFF)
endif()
option(LOCKSTEP_CUDA "Build the CUDA back end. On by default where nvcc is found." ${has_nvcc})

# tests/cuda compiles the same files for its emulator.
file(GLOB sources CONFIGURE_DEPENDS *.c *.cu)
list(FILTER sources EXCLUDE REGEX "/absent\\.c$")
set(LOCKSTEP_CUDA_SOURCES ${sources} CACHE INTERNAL "The C and CUDA files of the CUDA back end.")

if(NOT LOCKSTEP_CUDA)
    add_library(lockstep_cuda STATIC absent.c)
    target_link_libraries(lockstep_cuda PUBLIC lockstep_base)
    return()
endif()
if(NOT has_nvcc)
    message(FATAL_ERROR "LOCKSTEP_CUDA is on, but nvcc was not found. Set CMAKE_CUDA_COMPILER to its path.")
endif()
if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${LOCKSTEP_NVCC} CACHE FILEPATH "The CUDA compiler.")
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
    foreach(architecture 80 89 90a 100 120)
        string(REPLACE "a" "" number ${architecture})
        if(known MATCHES "sm_${number}\n")
            list(APPEND architectures ${architecture})
        endif()
    endforeach()
    set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "The GPU architectures to build for.")
endif()

enable_language(CUDA)
find_package(CUDAToolkit 12.3 REQUIRED GLOBAL)

add_library(lockstep_cuda STATIC ${sources})
set_target_properties(lockstep_cuda PROPERTIES CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON CUDA_RUNTIME_LIBRARY None)

# Machine code only. PTX for an older card, compiled by the driver for a newer one, would lack the
# instruction that makes a kernel which starts early wait its turn.
if(CMAKE_CUDA_ARCHITECTURES MATCHES "virtual")
    message(FATAL_ERROR "CMAKE_CUDA_ARCHITECTURES: name real architectures only, such as 90a.")
endif()
# Every card of compute capability 9.0 is given the kernels with wgmma, which plain sm_90 lacks.
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90(-real)?$" 90a OUTPUT_VARIABLE real_architectures)
list(TRANSFORM real_architectures APPEND -real REGEX "^[0-9]+[a-z]?$")
set_target_properties(lockstep_cuda PROPERTIES CUDA_ARCHITECTURES "${real_architectures}")

# Without exceptions or guarded statics the objects need no C++ library, so C programs link them as they are.
set(cuda_options --fmad=false -Xcompiler=-fno-exceptions,-fno-threadsafe-statics,-ffp-contract=off)
list(APPEND cuda_options -Xfatbin=-compress-all) # Machine code is most of a worker, and of the GPU kit's programs.
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13) # The first drivers for CUDA 12 cannot unpack it.
    list(APPEND cuda_options --compress-mode=size)
endif()
if(LOCKSTEP_TESTS)
    list(APPEND cuda_options -Xptxas=-warn-spills,-Werror)
endif()
target_compile_options(lockstep_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")

# The static runtime looks for the driver only when asked to, so a worker starts on a machine without one.
target_link_libraries(lockstep_cuda PUBLIC lockstep_base lockstep_reference CUDA::cudart_static ${CMAKE_DL_LIBS})
