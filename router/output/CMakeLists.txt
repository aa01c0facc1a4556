add_library(lockstep_output STATIC
    datum.c marker.c notation.c parser.c reader.c reader_load.c regex.c region_value.c regions.c release.c signatures.c
    template.c transcript.c transform.c)
target_compile_definitions(lockstep_output PRIVATE PCRE2_CODE_UNIT_WIDTH=8)
target_link_libraries(lockstep_output PUBLIC lockstep_text PRIVATE PkgConfig::pcre2)

add_subfolders()
