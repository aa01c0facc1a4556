add_library(lockstep_xgrammar_shim STATIC shim_grammar.cc shim_parser.cc shim_paths.cc)
target_link_libraries(lockstep_xgrammar_shim PRIVATE lockstep_base xgrammar)
# The linker would mix instrumented copies of inline functions with xgrammar's plain ones, and a sanitizer that
# sees half of the accesses reports faults that are not there. Its checks of malloc and memcpy still apply.
target_compile_options(lockstep_xgrammar_shim PRIVATE -fno-sanitize=all -g1)

add_library(lockstep_grammar STATIC compiler.c compiler_child.c grammar.c mask_cache.c matcher.c)
target_link_libraries(lockstep_grammar
    PUBLIC lockstep_text
    PRIVATE lockstep_task_pool lockstep_xgrammar_shim PkgConfig::xxhash)

add_library(lockstep_schema STATIC
    schema.c schema/automaton.c schema/node.c schema/node_place.c schema/number.c schema/pattern.c schema/rules.c
    schema/rules_argument.c schema/rules_object.c schema/shape.c schema/shape_live.c schema/shape_object.c
    schema/shape_one_of.c schema/shape_values.c schema/shorthand.c schema/string_format.c schema/style.c
    schema/term.c schema/text.c schema/work.c)
target_link_libraries(lockstep_schema PUBLIC lockstep_common PRIVATE PkgConfig::xxhash)
