/* Runs the conformance suite on one instruction set, and prints a hash of all that each case read back,
 * so that builds for different architectures can be compared bit for bit. */
#include <inttypes.h>
#include <stdio.h>

#include "kernels/math/formats.h"
#include "tests/kernels/cpu/suite.h"

static const struct backend_ops *plain_ops;
static uint64_t digest;

static void download(struct backend *backend, void *to, const void *from, size_t bytes)
{
    plain_ops->download(backend, to, from, bytes);
    for (size_t at = 0; at + sizeof(float) <= bytes; at += sizeof(float)) {
        float number;
        memcpy(&number, (const char *)to + at, sizeof number);
        /* Architectures differ in the NaN that they make. The rest is FNV-1a, a word at a time. */
        digest = (digest ^ (isnan(number) ? UINT32_MAX : float_to_bits(number))) * 0x100000001b3;
    }
}

static void destroy(struct backend *backend)
{
    printf("%016" PRIx64 " ", digest);
    digest = 0;
    plain_ops->destroy(backend);
}

static void add_hashing(struct backend *backend)
{
    static struct backend_ops hashing_ops;
    plain_ops = backend->ops;
    hashing_ops = *plain_ops;
    hashing_ops.download = download;
    hashing_ops.destroy = destroy;
    backend->ops = &hashing_ops;
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        fputs("usage: kernel_digest INSTRUCTION-SET [--size SIZE] [CASE-PREFIX...]\n", stderr);
        return CONFORMANCE_USAGE;
    }
    const struct cpu_subject subject = {"hashed", argv[1], 2, .adapt = add_hashing};
    return cpu_conformance_main(argc - 1, argv + 1, &subject, 1);
}
