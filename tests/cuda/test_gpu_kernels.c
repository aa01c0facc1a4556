#include "tests/cuda/gpu_conformance.h"

int main(int argc, char **argv)
{
    return gpu_conformance_main(argc, argv);
}
