#include "kernels/cpu/machine.h"

#include <ctype.h>
#include <sched.h>
#include <unistd.h>

#include "common/file.h"
#include "common/memory.h"
#include "common/numbers.h"

#define UNLIMITED UINT64_MAX

enum { MAX_FILE_BYTES = 1 << 20 };

/* The caller frees the text, which is empty if the file cannot be read. */
static char *read_text(const char *folder, const char *name)
{
    char *path = string_format("%s/%s", folder, name);
    struct buffer text = {0};
    struct error ignored;
    buffer_append_string(&text, "");
    if (!file_read(path, MAX_FILE_BYTES, &text, &ignored)) buffer_truncate(&text, 0);
    free(path);
    return text.data;
}

/* The number after the first `label` in a file. Anything else there, such as "max" or -1, gives `absent`. */
static uint64_t read_number(const char *folder, const char *name, const char *label, uint64_t absent)
{
    char *text = read_text(folder, name);
    const char *at = strstr(text, label);
    if (at) at += strlen(label) + strspn(at + strlen(label), " ");
    const uint64_t number = at && isdigit((unsigned char)*at) ? strtoull(at, NULL, 10) : absent;
    free(text);
    return number;
}

/* Whether a list such as "cpu,cpuacct" names the controller. Version 2 has an empty list, and name. */
static bool lists_controller(char *list, const char *controller)
{
    for (const char *name; (name = strsep(&list, ","));)
        if (strcmp(name, controller) == 0) return true;
    return false;
}

/* This process's group, from lines of "ID:CONTROLLERS:PATH". The caller frees it. */
static char *group_path(const char *root, const char *controller)
{
    char *text = read_text(root, "proc/self/cgroup"), *rest = text;
    const char *found = "";
    for (char *line; (line = strsep(&rest, "\n"));) {
        strsep(&line, ":");
        char *controllers = strsep(&line, ":");
        if (line && lists_controller(controllers, controller)) found = line;
    }
    char *path = string_format("%s", found);
    free(text);
    return path;
}

/* Every group above this one limits it too. In a container, only the top of the path may exist. */
static uint64_t tightest_limit(const char *root, const char *controller,
                               uint64_t (*limit_of)(const char *folder))
{
    char *path = group_path(root, controller);
    uint64_t tightest = UNLIMITED;
    for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
        *end = '\0';
        char *folder = string_format("%s/sys/fs/cgroup/%s%s", root, controller, path);
        const uint64_t limit = limit_of(folder);
        tightest = MIN(tightest, limit);
        free(folder);
    }
    free(path);
    return tightest;
}

static uint64_t cores_of(uint64_t quota, uint64_t period)
{
    return quota == UNLIMITED || period == 0 ? UNLIMITED : MAX(quota / period, 1);
}

static uint64_t cores_v1(const char *folder)
{
    return cores_of(read_number(folder, "cpu.cfs_quota_us", "", UNLIMITED),
                    read_number(folder, "cpu.cfs_period_us", "", 0));
}

static uint64_t cores_v2(const char *folder)
{
    return cores_of(read_number(folder, "cpu.max", "", UNLIMITED), read_number(folder, "cpu.max", " ", 0));
}

uint32_t machine_quota_cores(const char *root)
{
    const uint64_t v1 = tightest_limit(root, "cpu", cores_v1), v2 = tightest_limit(root, "", cores_v2);
    return (uint32_t)MIN(MIN(v1, v2), UINT32_MAX);
}

uint32_t machine_cores(const char *root)
{
    cpu_set_t mask;
    const long allowed =
        sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : sysconf(_SC_NPROCESSORS_ONLN);
    const uint32_t quota = machine_quota_cores(root);
    return MIN((uint32_t)MAX(allowed, 1), quota);
}

struct memory_files {
    const char *limit, *usage;
    const char *active_cache, *inactive_cache; /* Labels in memory.stat. */
};

static uint64_t free_in_group(const char *folder, struct memory_files files)
{
    const uint64_t limit = read_number(folder, files.limit, "", UNLIMITED);
    if (limit == UNLIMITED) return UNLIMITED;
    const uint64_t usage = read_number(folder, files.usage, "", 0);
    const uint64_t cache = read_number(folder, "memory.stat", files.active_cache, 0) +
                           read_number(folder, "memory.stat", files.inactive_cache, 0);
    const uint64_t held = usage - MIN(cache, usage);
    return limit - MIN(held, limit);
}

static uint64_t free_v1(const char *folder)
{
    return free_in_group(folder, (struct memory_files){"memory.limit_in_bytes", "memory.usage_in_bytes",
                                                       "\ntotal_active_file ", "\ntotal_inactive_file "});
}

static uint64_t free_v2_below(const char *folder, const char *limit)
{
    return free_in_group(
        folder, (struct memory_files){limit, "memory.current", "\nactive_file ", "\ninactive_file "});
}

/* Past memory.high nothing is killed, but the kernel stalls every thread that allocates. */
static uint64_t free_v2(const char *folder)
{
    const uint64_t below_max = free_v2_below(folder, "memory.max"),
                   below_high = free_v2_below(folder, "memory.high");
    return MIN(below_max, below_high);
}

uint64_t machine_free_bytes(const char *root)
{
    const uint64_t unused_kib = (uint64_t)sysconf(_SC_AVPHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE) / 1024;
    const uint64_t host = 1024 * read_number(root, "proc/meminfo", "MemAvailable:", unused_kib);
    const uint64_t v1 = tightest_limit(root, "memory", free_v1), v2 = tightest_limit(root, "", free_v2);
    return MIN(host, MIN(v1, v2));
}
