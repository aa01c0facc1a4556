add_library(lockstep_http STATIC
    admin_routes.c arrival.c choice_json.c completion_reply.c completions.c connection.c constraint_fields.c
    errors.c exchange.c experts_json.c fields.c info_routes.c logprobs_json.c model_routes.c outlet.c
    parameters.c prompt_fields.c prompts.c reply_size.c rope.c server.c token_body.c token_names.c tool_fields.c)
target_sources(lockstep_http PRIVATE
    responses/body.c responses/events.c responses/input.c responses/items.c responses/members.c
    responses/response.c responses/route.c)
target_sources(lockstep_http PRIVATE classify_route.c)
target_link_libraries(lockstep_http PUBLIC lockstep_access lockstep_engine PkgConfig::event)
