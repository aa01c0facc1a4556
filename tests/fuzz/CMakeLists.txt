if(NOT LOCKSTEP_SERVER)
    return()
endif()

add_library(fuzz_support OBJECT fuzz.c)
if(LOCKSTEP_SANITIZE MATCHES fuzzer)
    target_link_options(fuzz_support INTERFACE -fsanitize=fuzzer)
    # Tracing the kernels' loops would take most of the time, and show the fuzzer nothing new.
    get_directory_property(kernels DIRECTORY ${PROJECT_SOURCE_DIR}/kernels/cpu BUILDSYSTEM_TARGETS)
    set_property(TARGET ${kernels} APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=fuzzer-no-link)
else()
    target_sources(fuzz_support PRIVATE replay.c)
endif()

# Builds fuzz_NAME.c with the libraries that follow, and a test that runs it on the files in corpus/NAME.
function(add_fuzz_target name)
    add_executable(fuzz_${name} fuzz_${name}.c)
    set_target_properties(fuzz_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests/bin)
    target_link_libraries(fuzz_${name} PRIVATE fuzz_support ${ARGN})
    file(GLOB corpus CONFIGURE_DEPENDS corpus/${name}/*)
    add_test(NAME fuzz_${name} COMMAND fuzz_${name} ${corpus})
    set_tests_properties(fuzz_${name} PROPERTIES LABELS fuzz)
endfunction()

add_fuzz_target(adapter lockstep_worker)
add_fuzz_target(jinja lockstep_jinja)
add_fuzz_target(output lockstep_output)
add_fuzz_target(pickle lockstep_worker)
add_fuzz_target(plan worker_test_support)
add_fuzz_target(quantized worker_test_support)
add_fuzz_target(request lockstep_http)
add_fuzz_target(safetensors lockstep_worker)
add_fuzz_target(schema lockstep_schema)
add_fuzz_target(text lockstep_text PkgConfig::utf8proc)
add_fuzz_target(tokenizer lockstep_text)
add_fuzz_target(upload lockstep_spool lockstep_worker)
target_link_options(fuzz_request PRIVATE LINKER:--wrap=engine_submit,--defsym=__wrap_engine_submit=refuse_submission
    LINKER:--wrap=engine_begin_batch,--defsym=__wrap_engine_begin_batch=ignore_batch
    LINKER:--wrap=engine_end_batch,--defsym=__wrap_engine_end_batch=ignore_batch)
set_source_files_properties(fuzz_output.c fuzz_request.c fuzz_text.c
    PROPERTIES COMPILE_DEFINITIONS MODEL_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/model")

# Other builds compile the mutator too, so that it is linted, but have no libFuzzer to link it with.
add_library(fuzz_splice OBJECT splice.c)
if(LOCKSTEP_SANITIZE MATCHES fuzzer)
    target_compile_options(fuzz_splice PRIVATE -fno-sanitize=fuzzer-no-link)
    foreach(name IN ITEMS adapter jinja output quantized request safetensors tokenizer)
        target_link_libraries(fuzz_${name} PRIVATE fuzz_splice)
    endforeach()
endif()
