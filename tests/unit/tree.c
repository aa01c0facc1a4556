#include "tests/unit/tree.h"

#include <check.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "common/memory.h"

char *tree_create(void)
{
    char *root = string_format("%s/lockstep-tree-XXXXXX", P_tmpdir);
    ck_assert_ptr_nonnull(mkdtemp(root));
    return root;
}

void tree_write(const char *root, struct tree_file file)
{
    char *path = string_format("%s/%s", root, file.path);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *stream = fopen(path, "w");
    ck_assert_ptr_nonnull(stream);
    fputs(file.text, stream);
    fclose(stream);
    free(path);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

void tree_remove(char *root)
{
    ck_assert_int_eq(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
    free(root);
}
