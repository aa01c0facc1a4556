#include "worker/gpu_presence.h"

#include <glob.h>
#include <string.h>

#include "common/file.h"
#include "common/memory.h"

enum { MAX_ATTRIBUTE_BYTES = 4096 };

static bool attribute_starts_with(const char *folder, const char *name, const char *start)
{
    char *path = string_format("%s/%s", folder, name);
    struct buffer text = {0};
    struct error ignored;
    buffer_append_string(&text, "");
    const bool starts = file_read(path, MAX_ATTRIBUTE_BYTES, &text, &ignored) &&
                        strncmp(text.data, start, strlen(start)) == 0;
    buffer_free(&text);
    free(path);
    return starts;
}

/* Class 3 is display controllers. NVIDIA also makes bridges and sound devices. */
static bool is_nvidia_gpu(const char *pci_folder)
{
    return attribute_starts_with(pci_folder, "vendor", "0x10de") &&
           attribute_starts_with(pci_folder, "class", "0x03");
}

static bool any_match(const char *root, const char *pattern, bool (*counts)(const char *path))
{
    char *rooted = string_format("%s%s", root, pattern);
    glob_t matches = {0};
    bool found = false;
    if (glob(rooted, GLOB_NOSORT, NULL, &matches) == 0)
        for (size_t i = 0; i < matches.gl_pathc && !found; i++)
            found = !counts || counts(matches.gl_pathv[i]);
    globfree(&matches);
    free(rooted);
    return found;
}

/* The bus shows a card that has no driver, and /dev one in a sandbox that hides the bus. WSL shows neither,
 * but brings the Windows driver's library. */
bool gpu_is_present(const char *root)
{
    return any_match(root, "/dev/nvidia[0-9]*", NULL) ||
           any_match(root, "/usr/lib/wsl/lib/libcuda.so.1", NULL) ||
           any_match(root, "/sys/bus/pci/devices/*", is_nvidia_gpu);
}
