add_library(worker_test_support STATIC mask_router.c module_in_memory.c paged_runner.c seeded_adapter.c
    stream.c support.c)
target_link_libraries(worker_test_support PUBLIC lockstep_worker PkgConfig::check)

foreach(test IN ITEMS cast config gather gpu_presence group plan_check rope_cache safetensors sizing split
                      state_dict model_runner)
    add_unit_test(test_worker_${test} worker_test_support)
endforeach()
add_unit_test(test_worker_adapters worker_test_support)
add_unit_test(test_worker_mode worker_test_support)
add_unit_test(test_worker_paging worker_test_support)
add_unit_test(test_worker_quantized worker_test_support)
add_unit_test(test_worker_routed worker_test_support)
add_unit_test(test_worker_states worker_test_support)
target_compile_definitions(test_worker_state_dict PRIVATE GOLDEN_FOLDER="${PROJECT_SOURCE_DIR}/tests/golden")
