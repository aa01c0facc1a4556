add_library(lockstep_grpc STATIC
    admin.c call.c health.c inference.c meter.c passage.c queues.c reflection.c relay.c responses.c server.c upload.c)
target_link_libraries(lockstep_grpc PUBLIC lockstep_access lockstep_engine lockstep_spool PkgConfig::grpc)
