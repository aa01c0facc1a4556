# Needs only the C library, so that the kernels and the decoder build anywhere.
add_library(lockstep_base STATIC
    address.c arena.c buffer.c cancel.c check.c error.c file.c flags.c progress.c link_dir.c log.c memory.c
    heartbeat.c request_fields.c settings.c utf8.c version.c)
set_source_files_properties(version.c PROPERTIES COMPILE_DEFINITIONS LOCKSTEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(lockstep_base PUBLIC Threads::Threads m)

if(LOCKSTEP_SERVER)
    add_library(lockstep_common STATIC json.c message.c)
    target_link_libraries(lockstep_common PUBLIC lockstep_base PkgConfig::json PkgConfig::protobuf)

    add_library(lockstep_credentials STATIC key_file.c tls.c)
    target_link_libraries(lockstep_credentials PUBLIC lockstep_base PkgConfig::openssl)
endif()
