/* Looks for a GPU in made-up trees of /dev and /sys. */
#include "common/numbers.h"
#include "tests/unit/tree.h"
#include "tests/unit/unit.h"
#include "worker/gpu_presence.h"

#define FIRST "sys/bus/pci/devices/0000:02:00.0/"
#define SECOND "sys/bus/pci/devices/0000:3b:00.0/"

static const struct machine {
    bool has_gpu;
    struct tree_file files[5];
} machines[] = {
    {false, {{NULL, NULL}}},
    /* A data centre's card beside the board's own display, and a desktop's card. Neither has a driver. */
    {true,
     {{FIRST "vendor", "0x1a03\n"},
      {FIRST "class", "0x030000\n"},
      {SECOND "vendor", "0x10de\n"},
      {SECOND "class", "0x030200\n"}}},
    {true, {{FIRST "vendor", "0x10de\n"}, {FIRST "class", "0x030000\n"}}},
    /* Another maker's display, and a bridge of NVIDIA's. */
    {false,
     {{FIRST "vendor", "0x1002\n"},
      {FIRST "class", "0x030000\n"},
      {SECOND "vendor", "0x10de\n"},
      {SECOND "class", "0x060400\n"}}},
    {false, {{FIRST "vendor", "0x10de\n"}, {SECOND "vendor", ""}}},
    /* A sandbox that was given the host's fourth card, and one that was given only the driver. */
    {true, {{"dev/nvidiactl", ""}, {"dev/nvidia3", ""}}},
    {false, {{"dev/nvidiactl", ""}, {"dev/nvidia-uvm", ""}}},
    /* WSL, with NVIDIA's card and with another maker's. */
    {true, {{"dev/dxg", ""}, {"usr/lib/wsl/lib/libcuda.so.1", ""}}},
    {false, {{"dev/dxg", ""}, {"usr/lib/wsl/lib/libd3d12.so", ""}}},
};

START_TEST(only_nvidias_gpus_count)
{
    char *root = tree_create();
    for (const struct tree_file *file = machines[_i].files; file->path; file++) tree_write(root, *file);
    const bool found = gpu_is_present(root);
    tree_remove(root);
    ck_assert(found == machines[_i].has_gpu);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, only_nvidias_gpus_count, 0, COUNT_OF(machines));
}
