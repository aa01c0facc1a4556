/* The private folder that holds the sockets between a router and its workers. */
#pragma once

#include "common/settings.h"

/* Only this user may enter it, and its path leaves room for a socket's name. The caller frees the path. */
char *link_folder_create(struct error *err);

void link_folder_remove(const char *path);

/* Makes the folder if it is missing, and marks `part` as running there until the returned descriptor is
 * closed or the process ends. Returns -1 on failure, as when another process runs that part. */
int link_folder_claim(const char *path, enum serve_part part, struct error *err);

/* Whether the file of `claim` is still the one in the folder. */
bool link_folder_holds(const char *path, int claim);

/* Whether another process, in whatever container, has claimed the router in the folder of `claim`. */
bool link_folder_has_router(int claim);

/* The same, before this process has a claim: it would end one. */
bool link_folder_finds_router(const char *path);
