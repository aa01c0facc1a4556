add_library(lockstep_schedule STATIC
    adapter_table.c admission.c ahead.c block_pool.c commit.c cursor.c drafts.c gate.c heap.c job.c line.c mask_share.c
    mask_table.c masks.c pace.c plan.c plan_message.c prefix.c scheduler.c shares.c sharing.c snapshots.c tenants.c
    turns.c warm.c)
target_link_libraries(lockstep_schedule PUBLIC lockstep_callers lockstep_draft lockstep_grammar lockstep_journal
    lockstep_request PRIVATE PkgConfig::xxhash)
