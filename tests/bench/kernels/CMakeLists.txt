add_library(bench_limits STATIC limits.c)
target_link_libraries(bench_limits PUBLIC lockstep_cpu)
add_vector_sources(bench_limits probes.c)

add_executable(lockstep-limits limits_main.c)
target_link_libraries(lockstep-limits PRIVATE bench_limits)

add_executable(lockstep-bench-kernels experts.c kernels_main.c made_up.c recurrent.c workload.c)
target_link_libraries(lockstep-bench-kernels PRIVATE bench_limits)
