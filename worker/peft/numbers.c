#include "worker/peft/numbers.h"

#include "common/numbers.h"
#include "kernels/math/formats.h"
#include "worker/model/cast.h"

/* A piece is checked while the cache holds it. */
enum { PIECE_NUMBERS = 32 << 10, BLOCK = 64 };

static uint32_t is_not_finite(float number)
{
    return (float_to_bits(number) & FLOAT_INFINITY_BITS) == FLOAT_INFINITY_BITS;
}

static bool all_finite(const float *numbers, size_t count)
{
    uint32_t found = 0;
    for (; count >= BLOCK; count -= BLOCK, numbers += BLOCK) /* Whole blocks become vectors. */
        for (size_t i = 0; i < BLOCK; i++) found |= is_not_finite(numbers[i]);
    for (size_t i = 0; i < count; i++) found |= is_not_finite(numbers[i]);
    return !found;
}

static bool read_piece(struct float_reader *reader, struct stored_matrix matrix, size_t first, size_t count,
                       float *to, struct error *err)
{
    const struct stored_tensor *tensor = matrix.tensor;
    const size_t each = stored_number_bytes(tensor), offset_bytes = first * each, bytes = count * each;
    void *stored = each == sizeof *to ? (void *)to : buffer_at_least(&reader->stored, bytes);
    if (!(tensor->strided
              ? strided_read(&reader->strided, matrix.shard, tensor, offset_bytes, bytes, stored, err)
              : shard_read(matrix.shard, tensor->offset_bytes + offset_bytes, bytes, stored, err)))
        return false;
    const struct cast_args cast = {.from = stored,
                                   .stored = tensor,
                                   .to = to,
                                   .type = NUMBER_F32,
                                   .count = count,
                                   .rounded = tensor->doubles ? &reader->rounded_values : NULL};
    return ((stored == to || cast_numbers(&cast, err)) && all_finite(to, count)) ||
           error_set(err, ERROR_INVALID, "%s: %.200s: holds NaN, or a number that is infinite as a float",
                     matrix.shard->path, tensor->name);
}

bool floats_read(struct float_reader *reader, struct stored_matrix matrix, size_t first, size_t count,
                 float *to, struct error *err)
{
    for (size_t done = 0; done < count; done += PIECE_NUMBERS)
        if (!read_piece(reader, matrix, first + done, MIN(count - done, (size_t)PIECE_NUMBERS), to + done,
                        err))
            return false;
    return true;
}

void float_reader_free(struct float_reader *reader)
{
    strided_free(&reader->strided);
    buffer_free(&reader->stored);
}
