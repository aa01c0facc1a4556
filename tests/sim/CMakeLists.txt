if(NOT LOCKSTEP_SERVER)
    return()
endif()

foreach(name test_scheduler test_sliding_cache)
    add_unit_test(${name} lockstep_schedule)
    target_sources(${name} PRIVATE client.c fake_worker.c sim.c ${PROJECT_SOURCE_DIR}/worker/plan_message.c)
endforeach()
add_unit_test(test_pace lockstep_schedule)
