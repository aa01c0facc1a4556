add_library(lockstep_http STATIC
    arrival.c admin_route.c choice_json.c completions.c connection.c errors.c exchange.c fields.c model_routes.c parameters.c
    prompt_fields.c prompts.c server.c token_names.c)
target_link_libraries(lockstep_http PUBLIC lockstep_access lockstep_engine PkgConfig::event)
