add_library(cuda_emulator STATIC device.cc fiber.cc grid.cc hopper.cc memory.cc shared_memory.cc stream.cc warp.cc)
target_include_directories(cuda_emulator PUBLIC .)
target_include_directories(cuda_emulator SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(cuda_emulator PUBLIC Threads::Threads)

# Kernels read one memory through several types, as nvcc lets them, and call fmaf in their inner loops.
set(kernel_options -fno-strict-aliasing -march=native -Wno-unknown-pragmas -Wno-psabi)
target_compile_options(cuda_emulator PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:${kernel_options}>")
# A fiber returns to where another was called from, which a shadow stack would refuse.
target_compile_options(cuda_emulator PRIVATE -fcf-protection=none)

if(LOCKSTEP_SANITIZE MATCHES "thread")
    # See sanitizers.h. Nor may a loop become a call to memcpy, which TSan would intercept.
    target_compile_options(cuda_emulator PRIVATE -fno-sanitize=thread -fno-tree-loop-distribute-patterns)
    target_compile_definitions(cuda_emulator PRIVATE EMULATOR_TSAN)
endif()

# The back end loads libnccl.so.2 by name. A program finds this one first through its DT_RPATH, which
# unlike DT_RUNPATH comes before LD_LIBRARY_PATH, and the stand-in finds the emulator in that program.
add_library(nccl_stand_in MODULE nccl.cc)
set_target_properties(nccl_stand_in PROPERTIES OUTPUT_NAME nccl SUFFIX .so.2)
target_include_directories(nccl_stand_in PRIVATE .)
target_include_directories(nccl_stand_in SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
add_dependencies(cuda_emulator nccl_stand_in)
target_link_options(cuda_emulator INTERFACE
    LINKER:--export-dynamic,--disable-new-dtags,-rpath=${CMAKE_CURRENT_BINARY_DIR})
