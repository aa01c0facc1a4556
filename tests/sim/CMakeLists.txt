if(NOT LOCKSTEP_SERVER)
    return()
endif()

add_unit_test(test_scheduler lockstep_schedule)
target_sources(test_scheduler PRIVATE client.c fake_worker.c ${PROJECT_SOURCE_DIR}/worker/plan_message.c)
add_unit_test(test_pace lockstep_schedule)
