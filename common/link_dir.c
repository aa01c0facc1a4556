#include "common/link_dir.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/memory.h"

struct link_dir link_dir_note(const char *path)
{
    struct stat status;
    return (struct link_dir){path, lstat(path, &status) == 0 ? status.st_uid : geteuid()};
}

static void make_parents(const char *path)
{
    char *parent = string_format("%s", path);
    for (char *slash = parent; *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(parent, 0700);
        *slash = '/';
    }
    free(parent);
}

bool link_dir_restore(struct link_dir folder, struct error *err)
{
    make_parents(folder.path);
    struct stat status;
    if ((mkdir(folder.path, 0700) != 0 && errno != EEXIST) || lstat(folder.path, &status) != 0)
        return error_set(err, ERROR_UNAVAILABLE, "--link-dir: cannot make %s again: %s", folder.path,
                         strerror(errno));
    return status.st_uid == folder.owner || status.st_uid == geteuid() ||
           error_set(err, ERROR_UNAVAILABLE, "--link-dir: %s now belongs to another user", folder.path);
}
