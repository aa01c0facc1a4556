add_library(lockstep_spool STATIC spool.c tensor_file.c upload.c)
target_link_libraries(lockstep_spool PUBLIC lockstep_common lockstep_proto)
