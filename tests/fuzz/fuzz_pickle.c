/* The input is a file as torch.save writes it. A change of the pickle's length seldom leaves the zip around
 * it whole, so an input that begins as a pickle does is put into a zip here, beside two storages. */
#include <sys/mman.h>
#include <unistd.h>

#include "common/buffer.h"
#include "tests/fuzz/stored_tensors.h"
#include "worker/model/strided.h"
#include "worker/torch/state_dict.h"

static void append_number(struct buffer *out, uint64_t number, size_t bytes)
{
    for (size_t i = 0; i < bytes; i++, number >>= 8) buffer_append_byte(out, (char)number);
}

/* The fields that a local header shares with the directory's entry. */
static void append_description(struct buffer *out, const char *name, size_t bytes)
{
    append_number(out, 0, 14); /* Version, flags, method, time and checksum. */
    append_number(out, bytes, 4);
    append_number(out, bytes, 4);
    append_number(out, strlen(name), 2);
    append_number(out, 0, 2); /* No extras. */
}

static void add_member(struct buffer *file, struct buffer *directory, const char *name, struct span contents)
{
    buffer_append_string(directory, "PK\1\2");
    append_number(directory, 0, 2); /* The writer's version. */
    append_description(directory, name, contents.size);
    append_number(directory, 0, 10); /* Comment, disk and attributes. */
    append_number(directory, file->size, 4);
    buffer_append_string(directory, name);

    buffer_append_string(file, "PK\3\4");
    append_description(file, name, contents.size);
    buffer_append_string(file, name);
    buffer_append(file, contents);
}

static void write_zip(struct buffer *file, struct span pickle)
{
    static const char storage[64];
    struct buffer directory = {0};
    add_member(file, &directory, "a/data.pkl", pickle);
    add_member(file, &directory, "a/data/0", (struct span){storage, sizeof storage});
    add_member(file, &directory, "a/data/1", (struct span){storage, 9});
    const size_t directory_offset = file->size;
    buffer_append(file, buffer_span(&directory));
    buffer_append_string(file, "PK\5\6");
    append_number(file, 0, 8); /* Disks and counts. */
    append_number(file, directory.size, 4);
    append_number(file, directory_offset, 4);
    append_number(file, 0, 2); /* No comment. */
    buffer_free(&directory);
}

static void gather_views(const struct shard *shard)
{
    struct strided_reader reader = {0};
    for (size_t i = 0; i < shard->header.count; i++) {
        const struct stored_tensor *tensor = &shard->header.tensors[i];
        if (!tensor->strided || !tensor->usable || tensor->dimensions > 2) continue;
        struct error err;
        char last;
        CHECK(strided_read(&reader, shard, tensor, tensor->bytes - 1, 1, &last, &err) ||
              tensor->bytes > shard->version.bytes);
    }
    strided_free(&reader);
}

static void read_file(struct span file)
{
    const int descriptor = memfd_create("state_dict", 0);
    CHECK(descriptor >= 0 && write(descriptor, file.data, file.size) == (ssize_t)file.size);
    struct arena arena = {0};
    struct safetensors_header header;
    struct error err = {0};
    if (state_dict_read(descriptor, file.size, &arena, &header, &err)) {
        check_stored_tensors(&header, file.size);
        gather_views(&(struct shard){
            .path = "file", .descriptor = descriptor, .version.bytes = file.size, .header = header});
    } else {
        fuzz_check_refusal(&err);
    }
    arena_free(&arena);
    close(descriptor);
}

void fuzz_one(struct span input)
{
    struct buffer zip = {0};
    const bool is_older_format = span_starts_with(input, span_of("\x80\x02\x8a\x0a"));
    if (span_starts_with(input, span_of("\x80")) && !is_older_format) write_zip(&zip, input);
    read_file(zip.size ? buffer_span(&zip) : input);
    buffer_free(&zip);
}
