add_subfolders()

add_executable(lockstep-router banner.c main.c)
target_link_libraries(lockstep-router PRIVATE lockstep_grammar lockstep_grpc lockstep_http)
