/* The flags of the subcommands that talk to a server. */
#pragma once

#include "cli/client/field_flags.h"

enum client_audience { FOR_GENERATE = 1, FOR_CHAT = 2, FOR_SCORE = 4, FOR_VERIFY = 8, FOR_BENCH = 16 };

enum input_format { FORMAT_AUTO, FORMAT_TEXT, FORMAT_JSON_LINES };

struct client_options {
    const char *server;
    const char *model; /* May be NULL. */
    const char *api_key_file, *tls_ca, *tls_cert, *tls_key;
    bool tls;
    uint32_t resume_seconds;
    const char *file;
    bool json;
    uint32_t top_logprobs;
    uint64_t seed;

    struct {
        const char *system;
        uint32_t max_tokens;
        union field_value fields[MAX_REQUEST_FIELDS];
    } generate; /* And chat. */

    struct {
        const char *prompt;
        uint32_t format; /* enum input_format */
        uint32_t streams;
    } score;

    struct {
        uint32_t requests, tokens;
    } verify;

    struct {
        const char *url;
        uint32_t streams, requests, prompt_tokens, output_tokens;
        float temperature;
    } bench;
};

struct flag_table client_flags(uint32_t audience);

/* The fields of a `struct command` that takes these flags. */
#define CLIENT_FLAGS(who) \
    .flags = client_flags, .audience = (who), .options_bytes = sizeof(struct client_options)

bool client_flag_given(const struct invocation *invocation, const char *name);

/* --seed, or a random number that is short enough to type. */
uint64_t client_seed(const struct invocation *invocation);
