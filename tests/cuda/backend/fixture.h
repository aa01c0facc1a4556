/* An emulated back end, and checked calls to it. */
#pragma once

#include <string.h>

#include "common/memory.h"
#include "kernels/cuda/self_test.h"
#include "kernels/math/formats.h"
#include "tests/cuda/emulator/emulator.h"
#include "tests/unit/unit.h"

enum { H100_MULTIPROCESSORS = 132 };

static inline struct backend *open_backend(bool graphs)
{
    struct error err = {0};
    struct backend *backend = cuda_backend_create(&(struct cuda_options){.graphs = graphs}, &err);
    ck_assert_msg(backend, "%s", err.message);
    return backend;
}

static inline void finish(struct backend *backend)
{
    struct error err = {0};
    ck_assert_msg(backend->ops->finish(backend, &err), "%s", err.message);
}

static inline void *copy_to_device(struct backend *backend, const void *host, size_t bytes)
{
    struct error err = {0};
    void *memory = backend->ops->allocate(backend, bytes, &err);
    ck_assert_msg(memory, "%s", err.message);
    backend->ops->upload(backend, memory, host, bytes);
    finish(backend);
    return memory;
}

static inline void copy_to_host(struct backend *backend, void *host, const void *memory, size_t bytes)
{
    backend->ops->download(backend, host, memory, bytes);
    finish(backend);
}

/* On the host. The caller frees them. */
static inline uint16_t *random_operands(size_t count)
{
    uint16_t *numbers = NEW_ARRAY(uint16_t, count);
    uint32_t state = (uint32_t)count;
    for (size_t i = 0; i < count; i++) numbers[i] = bf16_from_float(self_test_number(&state));
    return numbers;
}

static inline void expect_message(const struct error *err, const char *part)
{
    ck_assert_msg(strstr(err->message, part), "\"%s\" lacks \"%s\"", err->message, part);
}
