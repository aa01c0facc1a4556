if(NOT LOCKSTEP_SERVER)
    return()
endif()

add_test_server(idling idle_step.c)
target_link_libraries(idling_worker PRIVATE lockstep_cuda)
target_link_options(idling_worker PRIVATE LINKER:--wrap=model_runner_run)
