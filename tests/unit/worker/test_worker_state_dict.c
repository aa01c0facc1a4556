/* Whatever is done to a file that torch saved, its reader stays within bounds. */
#include <sys/mman.h>
#include <unistd.h>

#include "common/file.h"
#include "common/memory.h"
#include "tests/unit/unit.h"
#include "tests/unit/worker/support.h"
#include "worker/model/checkpoint.h"
#include "worker/torch/state_dict.h"

/* The pickle lies within so many bytes of the start, and the directory within as many of the end. */
enum { STRUCTURE_BYTES = 2000, TRIALS = 5000, SAVED_TENSORS = 15 };

static struct buffer saved;
static int descriptor;

static void put(size_t offset, const char *bytes, size_t count)
{
    ck_assert_int_eq(pwrite(descriptor, bytes, count, (off_t)offset), count);
}

static void open_copy(void)
{
    struct error err;
    ck_assert(file_read(GOLDEN_FOLDER "/eagle/fitted-eagle3/pytorch_model.bin", 1 << 20, &saved, &err));
    descriptor = memfd_create("pytorch_model.bin", 0);
    put(0, saved.data, saved.size);
}

static void close_copy(void)
{
    close(descriptor);
    buffer_free(&saved);
}

/* Returns 0 if the file is refused. */
static size_t count_tensors(size_t file_bytes)
{
    struct arena arena = {0};
    struct safetensors_header header;
    struct error err = {0};
    if (!state_dict_read(descriptor, file_bytes, &arena, &header, &err)) {
        ck_assert(err.kind == ERROR_INVALID || err.kind == ERROR_UNSUPPORTED);
        header.count = 0;
    }
    bool within_file = true;
    for (size_t i = 0; i < header.count; i++) {
        const struct stored_tensor *tensor = &header.tensors[i];
        within_file &= tensor->offset_bytes <= file_bytes &&
                       (tensor->strided || tensor->bytes <= file_bytes - tensor->offset_bytes);
    }
    ck_assert(within_file);
    arena_free(&arena);
    return header.count;
}

START_TEST(only_the_whole_file_is_read)
{
    ck_assert_uint_eq(count_tensors(saved.size), SAVED_TENSORS);
    for (size_t bytes = 0; bytes < STRUCTURE_BYTES; bytes++) {
        ck_assert_uint_eq(count_tensors(bytes), 0);
        ck_assert_uint_eq(count_tensors(saved.size - 1 - bytes), 0);
    }
}

START_TEST(damaged_bytes_are_refused_or_leave_tensors_within_the_file)
{
    uint64_t random = 1;
    uint32_t refusals = 0;
    for (uint32_t trial = 0; trial < TRIALS; trial++) {
        const size_t count = 1 + random_below(&random, 4), distance = random_below(&random, STRUCTURE_BYTES);
        const size_t offset = trial % 2 ? distance : saved.size - count - distance;
        const uint64_t damage = trial % 5 ? random_next(&random) : UINT64_MAX;
        put(offset, (const char *)&damage, count);
        refusals += count_tensors(saved.size) == 0;
        put(offset, saved.data + offset, count);
    }
    ck_assert(refusals > TRIALS / 4 && refusals < TRIALS);
}

static void assert_holds(struct tensor_source *source, const char *name, struct tensor_shape shape,
                         const float *expected)
{
    struct tensor tensor = {.shape = shape};
    struct error err;
    float numbers[6];
    const size_t bytes = sizeof *numbers * shape.rows * (shape.columns ? shape.columns : 1);
    ck_assert_msg(source->find(source, name, &tensor, &err) &&
                      source->read(source, &tensor, 0, bytes, numbers, &err),
                  "%s", err.message);
    ck_assert_msg(memcmp(numbers, expected, bytes) == 0, "%s", name);
}

/* torch saved these views in each of its formats. The first two share a storage of the doubles 0 to 15. */
START_TEST(views_are_read_row_by_row)
{
    char folder[] = "/tmp/lockstep-test-XXXXXX";
    ck_assert_ptr_nonnull(mkdtemp(folder));
    char *path = string_format("%s/pytorch_model.bin", folder);
    ck_assert_int_eq(symlink(_i ? GOLDEN_FOLDER "/../fuzz/corpus/pickle/views_unzipped"
                                : GOLDEN_FOLDER "/../fuzz/corpus/pickle/views",
                             path),
                     0);
    struct model_spec spec = tiny_spec;
    struct error err;
    struct checkpoint *checkpoint =
        checkpoint_open(folder, &spec, (struct checkpoint_options){.types = "f32"}, &err);
    ck_assert(unlink(path) == 0 && rmdir(folder) == 0);
    free(path);
    ck_assert_msg(checkpoint, "%s", err.message);
    struct tensor_source *source = checkpoint_source(checkpoint);
    assert_holds(source, "transposed", (struct tensor_shape){3, 2}, (const float[]){1, 4, 2, 5, 3, 6});
    assert_holds(source, "columns", (struct tensor_shape){3, 2}, (const float[]){5, 6, 9, 10, 13, 14});
    assert_holds(source, "gaps", (struct tensor_shape){4, 0}, (const float[]){1, 3, 5, 7});
    assert_holds(source, "repeated", (struct tensor_shape){2, 2}, (const float[]){7, 7, 7, 7});
    checkpoint_close(checkpoint);
}

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, open_copy, close_copy);
    tcase_add_loop_test(tests, views_are_read_row_by_row, 0, 2);
    tcase_add_test(tests, only_the_whole_file_is_read);
    tcase_add_test(tests, damaged_bytes_are_refused_or_leave_tensors_within_the_file);
}
