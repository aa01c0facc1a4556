/* The open files of a folder's weights: one of safetensors or of torch.save, or those that an index names. */
#pragma once

#include "worker/model/safetensors.h"

enum { MAX_SHARDS = 512 };

struct file_version {
    uint64_t inode, bytes, written_seconds, written_nanoseconds;
};

enum shard_origin { SHARD_SAVED, SHARD_UPLOADED_EARLIER, SHARD_UPLOADED };

struct shard {
    const char *path;
    enum shard_origin origin;
    int descriptor;
    struct file_version version; /* When it was opened. */
    uint64_t data_offset_bytes;
    struct safetensors_header header;
};

/* A zeroed one is empty. */
struct shards {
    const char *listing; /* The path of the file that says which tensors there are. */
    struct shard items[MAX_SHARDS];
    size_t count;
    size_t overlay_count; /* So many of the last are a partial upload's; see overlay.h. */
    struct arena arena;
};

/* Opens those that transformers would, or an upload's. Errors begin with a file's path. Close it even after
 * one. */
bool shards_open(struct shards *shards, const char *folder, struct error *err);
/* The same for the file of weights, or the index, that has this name. */
bool shards_open_file(struct shards *shards, const char *folder, const char *name, struct error *err);
void shards_close(struct shards *shards);

/* Reads bytes of the shard's data. */
bool shard_read(const struct shard *shard, uint64_t offset_bytes, size_t bytes, void *to, struct error *err);

bool shard_is_unchanged(const struct shard *shard);
