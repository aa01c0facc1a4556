add_library(lockstep_observe STATIC gateway_gauges.c metrics.c progress.c usage.c)
target_link_libraries(lockstep_observe PUBLIC lockstep_events lockstep_request)
