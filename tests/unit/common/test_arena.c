#include "common/arena.h"
#include "common/numbers.h"
#include "tests/unit/unit.h"

enum { ALLOCATIONS = 5 };

static const size_t sizes[] = {1, 300, 20000, 100000, 1 << 20};

START_TEST(a_cleared_arena_gives_zeroed_memory_again)
{
    struct arena arena = {0};
    for (int round = 0; round < 4; round++) {
        for (int i = 0; i < ALLOCATIONS; i++) {
            char *memory = ARENA_ARRAY(&arena, char, sizes[_i]);
            ck_assert(memory[0] == 0 && memcmp(memory, memory + 1, sizes[_i] - 1) == 0);
            memset(memory, 0xff, sizes[_i]);
        }
        arena_clear(&arena);
        ck_assert_uint_eq(arena.used_bytes, 0);
    }
    arena_free(&arena);
}
END_TEST

START_TEST(a_cleared_arena_has_room_for_the_same_allocations)
{
    struct arena arena = {0};
    for (int round = 0; round < 3; round++) {
        const struct arena_page *kept = arena.pages;
        for (int i = 0; i < ALLOCATIONS; i++) ARENA_ARRAY(&arena, char, sizes[_i]);
        ck_assert(round == 0 || arena.pages == kept);
        arena_clear(&arena);
    }
    arena_free(&arena);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_cleared_arena_gives_zeroed_memory_again, 0, COUNT_OF(sizes));
    tcase_add_loop_test(tests, a_cleared_arena_has_room_for_the_same_allocations, 0, 3);
}
