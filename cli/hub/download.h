/* Brings one file's bytes into the cache. */
#pragma once

#include "cli/hub/remote.h"

struct download {
    struct remote *remote;
    const char *url;
    const struct remote_file *file;
    const char *label; /* For messages and the progress bar. */
    const char *blob_path;
    bool alone; /* No other process of this machine is writing the blob. */
    bool hides_progress;
};

/* Writes a file that no other process writes, going on from what an earlier download left, and renames it
 * once the size and any SHA-256 are right. Does nothing if the blob is there. */
bool download_blob(const struct download *download, struct error *err);
