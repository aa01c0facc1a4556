# A chat template gets the first format that recognises it, so the narrower of two comes first.
set(formats
    gpt-oss gemma4 deepseek-v3.2 deepseek-r1 deepseek-v3.1 mistral mistral-list granite-think granite glm qwen-xml
    hermes llama3 think)

foreach(format IN LISTS formats)
    add_custom_command(
        OUTPUT ${format}.inc
        COMMAND ${CMAKE_COMMAND} -DINPUT=${CMAKE_CURRENT_SOURCE_DIR}/${format}.json -DOUTPUT=${format}.inc
                -P ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
        DEPENDS ${format}.json
        VERBATIM)
    string(MAKE_C_IDENTIFIER ${format}_json array)
    string(APPEND arrays "static const unsigned char ${array}[] = {\n#include \"${format}.inc\"\n};\n")
    string(APPEND rows "    {\"${format}\", ${array}, sizeof ${array}},\n")
    list(APPEND embedded ${format}.inc)
endforeach()

list(SORT formats)
list(JOIN formats ", " names)
file(CONFIGURE OUTPUT builtin_formats.inc CONTENT
    "${arrays}static const struct builtin builtins[] = {\n${rows}};\nstatic const char builtin_names[] = \"${names}\";\n")

add_custom_target(lockstep_embedded_formats DEPENDS ${embedded})

add_library(lockstep_output_format STATIC
    ../format.c ../format_builtin.c ../format_cache.c ../format_derive.c ../format_grammar.c ../format_pool.c
    ../format_spelling.c)
add_dependencies(lockstep_output_format lockstep_embedded_formats)
target_include_directories(lockstep_output_format SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(lockstep_output_format PUBLIC lockstep_output PRIVATE lockstep_schema PkgConfig::sodium)
