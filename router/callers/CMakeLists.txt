add_library(lockstep_callers STATIC id_tree.c rates.c rotation.c shares.c)
target_link_libraries(lockstep_callers PUBLIC lockstep_base)
