/* The folder of --link-dir, which a cleaner of temporary files may remove under a running server. */
#pragma once

#include <sys/types.h>

#include "common/error.h"

struct link_dir {
    const char *path; /* Borrowed. */
    uid_t owner;      /* When the server started. */
};

struct link_dir link_dir_note(const char *path);

/* Makes it again if it has gone. Refuses one that another user has put in its place, since whoever listens
 * there commands the workers. */
bool link_dir_restore(struct link_dir folder, struct error *err);
