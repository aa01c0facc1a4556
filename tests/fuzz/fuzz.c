#include "tests/fuzz/fuzz.h"

#include "common/memory.h"
#include "common/numbers.h"
#include "common/utf8.h"

static char *parts[24];
static size_t part_count;

struct span fuzz_take_part(struct span *input)
{
    const struct span separator = span_of("\n====\n");
    const char *end = memmem(input->data, input->size, separator.data, separator.size);
    const size_t size = end ? (size_t)(end - input->data) : input->size;
    CHECK(part_count < COUNT_OF(parts));
    char *part = parts[part_count++] = memory_duplicate(input->data, size);
    *input = span_from(*input, size + separator.size);
    return (struct span){part, size};
}

void fuzz_check_refusal(const struct error *err)
{
    const struct span message = span_of(err->message);
    CHECK(err->kind != ERROR_NONE && err->kind != ERROR_INTERNAL);
    CHECK(message.size > 0 && utf8_valid(message));
    for (size_t i = 0; i < message.size; i++) CHECK((uint8_t)message.data[i] >= ' ');
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_one((struct span){(const char *)data, size});
    while (part_count > 0) free(parts[--part_count]);
    return 0;
}
