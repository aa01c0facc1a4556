# Needs only the C library, so that the kernels and the decoder build anywhere.
add_library(lockstep_base STATIC
    address.c arena.c buffer.c cancel.c check.c error.c file.c flags.c progress.c link_dir.c log.c memory.c
    heartbeat.c hosts.c request_fields.c settings.c utf8.c version.c)

# What says how the router and its workers lay their messages out.
set(link_sources ../proto/lockstep/worker/v1/step.proto bounds.h report.h sampling.h work_row.h)
if(LOCKSTEP_SERVER)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${link_sources})
    foreach(source IN LISTS link_sources)
        file(READ ${source} text)
        string(SHA256 link_revision "${link_revision}${text}")
    endforeach()
    string(SUBSTRING ${link_revision} 0 8 link_revision)
endif()
set_source_files_properties(version.c PROPERTIES
    COMPILE_DEFINITIONS "LOCKSTEP_VERSION=\"${PROJECT_VERSION}\";LOCKSTEP_LINK_REVISION=\"${link_revision}\"")
target_link_libraries(lockstep_base PUBLIC Threads::Threads m)

if(LOCKSTEP_SERVER)
    add_library(lockstep_common STATIC json.c message.c)
    target_link_libraries(lockstep_common PUBLIC lockstep_base PkgConfig::json PkgConfig::protobuf)

    add_library(lockstep_link_key STATIC link_key.c)
    target_link_libraries(lockstep_link_key PUBLIC lockstep_base PkgConfig::sodium PkgConfig::zmq)

    add_library(lockstep_credentials STATIC key_file.c tls.c)
    target_link_libraries(lockstep_credentials PUBLIC lockstep_base PkgConfig::openssl)
endif()
