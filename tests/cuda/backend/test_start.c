/* What a start makes of the self-test's verdict, which these tests dictate. */
#include "tests/cuda/backend/fixture.h"

static bool passes_with_wgmma, passes_without;

// NOLINTBEGIN(bugprone-reserved-identifier): the name is the linker's.
bool __wrap_cuda_self_test(struct backend *backend, struct error *err);

bool __wrap_cuda_self_test(struct backend *backend, struct error *err)
{
    if (device_of(backend)->has_wgmma ? passes_with_wgmma : passes_without) return true;
    return error_set(err, ERROR_INTERNAL, "matmul: row 7 has other bits");
}
// NOLINTEND(bugprone-reserved-identifier)

START_TEST(a_card_serves_without_wgmma_if_only_that_fails)
{
    passes_with_wgmma = passes_without = true;
    struct backend *sound = open_backend(true);
    passes_with_wgmma = false;
    struct backend *other = open_backend(true);
    ck_assert(device_of(sound)->has_wgmma && !device_of(other)->has_wgmma);
    ck_assert_str_eq(other->arithmetic, sound->arithmetic);
    sound->ops->destroy(sound);
    other->ops->destroy(other);
}
END_TEST

START_TEST(a_card_that_fails_either_way_does_not_serve)
{
    struct error err = {0};
    passes_with_wgmma = passes_without = false;
    ck_assert_ptr_null(cuda_backend_create(&(struct cuda_options){0}, &err));
    expect_message(&err, "failed its self-test, and will not serve: matmul: row 7 has other bits");
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, a_card_serves_without_wgmma_if_only_that_fails);
    tcase_add_test(tests, a_card_that_fails_either_way_does_not_serve);
}
