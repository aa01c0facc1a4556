add_library(lockstep_reference STATIC attention.c backend.c decoder.c experts.c recurrent.c sample.c transfer.c)
target_link_libraries(lockstep_reference PUBLIC lockstep_base)
