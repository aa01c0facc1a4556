add_library(lockstep_engine STATIC
    admin_calls.c changes.c classification.c engine.c jobs.c link.c link_group.c link_hosts.c link_loads.c
    link_socket.c link_steps.c model_description.c recovery.c stream.c switchover.c update.c)
target_link_libraries(lockstep_engine PUBLIC lockstep_link_key lockstep_observe lockstep_schedule lockstep_spool)
