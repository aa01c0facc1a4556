add_library(lockstep_draft STATIC proposer.c lookup.c pass_cost.c policy.c)
target_link_libraries(lockstep_draft PUBLIC lockstep_base)
