/* Whether the machine has an NVIDIA GPU, told without CUDA, which may be just what is missing. */
#pragma once

#include <stdbool.h>

/* In a container, the host's cards count too. `root` goes before each path: it is "" but in tests. */
bool gpu_is_present(const char *root);
