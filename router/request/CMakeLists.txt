add_library(lockstep_task_pool STATIC task_pool.c)
target_link_libraries(lockstep_task_pool PUBLIC lockstep_callers)

add_library(lockstep_request STATIC
    chat_fields.c choice_text.c chunk.c classify.c constraint_fields.c memory_budget.c option_fields.c origin.c parsed_choice.c
    removed_tokens.c reply.c request.c served_model.c token_fields.c tool_fields.c truncation.c validate.c)
target_link_libraries(lockstep_request PUBLIC
    lockstep_common lockstep_draft lockstep_grammar lockstep_output_format lockstep_proto lockstep_schema
    lockstep_task_pool lockstep_text PkgConfig::sodium)
