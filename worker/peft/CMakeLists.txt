target_sources(lockstep_worker PRIVATE
    base_copy.c config.c modules.c numbers.c options.c pairs.c patterns.c peft.c saved_name.c)
target_link_libraries(lockstep_worker PRIVATE PkgConfig::pcre2)
