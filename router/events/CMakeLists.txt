add_library(lockstep_journal STATIC journal.c)
target_link_libraries(lockstep_journal PUBLIC lockstep_common)

add_library(lockstep_events STATIC batch.c channel.c mirror.c publisher.c)
target_include_directories(lockstep_events SYSTEM PRIVATE ${MSGPACK_INCLUDE_DIR})
target_link_libraries(lockstep_events PUBLIC lockstep_journal PRIVATE PkgConfig::xxhash PkgConfig::zmq)
