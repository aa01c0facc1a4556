add_library(lockstep_engine STATIC
    engine.c jobs.c link.c link_socket.c model_description.c recovery.c stream.c switchover.c update.c)
target_sources(lockstep_engine PRIVATE classification.c)
target_link_libraries(lockstep_engine PUBLIC lockstep_observe lockstep_schedule PkgConfig::zmq)
