/* Memory, the kernels that only move it, and recorded work. */
#include "tests/kernels/cases/cases.h"
#include "tests/kernels/device.h"

static uint32_t *random_words(struct trial *trial, size_t count)
{
    uint32_t *words = TRIAL_ARRAY(trial, uint32_t, count);
    for (size_t i = 0; i < count; i++) words[i] = random_word(trial);
    return words;
}

static void expect_device_words(struct trial *trial, const char *what, const void *words, size_t count)
{
    expect_words(trial, what, device_read(trial, words, count * sizeof(uint32_t)), count);
}

/* The second allocation may get the first one's memory back. */
static void check_memory(struct trial *trial, const void *unused)
{
    (void)unused;
    enum { WORDS = 1001, BYTES = WORDS * sizeof(uint32_t) };
    struct backend *backend = trial->backend;
    REQUIRE(trial, backend->ops->free_bytes(backend) > 0);
    for (int round = 0; round < 2; round++) {
        uint32_t *memory = backend->ops->allocate(backend, BYTES, &trial->reason);
        uint32_t *staging = backend->ops->allocate_staging(backend, BYTES, &trial->reason);
        REQUIRE(trial, memory && staging && (uintptr_t)memory % 256 == 0);
        expect_device_words(trial, "new memory", memory, WORDS);
        for (uint32_t i = 0; i < WORDS; i++) staging[i] = random_word(trial);
        device_write(trial, memory + 1, staging, BYTES - sizeof(uint32_t));
        expect_device_words(trial, "uploaded memory", memory, WORDS);
        backend->ops->release_staging(backend, staging);
        backend->ops->release(backend, memory);
    }
}

/* Distinct indices below `limit`, a sixth of which are UINT32_MAX. */
static uint32_t *random_indices(struct trial *trial, uint32_t limit)
{
    uint32_t *indices = random_permutation(trial, limit);
    for (uint32_t i = 0; i < limit; i++)
        if (random_below(trial, 6) == 0) indices[i] = UINT32_MAX;
    return indices;
}

enum { TABLE_WORDS = 900, UPDATES = 333, UPDATE_BYTES = UPDATES * sizeof(struct word_update) };

static struct word_update *random_updates(struct trial *trial)
{
    const uint32_t *indices = random_indices(trial, TABLE_WORDS);
    struct word_update *updates = TRIAL_ARRAY(trial, struct word_update, UPDATES);
    for (uint32_t i = 0; i < UPDATES; i++) updates[i] = (struct word_update){indices[i], random_word(trial)};
    return updates;
}

struct recorded_update {
    struct backend *backend;
    struct update_args args;
};

static void run_update(void *context)
{
    const struct recorded_update *update = context;
    update->backend->ops->update(update->backend, &update->args);
}

/* Round 0 runs directly. The others take turns between two records, with new updates each time. */
static void check_update(struct trial *trial, const void *unused)
{
    (void)unused;
    struct backend *backend = trial->backend;
    device_demand(trial, (struct backend_demand){.rows = 1});
    uint32_t *words = device_output(trial, NULL, TABLE_WORDS * sizeof(uint32_t));
    struct word_update *updates = device_output(trial, NULL, UPDATE_BYTES);
    for (uint32_t round = 0; round < 7; round++) {
        const uint32_t key = round % 2;
        struct recorded_update update = {backend, {words, updates, key ? UPDATES : UPDATES / 2}};
        device_write(trial, updates, random_updates(trial), UPDATE_BYTES);
        if (round > 0 && backend->ops->replay)
            backend->ops->replay(backend, key, run_update, &update);
        else
            run_update(&update);
        expect_device_words(trial, "updated words", words, TABLE_WORDS);
    }
}

struct copy_shape {
    uint32_t rows, row_bytes;
    uint32_t gap_bytes; /* Before each row: once in the source, and twice in the destination. */
};

static void check_copy(struct trial *trial, const void *argument)
{
    const struct copy_shape *shape = argument;
    const size_t from_stride = shape->row_bytes + shape->gap_bytes,
                 to_stride = from_stride + shape->gap_bytes;
    const size_t words = shape->rows * to_stride / sizeof(uint32_t) + 1;
    device_demand(trial, (struct backend_demand){.rows = shape->rows});
    char *to = device_output(trial, NULL, words * sizeof(uint32_t));
    const char *from = (const char *)device_words(trial, random_words(trial, words), words);
    const struct copy_args args = {to + 2 * shape->gap_bytes,
                                   from + shape->gap_bytes,
                                   to_stride,
                                   from_stride,
                                   shape->row_bytes,
                                   shape->rows};
    trial->backend->ops->copy(trial->backend, &args, 1);
    expect_device_words(trial, "copy", to, words);
}

/* Rectangles of different sizes, side by side in the destination. Their widths are multiples of the unit. */
static void check_copies(struct trial *trial, const void *argument)
{
    enum { MOST_ROWS = 5, MOST_UNITS = 600 };
    const size_t unit_bytes = *(const size_t *)argument, part_bytes = MOST_UNITS * unit_bytes;
    const size_t words = MAX_COPIES * MOST_ROWS * part_bytes / sizeof(uint32_t);
    device_demand(trial, (struct backend_demand){.rows = MOST_ROWS});
    char *to = device_output(trial, NULL, words * sizeof(uint32_t));
    const char *from = (const char *)device_words(trial, random_words(trial, words), words);
    struct copy_args copies[MAX_COPIES];
    for (size_t i = 0, column = 0; i < MAX_COPIES; column += copies[i++].row_bytes) {
        copies[i] = (struct copy_args){.to = to + column,
                                       .from = from + i * MOST_ROWS * part_bytes,
                                       .to_stride_bytes = MAX_COPIES * part_bytes,
                                       .from_stride_bytes = part_bytes,
                                       .row_bytes = unit_bytes * (i == 3 ? MOST_UNITS : 16 + 7 * i),
                                       .rows = 1 + (uint32_t)i % MOST_ROWS};
    }
    trial->backend->ops->copy(trial->backend, copies, MAX_COPIES);
    expect_device_words(trial, "copies", to, words);
}

static void check_move(struct trial *trial, const void *columns)
{
    enum { ITEMS = 37, WIDTH = 301, TO_SIDE = 310, FROM_SIDE = 305 }; /* Both areas are square. */
    device_demand(trial, (struct backend_demand){.rows = TO_SIDE});
    struct move_args args = {.to_stride = TO_SIDE,
                             .from_stride = FROM_SIDE,
                             .count = ITEMS,
                             .width = WIDTH,
                             .columns = *(const bool *)columns};
    args.from = device_floats(trial, random_floats(trial, FROM_SIDE * FROM_SIDE, 1), FROM_SIDE * FROM_SIDE);
    for (uint32_t lists = 0; lists < 4; lists++) {
        args.to = device_output(trial, NULL, sizeof(float) * TO_SIDE * TO_SIDE);
        args.to_index = lists & 1 ? device_words(trial, random_indices(trial, TO_SIDE), ITEMS) : NULL;
        args.from_index = lists & 2 ? device_words(trial, random_indices(trial, FROM_SIDE), ITEMS) : NULL;
        trial->backend->ops->move(trial->backend, &args);
        expect_device_words(trial, "moved items", args.to, TO_SIDE * TO_SIDE);
    }
}

const struct kernel_case transfer_cases[] = {
    {"memory", SIZE_SMALL, check_memory, NULL},
    {"update", SIZE_SMALL, check_update, NULL},
    {"copy/aligned", SIZE_SMALL, check_copy, &(const struct copy_shape){19, 4112, 16}},
    {"copy/words", SIZE_SMALL, check_copy, &(const struct copy_shape){7, 1028, 4}},
    {"copy/halves", SIZE_SMALL, check_copy, &(const struct copy_shape){5, 70, 6}},
    {"copy/bytes", SIZE_SMALL, check_copy, &(const struct copy_shape){3, 33, 1}},
    {"copy/whole", SIZE_SMALL, check_copy, &(const struct copy_shape){1, 300000, 0}},
    {"copy/several", SIZE_SMALL, check_copies, &(const size_t){16}},
    {"copy/several-ragged", SIZE_SMALL, check_copies, &(const size_t){2}},
    {"move/rows", SIZE_SMALL, check_move, &(const bool){false}},
    {"move/columns", SIZE_SMALL, check_move, &(const bool){true}},
    {0},
};
