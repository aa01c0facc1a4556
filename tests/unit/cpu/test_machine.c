/* Reads limits from made-up /proc and /sys trees, laid out as container runtimes leave them. */
#include <sched.h>

#include "common/numbers.h"
#include "kernels/cpu/machine.h"
#include "tests/unit/tree.h"
#include "tests/unit/unit.h"

#define GROUPS "proc/self/cgroup"
#define TOP "sys/fs/cgroup/"

enum { HOST_BYTES = 8000 * 1024 };

static const struct layout {
    uint32_t cores;
    uint64_t free_bytes;
    struct tree_file files[8];
} layouts[] = {
    /* No groups at all. */
    {UINT32_MAX, HOST_BYTES, {{NULL, NULL}}},
    /* Version 2 without limits, and with them. */
    {UINT32_MAX,
     HOST_BYTES,
     {{GROUPS, "0::/\n"}, {TOP "cpu.max", "max 100000\n"}, {TOP "memory.max", "max\n"}}},
    {2,
     750,
     {{GROUPS, "0::/\n"},
      {TOP "cpu.max", "250000 100000\n"},
      {TOP "memory.max", "1000\n"},
      {TOP "memory.current", "400\n"},
      {TOP "memory.stat", "anon 250\ninactive_file 100\nactive_file 50\n"}}},
    /* A pod's limits are tighter than its container's. */
    {3,
     100,
     {{GROUPS, "0::/pod/a:b\n"},
      {TOP "pod/cpu.max", "150000 50000\n"},
      {TOP "pod/a:b/cpu.max", "800000 100000\n"},
      {TOP "pod/memory.max", "1000\n"},
      {TOP "pod/memory.current", "900\n"},
      {TOP "pod/a:b/memory.max", "500\n"}}},
    /* memory.high counts alone, below memory.max and in a group above; but not where it is the looser. */
    {UINT32_MAX,
     250,
     {{GROUPS, "0::/\n"},
      {TOP "memory.max", "max\n"},
      {TOP "memory.high", "600\n"},
      {TOP "memory.current", "400\n"},
      {TOP "memory.stat", "anon 350\nactive_file 50\n"}}},
    {UINT32_MAX, 800, {{GROUPS, "0::/\n"}, {TOP "memory.max", "1000\n"}, {TOP "memory.high", "800\n"}}},
    {UINT32_MAX,
     300,
     {{GROUPS, "0::/a/b\n"}, {TOP "a/memory.high", "300\n"}, {TOP "a/b/memory.high", "max\n"}}},
    {UINT32_MAX, 500, {{GROUPS, "0::/\n"}, {TOP "memory.max", "500\n"}, {TOP "memory.high", "800\n"}}},
    /* Less than one core, and more memory in use than the limit. */
    {1,
     0,
     {{GROUPS, "0::/a\n"},
      {TOP "a/cpu.max", "20000 100000\n"},
      {TOP "a/memory.max", "100\n"},
      {TOP "a/memory.current", "120\n"}}},
    /* Version 1 without limits. */
    {UINT32_MAX,
     HOST_BYTES,
     {{GROUPS, "4:memory:/\n1:cpu:/\n"},
      {TOP "cpu/cpu.cfs_quota_us", "-1\n"},
      {TOP "cpu/cpu.cfs_period_us", "100000\n"},
      {TOP "memory/memory.limit_in_bytes", "9223372036854771712\n"}}},
    /* Version 1 in Docker, which mounts the container's own group at the top. */
    {4,
     730,
     {{GROUPS, "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n"},
      {TOP "cpu/cpu.cfs_quota_us", "400000\n"},
      {TOP "cpu/cpu.cfs_period_us", "100000\n"},
      {TOP "memory/memory.limit_in_bytes", "1000\n"},
      {TOP "memory/memory.usage_in_bytes", "300\n"},
      {TOP "memory/memory.stat", "cache 1\nactive_file 1\ntotal_inactive_file 10\ntotal_active_file 20\n"}}},
    /* Version 1 on a host, where cpuset is another controller than cpu. */
    {6,
     HOST_BYTES,
     {{GROUPS, "2:cpuacct,cpu:/a\n3:cpuset:/b\n"},
      {TOP "cpu/a/cpu.cfs_quota_us", "600\n"},
      {TOP "cpu/a/cpu.cfs_period_us", "100\n"}}},
    /* Nonsense is no limit. */
    {UINT32_MAX,
     HOST_BYTES,
     {{GROUPS, "garbage\n:\n"}, {TOP "cpu.max", "100000 0\n"}, {TOP "memory.max", ""}}},
};

START_TEST(reads_the_tightest_limits)
{
    const struct layout *layout = &layouts[_i];
    char *root = tree_create();
    tree_write(root, (struct tree_file){"proc/meminfo",
                                        "MemTotal:  9000 kB\nMemFree:  10 kB\nMemAvailable:    8000 kB\n"});
    for (const struct tree_file *file = layout->files; file->path; file++) tree_write(root, *file);
    const uint32_t quota = machine_quota_cores(root), cores = machine_cores(root);
    const uint64_t free_bytes = machine_free_bytes(root);
    tree_remove(root);

    ck_assert_uint_eq(quota, layout->cores);
    ck_assert(cores >= 1 && cores <= quota);
    ck_assert_uint_eq(free_bytes, layout->free_bytes);
}
END_TEST

START_TEST(respects_the_affinity_mask)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ck_assert_int_eq(sched_setaffinity(0, sizeof one, &one), 0);
    ck_assert_uint_eq(machine_cores(""), 1);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, reads_the_tightest_limits, 0, COUNT_OF(layouts));
    tcase_add_test(tests, respects_the_affinity_mask);
}
