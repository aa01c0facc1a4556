if(NOT LOCKSTEP_SERVER)
    return()
endif()

set(replaced grammar_release matcher_accept matcher_create matcher_destroy matcher_fill_mask matcher_forced_tokens
    matcher_roll_back matcher_work)
list(TRANSFORM replaced PREPEND LINKER:--wrap=)
foreach(library sim long_sim)
    add_library(${library} OBJECT client.c crowd.c fake_grammar.c fake_states.c fake_worker.c sim.c
        ${PROJECT_SOURCE_DIR}/worker/plan_message.c)
    target_link_libraries(${library} PUBLIC lockstep_schedule PkgConfig::check)
    target_link_options(${library} INTERFACE ${replaced})
endforeach()
target_compile_definitions(long_sim PUBLIC FAKE_CONTEXT=2048 MOST_BRANCHES=64)

foreach(name test_masks test_scheduler test_shares test_sliding_cache test_snapshots)
    add_unit_test(${name} sim)
endforeach()
add_unit_test(test_floods long_sim)
add_unit_test(test_gate sim)
target_sources(test_gate PRIVATE world.c)
add_unit_test(test_pace lockstep_schedule)
