/* The settings that the hub's own client reads from the environment, under the same names. */
#pragma once

#include "common/error.h"

struct hub_environment {
    char *endpoint; /* Without a slash at the end. */
    char *cache_folder;
    char *token;           /* NULL if there is none to send. Never log it. */
    bool withholds_token;  /* HF_HUB_DISABLE_IMPLICIT_TOKEN */
    const char *offline;   /* The variable that forbids requests, or NULL. */
    long question_seconds; /* The longest wait for what the hub knows of a file, */
    long stall_seconds;    /* and for the next bytes of a download. */
    bool hides_progress, avoids_symlinks;
};

/* Release it with hub_environment_free, also after a failure. */
bool hub_environment_read(struct hub_environment *environment, struct error *err);
void hub_environment_free(struct hub_environment *environment);

/* NULL if the variable is unset or empty. */
const char *environment_value(const char *name);
