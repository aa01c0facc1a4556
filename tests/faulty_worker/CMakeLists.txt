if(NOT LOCKSTEP_SERVER)
    return()
endif()

add_test_server(faulty faults.c)
target_link_libraries(faulty_worker PRIVATE lockstep_cuda)
target_link_options(faulty_worker PRIVATE
    LINKER:--wrap=worker_start,--wrap=checkpoint_hash,--wrap=model_runner_run
    LINKER:--wrap=staging_start,--wrap=staging_apply,--wrap=machine_free_bytes,--wrap=peft_open
    LINKER:--wrap=lockstep_link_version)
