/* This router's part of --spool-dir: a folder that it keeps locked, with one folder in it for each upload.
 * Any thread. */
#pragma once

#include <stdint.h>
#include <sys/uio.h>

#include "common/settings.h"
#include "common/span.h"

struct spool;

/* Makes --spool-dir if it is missing, and removes what routers that have died left there. */
struct spool *spool_create(const struct settings *settings, struct error *err);

/* Every folder must have been released. Takes NULL. */
void spool_destroy(struct spool *spool);

/* Waits until the folders that have been released are gone. */
void spool_await_removals(struct spool *spool);

struct spool_folder;

/* An empty one. The caller releases it. */
struct spool_folder *spool_folder_create(struct spool *spool, struct error *err);

/* For one more owner, who releases it too. */
struct spool_folder *spool_folder_share(struct spool_folder *folder);

/* The last release has it removed, and does not wait for that. Takes NULL. */
void spool_folder_release(struct spool_folder *folder);

/* Absolute, and without links. */
const char *spool_folder_path(const struct spool_folder *folder);

/* Gives the descriptor of a new file, for which --max-spool-mib and the disk have room, or -1. */
int spool_folder_open(struct spool_folder *folder, const char *name, uint64_t bytes, struct error *err);

bool spool_folder_write(struct spool_folder *folder, const char *name, struct span text, struct error *err);

/* Writes the configuration that --model had at the start. All weights that are served agree with it. */
bool spool_folder_write_configuration(struct spool_folder *folder, struct error *err);

/* Writes all of the pieces, which it may alter, to such a file. */
bool spool_write(int descriptor, struct iovec *pieces, size_t count, struct error *err);

/* Fills `err` from errno, after a file could not be written, and returns false. */
bool spool_fail(struct error *err);
