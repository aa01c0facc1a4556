#include "common/heartbeat.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/memory.h"

/* Frees the path. */
static int open_path(char *path, int flags)
{
    const int file = open(path, flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0660);
    free(path);
    return file;
}

static int open_file(const char *link_dir, uint32_t rank, int flags)
{
    return open_path(string_format("%s/heartbeat-%u", link_dir, rank), flags);
}

static bool write_time(const char *link_dir, uint32_t rank, int flags, double until_seconds)
{
    const int heartbeat = open_file(link_dir, rank, O_WRONLY | flags);
    if (heartbeat < 0) return false;
    const bool written = pwrite(heartbeat, &until_seconds, sizeof until_seconds, 0) == sizeof until_seconds;
    close(heartbeat);
    return written;
}

bool heartbeat_begin(const char *link_dir, uint32_t rank, double until_seconds, struct error *err)
{
    return write_time(link_dir, rank, O_CREAT, until_seconds) ||
           error_set(err, ERROR_INVALID, "--link-dir: cannot write in %s: %s", link_dir, strerror(errno));
}

void heartbeat_extend(const char *link_dir, uint32_t rank, double until_seconds)
{
    write_time(link_dir, rank, 0, until_seconds);
}

bool heartbeat_exists(const char *link_dir, uint32_t rank)
{
    const int heartbeat = open_file(link_dir, rank, O_RDONLY);
    if (heartbeat >= 0) close(heartbeat);
    return heartbeat >= 0;
}

static bool ended_before(int heartbeat, double now_seconds)
{
    double until_seconds;
    return pread(heartbeat, &until_seconds, sizeof until_seconds, 0) == sizeof until_seconds &&
           until_seconds < now_seconds;
}

bool heartbeat_has_stopped(const char *link_dir, uint32_t rank)
{
    const double now_seconds = clock_seconds(); /* First, so that a delay here cannot age what is read. */
    const int heartbeat = open_file(link_dir, rank, O_RDONLY);
    if (heartbeat < 0) return false;
    bool stopped = true;
    /* Twice, since a read that meets a write may get some bytes of each time. */
    for (int i = 0; i < 2 && stopped; i++) stopped = ended_before(heartbeat, now_seconds);
    close(heartbeat);
    return stopped;
}

static int open_dismissal(const char *link_dir, int flags)
{
    return open_path(string_format("%s/dismissed", link_dir), flags);
}

void heartbeat_dismiss(const char *link_dir, uint64_t group)
{
    const int file = open_dismissal(link_dir, O_WRONLY | O_CREAT);
    if (file < 0 || pwrite(file, &group, sizeof group, 0) != sizeof group)
        log_warning("--link-dir: cannot write in %s: %s", link_dir, strerror(errno));
    if (file >= 0) close(file);
}

bool heartbeat_is_dismissed(const char *link_dir, uint64_t group)
{
    const int file = open_dismissal(link_dir, O_RDONLY);
    if (file < 0) return false;
    uint64_t dismissed;
    const bool named = pread(file, &dismissed, sizeof dismissed, 0) == sizeof dismissed && dismissed == group;
    close(file);
    return named;
}
