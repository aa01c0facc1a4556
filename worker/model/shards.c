#include "worker/model/shards.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/file.h"
#include "common/json.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "common/upload_files.h"
#include "worker/model/folder.h"
#include "worker/model/stored_file.h"
#include "worker/torch/state_dict.h"

/* In the order in which transformers looks for them. */
static const char *const listing_names[] = {"model.safetensors", "model.safetensors.index.json",
                                            "pytorch_model.bin", "pytorch_model.bin.index.json"};

static bool matches(const char *name, const char *pattern)
{
    return fnmatch(pattern, name, 0) == 0;
}

bool shard_read(const struct shard *shard, uint64_t offset_bytes, size_t bytes, void *to, struct error *err)
{
    return stored_file_read(shard->descriptor, shard->data_offset_bytes + offset_bytes, bytes, to, err) ||
           error_prefix(err, "%s", shard->path);
}

static struct file_version version_of(const struct stat *status)
{
    return (struct file_version){status->st_ino, (uint64_t)status->st_size, (uint64_t)status->st_mtim.tv_sec,
                                 (uint64_t)status->st_mtim.tv_nsec};
}

bool shard_is_unchanged(const struct shard *shard)
{
    struct stat status;
    if (fstat(shard->descriptor, &status) != 0) return false;
    const struct file_version now = version_of(&status);
    return memcmp(&now, &shard->version, sizeof now) == 0;
}

static bool read_safetensors_header(struct shard *shard, uint64_t file_bytes, struct arena *arena,
                                    struct error *err)
{
    char start[STORED_FILE_START_BYTES];
    const size_t start_bytes = MIN(sizeof start, file_bytes);
    size_t header_bytes = 0;
    if (!stored_file_read(shard->descriptor, 0, start_bytes, start, err) ||
        !safetensors_header_bytes((struct span){start, start_bytes}, file_bytes, &header_bytes, err))
        return false;
    shard->data_offset_bytes = sizeof(uint64_t) + header_bytes;
    char *json = NEW_ARRAY(char, header_bytes);
    const bool ok =
        stored_file_read(shard->descriptor, sizeof(uint64_t), header_bytes, json, err) &&
        safetensors_parse_header((struct span){json, header_bytes}, file_bytes - shard->data_offset_bytes,
                                 arena, &shard->header, err);
    free(json);
    return ok;
}

static bool read_header(struct shards *shards, struct shard *shard, struct error *err)
{
    struct stat status;
    if (fstat(shard->descriptor, &status) != 0 || !S_ISREG(status.st_mode))
        return error_set(err, ERROR_INVALID, "not a regular file");
    shard->version = version_of(&status);
    const uint64_t file_bytes = shard->version.bytes;
    const bool pickled = matches(shards->listing, "*.bin") || (matches(shards->listing, "*.bin.index.json") &&
                                                               !matches(shard->path, "*.safetensors"));
    return pickled ? state_dict_read(shard->descriptor, file_bytes, &shards->arena, &shard->header, err)
                   : read_safetensors_header(shard, file_bytes, &shards->arena, err);
}

static const char *path_in(struct shards *shards, const char *folder, const char *name)
{
    return arena_format(&shards->arena, "%s/%s", folder, name);
}

static bool add_shard(struct shards *shards, const char *path, struct error *err)
{
    for (size_t i = 0; i < shards->count; i++)
        if (strcmp(shards->items[i].path, path) == 0) return true;
    if (shards->count == MAX_SHARDS)
        return error_set(err, ERROR_INVALID, "%s: names more than %d files", shards->listing, MAX_SHARDS);
    const int descriptor =
        open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* A pipe must not stall the start. */
    if (descriptor < 0 && errno == ENOENT)
        return error_set(err, ERROR_NOT_FOUND, "%s: missing, though the index names it; download it again",
                         path);
    if (descriptor < 0) return error_set(err, ERROR_INVALID, "%s: %s", path, strerror(errno));
    struct shard *shard = &shards->items[shards->count++];
    *shard = (struct shard){.path = path, .descriptor = descriptor};
    return read_header(shards, shard, err) || error_prefix(err, "%s", path);
}

/* Whether a path leads to a file within the folder that it starts from, links aside. */
static bool stays_within(struct span path)
{
    return path.size > 0 && strlen(path.data) == path.size && path.data[0] != '/' &&
           !matches(path.data, "../*") && !strstr(path.data, "/../");
}

static bool add_indexed_shards(struct shards *shards, const char *folder, struct json_object *map,
                               struct error *err)
{
    if (!json_object_is_type(map, json_type_object))
        return error_set(err, ERROR_INVALID, "%s: weight_map: must be an object", shards->listing);
    json_object_object_foreach(map, tensor, file) {
        const struct span name = json_span(file);
        if (!stays_within(name))
            return error_set(err, ERROR_INVALID,
                             "%s: weight_map: %.200s: must name a file within the model's folder",
                             shards->listing, tensor);
        if (!add_shard(shards, path_in(shards, folder, name.data), err)) return false;
    }
    return true;
}

bool shards_open_file(struct shards *shards, const char *folder, const char *name, struct error *err)
{
    shards->listing = path_in(shards, folder, name);
    if (!matches(name, "*.index.json")) return add_shard(shards, shards->listing, err);
    struct json_object *index = json_read_object(folder, name, err);
    const bool ok = index && add_indexed_shards(shards, folder, json_member(index, "weight_map"), err);
    json_object_put(index);
    return ok;
}

static bool open_usual(struct shards *shards, const char *folder, struct error *err)
{
    for (size_t i = 0; i < COUNT_OF(listing_names); i++)
        if (file_exists(path_in(shards, folder, listing_names[i])))
            return shards_open_file(shards, folder, listing_names[i], err);
    return error_set(err, ERROR_NOT_FOUND,
                     "%s/%s: missing, and so are %s and their indexes; download the model's weights", folder,
                     listing_names[0], listing_names[2]);
}

static bool open_named(struct shards *shards, const char *folder, struct span name, struct error *err)
{
    if (!stays_within(name) || !(matches(name.data, "*.safetensors") || matches(name.data, "*.bin") ||
                                 matches(name.data, "*.index.json")))
        return error_set(
            err, ERROR_INVALID,
            "%s/config.json: transformers_weights: must name a file of weights, or their index, within "
            "the model's folder",
            folder);
    const char *path = path_in(shards, folder, name.data);
    if (file_exists(path)) return shards_open_file(shards, folder, name.data, err);
    return error_set(err, ERROR_NOT_FOUND, "%s: missing, though transformers_weights in config.json names it",
                     path);
}

static bool add_uploaded(struct shards *shards, const char *folder, const char *name,
                         enum shard_origin origin, struct error *err)
{
    if (!shards_open_file(shards, folder, name, err)) return false;
    shards->items[shards->count - 1].origin = origin;
    return true;
}

static bool open_whole(struct shards *shards, const char *folder, enum shard_origin if_uploaded,
                       struct error *err)
{
    if (file_exists(path_in(shards, folder, UPLOAD_TENSORS_FILE)))
        return add_uploaded(shards, folder, UPLOAD_TENSORS_FILE, if_uploaded, err);
    struct config_file config;
    if (!folder_read_config(folder, &config, err) && err->kind != ERROR_NOT_FOUND) return false;
    struct json_object *name = json_member(config.json, "transformers_weights");
    const bool ok = name ? open_named(shards, folder, json_span(name), err) : open_usual(shards, folder, err);
    json_object_put(config.json);
    return ok;
}

static bool open_base(struct shards *shards, const char *base, struct error *err)
{
    if (open_whole(shards, base, SHARD_UPLOADED_EARLIER, err)) return true;
    const struct error cause = *err;
    return error_set(err, ERROR_PRECONDITION, "the model underneath a partial upload cannot be read: %s",
                     cause.message);
}

bool shards_open(struct shards *shards, const char *folder, struct error *err)
{
    char base[PATH_MAX] = {0};
    if (readlink(path_in(shards, folder, UPLOAD_BASE_LINK), base, sizeof base - 1) < 0)
        return open_whole(shards, folder, SHARD_UPLOADED, err);
    if (!open_base(shards, base, err)) return false;
    const size_t base_count = shards->count;
    const bool ok = add_uploaded(shards, folder, UPLOAD_EARLIER_FILE, SHARD_UPLOADED_EARLIER, err) &&
                    add_uploaded(shards, folder, UPLOAD_TENSORS_FILE, SHARD_UPLOADED, err);
    shards->overlay_count = shards->count - base_count;
    return ok;
}

void shards_close(struct shards *shards)
{
    for (size_t i = 0; i < shards->count; i++) close(shards->items[i].descriptor);
    shards->count = shards->overlay_count = 0;
    arena_free(&shards->arena);
}
