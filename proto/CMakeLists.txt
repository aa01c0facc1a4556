find_program(PROTOC protoc REQUIRED)
find_program(PROTOC_C protoc-c REQUIRED)
find_path(GRPC_PROTO_DIR grpc/health/v1/health.proto PATHS /usr/share/grpc-proto REQUIRED)

set(adapted ${CMAKE_CURRENT_BINARY_DIR}/adapted)
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})

function(generate_messages root schema)
    string(REPLACE ".proto" ".pb-c" stem ${generated}/${schema})
    add_custom_command(
        OUTPUT ${stem}.c ${stem}.h
        COMMAND ${CMAKE_COMMAND} -DINPUT=${root}/${schema} -DOUTPUT=${adapted}/${schema}
                -P ${PROJECT_SOURCE_DIR}/cmake/AdaptProto.cmake
        COMMAND ${PROTOC_C} -I${adapted} --c_out=${generated} ${schema}
        DEPENDS ${root}/${schema} ${PROJECT_SOURCE_DIR}/cmake/AdaptProto.cmake
        VERBATIM)
    target_sources(lockstep_proto PRIVATE ${stem}.c)
endfunction()

# What reflection serves: the public schemas as written, not as adapted.
add_custom_command(
    OUTPUT ${generated}/public_schemas.inc
    COMMAND ${PROTOC} -I${CMAKE_CURRENT_SOURCE_DIR} -I${GRPC_PROTO_DIR} -o public_schemas.pb
            lockstep/v1/inference.proto grpc/health/v1/health.proto
            grpc/reflection/v1/reflection.proto grpc/reflection/v1alpha/reflection.proto
    COMMAND ${CMAKE_COMMAND} -DINPUT=public_schemas.pb -DOUTPUT=${generated}/public_schemas.inc
            -P ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
    DEPENDS lockstep/v1/inference.proto
    VERBATIM)

add_library(lockstep_proto STATIC ${generated}/public_schemas.inc)
generate_messages(${CMAKE_CURRENT_SOURCE_DIR} lockstep/v1/inference.proto)
generate_messages(${CMAKE_CURRENT_SOURCE_DIR} lockstep/worker/v1/step.proto)
generate_messages(${CMAKE_CURRENT_SOURCE_DIR} lockstep/reflection/v1/outline.proto)
generate_messages(${CMAKE_CURRENT_SOURCE_DIR} lockstep/sentencepiece/v1/outline.proto)
generate_messages(${GRPC_PROTO_DIR} grpc/health/v1/health.proto)
generate_messages(${GRPC_PROTO_DIR} grpc/reflection/v1/reflection.proto)
target_include_directories(lockstep_proto SYSTEM PUBLIC ${generated})
target_compile_options(lockstep_proto PRIVATE -w)
target_link_libraries(lockstep_proto PUBLIC PkgConfig::protobuf)
