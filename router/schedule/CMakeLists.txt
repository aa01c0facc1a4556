add_library(lockstep_schedule STATIC
    admission.c ahead.c block_pool.c commit.c drafts.c job.c pace.c plan.c plan_message.c prefix.c scheduler.c
    sharing.c warm.c)
target_link_libraries(lockstep_schedule PUBLIC lockstep_draft lockstep_request)
