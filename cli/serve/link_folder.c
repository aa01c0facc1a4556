#include "cli/serve/link_folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/memory.h"
#include "common/numbers.h"

enum { MAX_PARENT_BYTES = 56 }; /* A socket's whole path has 107. */

char *link_folder_create(struct error *err)
{
    const char *const parents[] = {getenv("TMPDIR"), "/tmp", "/dev/shm"};
    for (size_t i = 0; i < COUNT_OF(parents); i++) {
        if (!parents[i] || parents[i][0] != '/' || strlen(parents[i]) > MAX_PARENT_BYTES) continue;
        char *path = string_format("%s/lockstep-XXXXXX", parents[i]);
        if (mkdtemp(path)) return path;
        free(path);
    }
    error_set(err, ERROR_INTERNAL,
              "cannot make a folder for sockets: %s; set TMPDIR to a short, writable path", strerror(errno));
    return NULL;
}

void link_folder_remove(const char *path)
{
    /* A cleaner may have freed the name, for anyone to put a link there. */
    const int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *folder = descriptor >= 0 ? fdopendir(descriptor) : NULL;
    if (!folder) return;
    for (const struct dirent *entry; (entry = readdir(folder));) unlinkat(dirfd(folder), entry->d_name, 0);
    closedir(folder);
    rmdir(path);
}

/* One byte of the file stands for the router, and the next for the workers. */
static struct flock lock_of(enum serve_part part)
{
    return (struct flock){.l_type = F_WRLCK,
                          .l_whence = SEEK_SET,
                          .l_start = part == PART_WORKERS,
                          .l_len = part == PART_BOTH ? 2 : 1};
}

static int open_claims(const char *folder)
{
    if (mkdir(folder, 0700) != 0 && errno != EEXIST) return -1;
    char *path = string_format("%s/claims", folder);
    const int claims = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    free(path);
    return claims;
}

int link_folder_claim(const char *path, enum serve_part part, struct error *err)
{
    const int claim = open_claims(path);
    const struct flock lock = lock_of(part);
    if (claim >= 0 && fcntl(claim, F_SETLK, &lock) == 0) return claim;
    const bool taken = claim >= 0 && (errno == EAGAIN || errno == EACCES);
    error_set(err, ERROR_INVALID, "--link-dir: %s: %s", path,
              taken ? "another server is using it" : strerror(errno));
    if (claim >= 0) close(claim);
    return -1;
}

bool link_folder_holds(const char *path, int claim)
{
    char *claims = string_format("%s/claims", path);
    struct stat named, held;
    const bool holds = stat(claims, &named) == 0 && fstat(claim, &held) == 0 && named.st_dev == held.st_dev &&
                       named.st_ino == held.st_ino;
    free(claims);
    return holds;
}

bool link_folder_has_router(int claim)
{
    struct flock lock = lock_of(PART_ROUTER);
    return fcntl(claim, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

bool link_folder_finds_router(const char *path)
{
    const int claims = open_claims(path);
    if (claims < 0) return false;
    const bool found = link_folder_has_router(claims);
    close(claims);
    return found;
}
