#include "worker/torch/state_dict.h"

#include "common/file.h"
#include "common/numbers.h"
#include "worker/model/stored_file.h"
#include "worker/torch/saved_tensor.h"
#include "worker/torch/zip.h"

struct reading {
    int descriptor;
    uint64_t file_bytes;
    struct arena *kept, scratch;
    struct safetensors_header *header;
    struct saved_tensor *saved; /* For each tensor of `header`. */
    struct zip storages;        /* Named by their keys, in either format. */
};

static bool list_tensors(struct reading *reading, const struct pickled *dict, struct error *err)
{
    if (dict->kind != PICKLED_DICT || dict->count > STATE_DICT_MAX_TENSORS)
        return error_set(err, ERROR_INVALID, "must hold a dict of at most %d tensors",
                         STATE_DICT_MAX_TENSORS);
    struct safetensors_header *header = reading->header;
    header->tensors = ARENA_ARRAY(reading->kept, struct stored_tensor, dict->count);
    reading->saved = ARENA_ARRAY(&reading->scratch, struct saved_tensor, dict->count);
    for (const struct pickled_entry *entry = dict->entries; entry; entry = entry->next) {
        if (entry->value->kind == PICKLED_NONE) continue; /* As a module's _extra_state can be. */
        if (entry->key->kind != PICKLED_STRING || entry->key->text.size > STATE_DICT_MAX_NAME_BYTES)
            return error_set(err, ERROR_INVALID, "a tensor's name must be a string of at most %d bytes",
                             STATE_DICT_MAX_NAME_BYTES);
        struct stored_tensor *tensor = &header->tensors[header->count];
        tensor->name = arena_copy(reading->kept, entry->key->text).data;
        if (!saved_tensor_parse(entry->value, &reading->saved[header->count++], tensor, err))
            return error_prefix(err, "%.200s", tensor->name);
    }
    return true;
}

static const struct zip_member *find_member(const struct zip *zip, struct span name)
{
    for (size_t i = 0; i < zip->count; i++)
        if (span_equal(zip->members[i].name, name)) return &zip->members[i];
    return NULL;
}

static bool place_tensors(const struct reading *reading, struct error *err)
{
    for (size_t i = 0; i < reading->header->count; i++) {
        const struct saved_tensor *saved = &reading->saved[i];
        struct stored_tensor *tensor = &reading->header->tensors[i];
        const struct zip_member *storage = find_member(&reading->storages, saved->storage_key);
        const uint64_t elements = storage ? storage->bytes / saved->element_bytes : 0;
        if (!storage || saved->first > elements || saved->reach > elements - saved->first)
            return error_set(err, ERROR_INVALID,
                             "%.200s: its data is missing or too short; download the file again",
                             tensor->name);
        tensor->offset_bytes = storage->offset_bytes + saved->first * saved->element_bytes;
    }
    return true;
}

static bool read_bytes(struct reading *reading, uint64_t offset_bytes, size_t bytes, struct span *contents,
                       struct error *err)
{
    char *to = ARENA_ARRAY(&reading->scratch, char, bytes);
    *contents = (struct span){to, bytes};
    return stored_file_read(reading->descriptor, offset_bytes, bytes, to, err);
}

static bool refuse_byte_order(struct error *err)
{
    return error_set(err, ERROR_UNSUPPORTED, "byteorder: only little is supported");
}

/* ---- Since PyTorch 1.6: a zip with one folder, which holds data.pkl and data/KEY for each storage */

/* The members below `folder`, or below any if it is NULL, named as from there. */
static struct zip members_within(struct reading *reading, const struct zip *zip, const char *folder)
{
    struct zip within = {.members = ARENA_ARRAY(&reading->scratch, struct zip_member, zip->count)};
    for (size_t i = 0; i < zip->count; i++) {
        struct zip_member member = zip->members[i];
        const char *slash = memchr(member.name.data, '/', member.name.size);
        if (!slash || (folder && !span_starts_with(member.name, span_of(folder)))) continue;
        member.name = span_from(member.name, (size_t)(slash + 1 - member.name.data));
        within.members[within.count++] = member;
    }
    return within;
}

static bool read_member(struct reading *reading, const struct zip_member *member, struct span *contents,
                        struct error *err)
{
    if (member->bytes > PICKLE_MAX_BYTES)
        return error_set(err, ERROR_INVALID, "%.*s: exceeds %d bytes", SPAN_EXCERPT(member->name),
                         PICKLE_MAX_BYTES);
    return read_bytes(reading, member->offset_bytes, member->bytes, contents, err);
}

static bool read_archive(struct reading *reading, struct error *err)
{
    struct zip zip;
    if (!zip_read_directory(reading->descriptor, reading->file_bytes, &reading->scratch, &zip, err))
        return false;
    zip = members_within(reading, &zip, NULL);
    reading->storages = members_within(reading, &zip, "data/");
    const struct zip_member *byte_order = find_member(&zip, span_of("byteorder"));
    const struct zip_member *pickle = find_member(&zip, span_of("data.pkl"));
    struct span order = span_of("little"), code = {0};
    if (!pickle)
        return error_set(err, ERROR_INVALID, "data.pkl: missing, so torch.save did not write this file");
    if ((byte_order && !read_member(reading, byte_order, &order, err)) ||
        !read_member(reading, pickle, &code, err))
        return false;
    if (!span_is(order, "little")) return refuse_byte_order(err);
    const struct pickled *dict = pickle_parse(&code, &reading->scratch, err);
    return dict ? list_tensors(reading, dict, err) : error_prefix(err, "data.pkl");
}

/* ---- Before: pickles in a row, and then each storage after the count of its elements */

/* The first two pickles: a magic number and the version, 1001. */
static const char stream_start[] =
    "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.";

static bool damaged(struct error *err)
{
    return error_set(err, ERROR_INVALID, "truncated or damaged; download the file again");
}

/* 0 if no tensor lies in it. */
static uint64_t storage_element_bytes(const struct reading *reading, struct span key)
{
    for (size_t i = 0; i < reading->header->count; i++)
        if (span_equal(reading->saved[i].storage_key, key)) return reading->saved[i].element_bytes;
    return 0;
}

static bool walk_storages(struct reading *reading, const struct pickled *keys, uint64_t offset_bytes,
                          struct error *err)
{
    if (keys->kind != PICKLED_LIST || keys->count > reading->header->count) return damaged(err);
    struct zip_member *storages = ARENA_ARRAY(&reading->scratch, struct zip_member, keys->count);
    reading->storages = (struct zip){storages, keys->count};
    size_t place = keys->count;
    for (const struct pickled_entry *entry = keys->entries; entry; entry = entry->next)
        storages[--place].name = entry->value->text;
    for (struct zip_member *storage = storages; storage < storages + keys->count; storage++) {
        const uint64_t element_bytes = storage_element_bytes(reading, storage->name);
        uint64_t elements = 0;
        if (!element_bytes || reading->file_bytes - offset_bytes < sizeof elements) return damaged(err);
        if (!stored_file_read(reading->descriptor, offset_bytes, sizeof elements, &elements, err))
            return false;
        storage->offset_bytes = offset_bytes + sizeof elements;
        if (elements > (reading->file_bytes - storage->offset_bytes) / element_bytes) return damaged(err);
        storage->bytes = elements * element_bytes;
        offset_bytes = storage->offset_bytes + storage->bytes;
    }
    return true;
}

/* Its numbers are little-endian whatever machine wrote them, so what it says of that machine is skipped. */
static bool read_stream(struct reading *reading, struct error *err)
{
    struct span start;
    if (!read_bytes(reading, 0, MIN(reading->file_bytes, (uint64_t)PICKLE_MAX_BYTES), &start, err))
        return false;
    struct span code = span_from(start, strlen(stream_start));
    const struct pickled *machine = pickle_parse(&code, &reading->scratch, err);
    const struct pickled *dict = machine ? pickle_parse(&code, &reading->scratch, err) : NULL;
    if (!dict || !list_tensors(reading, dict, err)) return false;
    const struct pickled *keys = pickle_parse(&code, &reading->scratch, err);
    return keys && walk_storages(reading, keys, start.size - code.size, err);
}

/* ---- Either */

static bool read_either(struct reading *reading, struct error *err)
{
    struct span start;
    if (!read_bytes(reading, 0, MIN(reading->file_bytes, (uint64_t)STORED_FILE_START_BYTES), &start, err) ||
        !file_check_not_lfs_pointer(start, err))
        return false;
    if (span_starts_with(start, span_of("PK"))) return read_archive(reading, err);
    if (span_starts_with(start, span_of(stream_start))) return read_stream(reading, err);
    return error_set(
        err, ERROR_UNSUPPORTED,
        "not the zip archive that torch.save writes, nor its older format; save it as safetensors");
}

bool state_dict_read(int descriptor, uint64_t file_bytes, struct arena *arena,
                     struct safetensors_header *header, struct error *err)
{
    *header = (struct safetensors_header){0};
    struct reading reading = {
        .descriptor = descriptor, .file_bytes = file_bytes, .kept = arena, .header = header};
    const bool ok = read_either(&reading, err) && place_tensors(&reading, err);
    arena_free(&reading.scratch);
    return ok;
}
