/* Preloaded into `lockstep`, it stands in for a volume without locks or links, and for the passing of time.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Whether `variable` is set. Its value becomes errno. */
static int is_odd(const char *variable)
{
    const char *value = getenv(variable);
    if (value) errno = (int)strtol(value, NULL, 10);
    return value != NULL;
}

int flock(int descriptor, int operation)
{
    if (is_odd("FLOCK_ERRNO")) return errno ? -1 : 0;
    return (int)syscall(SYS_flock, descriptor, operation);
}

int symlink(const char *target, const char *path)
{
    return is_odd("SYMLINK_ERRNO") ? -1 : symlinkat(target, AT_FDCWD, path);
}

int link(const char *target, const char *path)
{
    return is_odd("LINK_ERRNO") ? -1 : linkat(AT_FDCWD, target, AT_FDCWD, path, 0);
}

unsigned sleep(unsigned seconds)
{
    if (seconds) fprintf(stderr, "slept %u\n", seconds);
    return 0;
}
