#include <stdio.h>

#include "common/file.h"
#include "common/numbers.h"
#include "tests/unit/unit.h"

#define BYTES(literal)               \
    {                                \
        literal, sizeof(literal) - 1 \
    }

static bool read_as_text(struct span saved, size_t max_bytes, struct buffer *out, struct error *err)
{
    FILE *file = tmpfile();
    ck_assert_ptr_nonnull(file);
    fwrite(saved.data, 1, saved.size, file);
    fflush(file);
    char path[32];
    snprintf(path, sizeof path, "/dev/fd/%d", fileno(file));
    const bool ok = file_read_text(path, max_bytes, out, err);
    fclose(file);
    return ok;
}

static const struct span savings[] = {
    BYTES("x\xf0\x9f\x98\x80"),
    BYTES("\xef\xbb\xbfx\xf0\x9f\x98\x80"),
    BYTES("\xff\xfex\0\x3d\xd8\x00\xde"),
    BYTES("\xfe\xff\0x\xd8\x3d\xde\x00"),
};

START_TEST(every_marked_encoding_gives_the_same_text)
{
    struct buffer text = {0};
    struct error err;
    ck_assert(read_as_text(savings[_i], 100, &text, &err));
    ck_assert(span_equal(buffer_span(&text), savings[0]));
    buffer_free(&text);
}
END_TEST

static const struct {
    struct span saved;
    const char *cause;
} refusals[] = {
    {BYTES("one\ncaf\xe9\n"), "line 2 is not UTF-8"},
    {BYTES("x\0y\0"), "UTF-16 without a mark"},
    {BYTES("\xff\xfe\x3d\xd8"), "not valid UTF-16 at byte 2"},
    {BYTES("\xff\xfex\0y"), "not valid UTF-16 at byte 4"},
    {BYTES("\xff\xfe\0\0x\0\0\0"), "UTF-32"},
    {BYTES("seventeen bytes.."), "limit of 16"},
};

START_TEST(other_files_are_refused_with_the_cause)
{
    struct buffer text = {0};
    struct error err;
    ck_assert(!read_as_text(refusals[_i].saved, 16, &text, &err));
    ck_assert_msg(strstr(err.message, refusals[_i].cause), "%s", err.message);
    buffer_free(&text);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, every_marked_encoding_gives_the_same_text, 0, COUNT_OF(savings));
    tcase_add_loop_test(tests, other_files_are_refused_with_the_cause, 0, COUNT_OF(refusals));
}
