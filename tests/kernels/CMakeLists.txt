file(GLOB cases CONFIGURE_DEPENDS cases/*.c)
add_library(lockstep_conformance STATIC
    batches.c conformance.c device.c picks.c recurrence.c stage.c trial.c weights.c ${cases})
target_link_libraries(lockstep_conformance PUBLIC lockstep_reference)

add_library(lockstep_cpu_conformance STATIC cpu/arithmetic.c cpu/attention.c cpu/suite.c)
target_link_libraries(lockstep_cpu_conformance PUBLIC lockstep_conformance lockstep_cpu)

add_executable(test_cpu_kernels test_cpu_kernels.c)
set_target_properties(test_cpu_kernels PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests/bin)
target_link_libraries(test_cpu_kernels PRIVATE lockstep_cpu_conformance)

# Takes a kernel set, and then the suite's arguments.
function(add_cpu_kernels_test set)
    add_test(NAME cpu_kernels_${set} COMMAND test_cpu_kernels ${set} ${ARGN})
    set_tests_properties(cpu_kernels_${set} PROPERTIES LABELS "unit;kernels" SKIP_RETURN_CODE 77)
endfunction()

# Sanitizers look for faults that the small cases reach too, at a tenth of the speed.
if(LOCKSTEP_SANITIZE)
    set(size small)
    set(extension_cases cpu/)
else()
    set(size medium)
endif()
foreach(set portable avx2 avx512 neon)
    add_cpu_kernels_test(${set} --size ${size})
endforeach()
# These differ from the above only in their dot products. The best one also takes part in each run above.
foreach(set avx512-vnni avx512-bf16 neon-dot)
    add_cpu_kernels_test(${set} --size small ${extension_cases})
endforeach()

if(LOCKSTEP_SERVER)
    add_unit_test(test_math)
    add_unit_test(test_codes)
    add_unit_test(test_conformance lockstep_conformance lockstep_cpu)
endif()
