/* The flags of `lockstep serve`, which hands each on to the router or the workers. */
#pragma once

#include "common/flags.h"

enum settings_audience { FOR_SERVE = 1, FOR_ROUTER = 2, FOR_WORKER = 4 };

enum serve_part { PART_BOTH, PART_ROUTER, PART_WORKERS };

enum device_choice { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA };

enum kv_cache_type { KV_CACHE_AUTO, KV_CACHE_F32, KV_CACHE_F16 };

enum quantize { QUANTIZE_NONE, QUANTIZE_INT8, QUANTIZE_INT4 };

enum activations_choice {
    CHOOSE_ACTIVATIONS_AUTO,
    CHOOSE_ACTIVATIONS_F32,
    CHOOSE_ACTIVATIONS_BF16,
    CHOOSE_ACTIVATIONS_INT8
};

enum longrope { LONGROPE_SHORT, LONGROPE_LONG };

enum plan_ahead { PLAN_AHEAD_NEVER, PLAN_AHEAD_AUTO, PLAN_AHEAD_ALWAYS };

/* A count of 0 means that the flag was not given, and the server chooses. */
struct settings {
    const char *model;      /* A name or folder for `serve`; a folder for the others. */
    const char *revision;   /* Of `model` on the hub, or NULL. */
    const char *model_name; /* What clients call the model. NULL: `model`. */
    const char *draft;      /* auto, none, ngram, self, or as `model`. */
    const char *draft_name; /* How GetModel names the drafter. NULL: `draft`. */
    uint32_t draft_tokens;
    bool draft_low_bit;

    struct flag_texts lora_modules; /* Each is NAME=PATH. The path is as `model` is. */
    const char *adapter;            /* NULL, or the folder of the adapter that `model_name` stands for. */
    uint32_t max_loras, max_lora_rank, lora_memory_mib;

    uint32_t dtype;       /* See settings_dtype. */
    uint32_t quantize;    /* enum quantize */
    uint32_t activations; /* enum activations_choice */
    uint32_t longrope;    /* enum longrope */
    uint32_t device;      /* enum device_choice */
    uint32_t tensor_parallel;
    uint32_t threads; /* For each rank. */
    const char *cpu_kernels;
    bool no_cuda_graphs;

    const char *grpc_listen, *http_listen;
    const char *api_key_file, *tls_cert, *tls_key, *tls_client_ca; /* Paths, or NULL. */
    uint32_t max_connections, max_arriving_mib, receive_seconds;   /* Of each port. */
    const char *weights_dir, *admin_key_file;                      /* Paths, or NULL. */
    const char *spool_dir;                                         /* Likewise. */
    const char *callers_file, *caller_header;                      /* Or NULL. */
    uint32_t max_connection_seconds;                               /* 0: no limit. */
    bool grpc_once_ready;
    uint32_t max_spool_mib;
    uint32_t max_open_mib;
    uint32_t drain_delay_seconds, drain_seconds, frozen_seconds;
    uint32_t log_format;    /* enum log_format */
    uint32_t logprobs_mode; /* enum report_mode */
    bool enable_return_routed_experts;
    const char *output_format; /* auto, none, a format's name or a file. */
    bool split_reasoning;

    uint32_t max_context, max_sequences, max_batch_tokens, kv_cache_tokens, state_memory_mib;
    uint32_t promised_context; /* No flag: what the router tells a restarted worker that clients count on. */
    uint32_t kv_cache_type;    /* enum kv_cache_type */
    bool no_prefix_cache;
    const char *kv_events_endpoint, *kv_events_replay_endpoint, *kv_events_topic; /* Or NULL. */
    uint32_t plan_ahead;                                                          /* enum plan_ahead */

    uint32_t part;        /* enum serve_part */
    const char *link_dir; /* A private folder for the sockets between router and ranks. */
    uint32_t hosts, host_index, leader_seconds;
    const char *leader, *link_key_file; /* NULL on one host. */
    uint32_t rank;
};

struct flag_table settings_flags(enum settings_audience audience);

/* Whether `draft` names a model, and not one of the built-in drafters. */
bool settings_draft_is_model(const struct settings *settings);

/* Whether the admin's calls are on. */
bool settings_takes_new_weights(const struct settings *settings);

/* How many adapters the workers can hold, or 0 if none can be loaded. One that has been replaced or unloaded
 * keeps its place until its last request has ended, so there are more places than --max-loras. */
uint32_t settings_adapter_places(const struct settings *settings);

/* "bf16", "f16" or "f32", however --dtype spelled it; NULL for auto. */
const char *settings_dtype(const struct settings *settings);

/* Parses the command line of the router or a worker, and sets the log's format. Returns false with ERROR_NONE
 * after --help. */
bool settings_parse(enum settings_audience audience, int argc, char **argv, struct settings *settings,
                    struct error *err);
