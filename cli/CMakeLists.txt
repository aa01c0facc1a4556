# Everything but main, so that unit tests can link it.
add_library(lockstep_cli STATIC
    bench/bench.c bench/completions.c bench/grpc_target.c bench/http_target.c bench/report.c
    bench/timeline.c
    client/api.c client/connection.c client/credentials.c client/field_flags.c client/formats.c
    client/input.c client/options.c client/patience.c client/records.c client/reply.c client/show.c
    generate/answer.c generate/chat.c generate/generate.c generate/resume.c
    hub/adapter_base.c hub/cache.c hub/download.c hub/environment.c hub/files.c hub/hub.c hub/names.c
    hub/pull.c hub/remote.c hub/setback.c hub/snapshot.c
    score/results.c score/score.c
    serve/child.c serve/link_folder.c serve/lora_modules.c serve/restarts.c serve/serve.c serve/supervisor.c
    terminal/painter.c terminal/progress.c terminal/style.c
    verify/classifier.c verify/compare.c verify/probes.c verify/sequel.c verify/trial.c
    verify/verify.c)
target_link_libraries(lockstep_cli PUBLIC
    lockstep_common lockstep_credentials lockstep_link_key lockstep_proto PkgConfig::curl PkgConfig::grpc
    PkgConfig::sodium)

add_executable(lockstep main.c)
target_link_libraries(lockstep PRIVATE lockstep_cli)
