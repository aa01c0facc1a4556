if(NOT LOCKSTEP_SERVER)
    return()
endif()

pkg_check_modules(check REQUIRED IMPORTED_TARGET GLOBAL check)
add_library(unit_main STATIC tree.c unit.c)
target_link_libraries(unit_main PUBLIC PkgConfig::check lockstep_base)

# Builds NAME.c of the current folder as the test NAME, linked with the libraries that follow.
function(add_unit_test name)
    add_executable(${name} ${name}.c)
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests/bin)
    target_link_libraries(${name} PRIVATE unit_main ${ARGN})
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES LABELS unit)
endfunction()

add_subfolders()
