target_sources(lockstep_worker PRIVATE overlay.c)
