/* A made-up tree of files, for code that reads /proc, /sys or /dev below a root that it is given. */
#pragma once

struct tree_file {
    const char *path, *text;
};

/* Returns the root, which tree_remove frees. */
char *tree_create(void);
void tree_write(const char *root, struct tree_file file);
void tree_remove(char *root);
