# Needs only the C library, so that a benchmark can drive it on a machine without packages.
add_library(lockstep_decoder STATIC
    device.c
    draft/eagle_drafter.c draft/follower.c draft/model_drafter.c draft/own_states.c draft/proposer.c
    draft/self_drafter.c
    eagle/forward.c eagle/head.c
    group/gather.c group/split.c
    lora/adapters.c lora/layout.c lora/pool.c lora/targets.c
    model/assembly.c model/decoder.c model/destination.c model/kv_cache.c model/loader.c model/model.c
    model/quantization.c model/rope_cache.c model/rope_frequencies.c model/spec.c model/spec_text.c
    model/state_cache.c model/tensor_names.c
    model/layers/attention.c model/layers/builder.c model/layers/experts.c model/layers/feed_forward.c
    model/layers/delta_net.c
    model/layers/flow.c model/layers/fused.c model/layers/layer_inputs.c model/layers/mlp.c
    step/masking.c step/model_runner.c step/paging.c step/pass.c step/pass_run.c step/plan_check.c
    step/routed.c step/runner_setup.c step/sequences.c step/state_check.c step/states.c)
target_link_libraries(lockstep_decoder PUBLIC lockstep_base)

if(NOT LOCKSTEP_SERVER)
    return()
endif()

# A family is found by its file's name.
file(GLOB family_sources CONFIGURE_DEPENDS model/families/*.c)
list(TRANSFORM family_sources REPLACE ".*/(.*)\\.c" "X(\\1)" OUTPUT_VARIABLE families)
list(JOIN families " " families)
file(CONFIGURE OUTPUT generated/families.h CONTENT "#define FAMILIES(X) ${families}\n")

# The whole program but its CUDA back end, which the tests replace with an emulated one.
add_library(lockstep_worker STATIC
    adapter_loader.c agreement.c caches.c channel.c crossing.c device_choice.c errand.c gpu_presence.c hello.c
    link.c mode.c plan_message.c sizing.c staging.c watchdog.c weights_loader.c worker.c
    eagle/folder.c
    group/group.c
    model/cast.c model/catalog.c model/checkpoint.c model/folder.c model/safetensors.c model/served_types.c
    model/shards.c model/stored_check.c model/stored_file.c model/strided.c model/unused.c
    model/config/config.c model/config/family.c model/config/match.c model/config/reader.c model/config/rope.c
    model/config/classifier.c model/config/usual.c model/config/window.c model/config/wrapper.c
    model/config/hybrid.c
    model/quantized/awq.c model/quantized/compressed_tensors.c model/quantized/gptq.c model/quantized/module.c
    model/quantized/scheme.c model/quantized/unpack.c
    ${family_sources}
    torch/pickle.c torch/saved_tensor.c torch/state_dict.c torch/zip.c)
target_include_directories(lockstep_worker PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_link_libraries(lockstep_worker
    PUBLIC lockstep_decoder lockstep_common lockstep_cpu lockstep_link_key lockstep_proto PkgConfig::xxhash)

add_executable(lockstep-worker main.c)
target_link_libraries(lockstep-worker PRIVATE lockstep_worker lockstep_cuda)

add_subfolders()
