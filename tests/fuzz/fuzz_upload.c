/* The input is an UploadHeader. The workers must find in the router's file the very tensors that it lists. */
#include "common/message.h"
#include "router/spool/tensor_file.h"
#include "tests/fuzz/stored_tensors.h"

static void check_tensor(const struct stored_tensor *stored, const Lockstep__V1__TensorHeader *sent,
                         const struct listed_tensor *listed)
{
    CHECK(span_is(message_span(sent->name), stored->name));
    CHECK(span_is(message_span(sent->dtype), stored->type_name));
    CHECK(stored->dimensions == sent->n_shape);
    for (size_t i = 0; i < sent->n_shape; i++) CHECK(stored->shape[i] == sent->shape[i]);
    CHECK(stored->offset_bytes == listed->offset_bytes && stored->bytes == listed->bytes);
}

static void read_back(struct span text, const Lockstep__V1__UploadHeader *header,
                      const struct tensor_file *file, struct arena *arena)
{
    struct safetensors_header stored;
    struct error err = {0};
    CHECK(
        safetensors_parse_header(span_from(text, sizeof(uint64_t)), file->data_bytes, arena, &stored, &err));
    check_stored_tensors(&stored, file->data_bytes);
    CHECK(stored.count == header->n_tensors);
    /* Of two spellings the later wins, so the order counts. Empty tensors share an offset, and have none. */
    for (size_t i = 0, last = 0; i < stored.count; i++) {
        size_t sent = 0;
        while (sent < file->count && strcmp(file->tensors[sent].name, stored.tensors[i].name) != 0) sent++;
        CHECK(sent < file->count && tensor_file_has(file, stored.tensors[i].name));
        check_tensor(&stored.tensors[i], header->tensors[sent], &file->tensors[sent]);
        if (stored.tensors[i].bytes == 0) continue;
        CHECK(sent >= last);
        last = sent;
    }
}

void fuzz_one(struct span input)
{
    struct arena arena = {0};
    struct tensor_file file = {0};
    struct buffer text = {0};
    struct error err = {0};
    const Lockstep__V1__UploadHeader *header =
        message_unpack(&lockstep__v1__upload_header__descriptor, input, &arena, &err);
    if (header && tensor_file_read(&file, header, &err) && tensor_file_spell_header(&file, &text, &err))
        read_back(buffer_span(&text), header, &file, &arena);
    else
        fuzz_check_refusal(&err);
    buffer_free(&text);
    tensor_file_free(&file);
    arena_free(&arena);
}
