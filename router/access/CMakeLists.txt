add_library(lockstep_access STATIC access.c budget.c callers_file.c key_set.c listener.c names.c watched.c)
target_link_libraries(lockstep_access PUBLIC
    lockstep_callers lockstep_common lockstep_credentials PkgConfig::event PkgConfig::sodium)
