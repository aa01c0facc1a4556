#include "tests/cuda/emulator/shared_memory.h"

#include <string.h>

#include "common/numbers.h"
#include "tests/cuda/emulator/grid.h"
#include "tests/cuda/emulator/sanitizers.h"

namespace emulator
{
namespace
{
constexpr size_t CHUNK_BYTES = 16;

shared_memory *current;

void *add_variable(shared_memory &memory, const void *key, char *start, size_t bytes)
{
    if (memory.variable_count == MAX_SHARED_VARIABLES) fail("too many shared variables");
    if (bytes > memory.free_bytes) fail("static and dynamic shared memory exceed the block's limit");
    memory.free_bytes -= bytes;
    memory.variables[memory.variable_count++] = {key, start, bytes};
    ASAN_UNPOISON_MEMORY_REGION(start, bytes);
    return start;
}

void land(const async_copy &copy)
{
    IF_TSAN(__tsan_write_range(copy.to, CHUNK_BYTES));
    IF_TSAN(if (copy.from) __tsan_read_range(copy.from, CHUNK_BYTES));
    if (copy.from && memcmp(copy.from, &copy.bytes, CHUNK_BYTES) != 0)
        fail("data race: the source of an asynchronous copy changed before its thread waited for it");
    *static_cast<uint4 *>(copy.to) = copy.bytes;
}
} // namespace

/* Not memset, which TSan would take for a kernel's write, and
 * unguarded, since it rounds up to whole words. */
__attribute__((no_sanitize_address)) void fill_with_nan(void *start, size_t bytes)
{
    volatile uint64_t *words = static_cast<uint64_t *>(start);
    for (size_t i = 0; i < DIVIDE_UP(bytes, sizeof *words); i++) words[i] = UINT64_MAX;
}

void shared_begin_launch(shared_memory &memory, size_t dynamic_bytes, size_t limit_bytes)
{
    ASAN_POISON_MEMORY_REGION(memory.storage, sizeof memory.storage);
    memory.variable_count = 0;
    memory.free_bytes = limit_bytes;
    add_variable(memory, nullptr, memory.storage + DYNAMIC_ALIGNMENT, dynamic_bytes);
}

void shared_select(shared_memory &memory)
{
    current = &memory;
}

void shared_begin_block(shared_memory &memory)
{
    for (uint32_t i = 0; i < memory.variable_count; i++)
        fill_with_nan(memory.variables[i].start, memory.variables[i].bytes);
}

void *dynamic_shared()
{
    return current->variables[0].start;
}

void *static_shared(const void *key, size_t bytes)
{
    for (uint32_t i = 1; i < current->variable_count; i++) {
        if (current->variables[i].key == key) return current->variables[i].start;
    }
    const shared_memory::variable &last = current->variables[current->variable_count - 1];
    char *start = last.start + ROUND_UP(last.bytes, SHARED_GAP_BYTES) + SHARED_GAP_BYTES;
    add_variable(*current, key, start, bytes);
    fill_with_nan(start, bytes);
    return start;
}

void require_shared_chunk(const void *chunk)
{
    if (reinterpret_cast<uintptr_t>(chunk) % CHUNK_BYTES != 0) fail("misaligned address in shared memory");
    const char *start = static_cast<const char *>(chunk);
    for (uint32_t i = 0; i < current->variable_count; i++) {
        const shared_memory::variable &variable = current->variables[i];
        if (start >= variable.start && start + CHUNK_BYTES <= variable.start + variable.bytes) return;
    }
    fail("address outside shared memory");
}

void require_no_copies_in_flight()
{
    copy_queue &queue = current->copy_queues[thread_number()];
    if (queue.landed != queue.started) fail("a thread ended with a copy in flight");
    queue.has_waited = false;
}

void wait_for_copies(uint32_t pending_groups)
{
    copy_queue &queue = current->copy_queues[thread_number()];
    for (uint32_t i = queue.landed; !queue.has_waited && i != queue.started; i++)
        if (queue.copies[i % MAX_COPIES_IN_FLIGHT].from) load.bytes_in_flight += CHUNK_BYTES;
    queue.has_waited = true;
    for (; queue.landed != queue.started; queue.landed++) {
        const async_copy &copy = queue.copies[queue.landed % MAX_COPIES_IN_FLIGHT];
        if (queue.committed_groups - copy.group <= pending_groups) return;
        land(copy);
    }
}
} // namespace emulator

using namespace emulator;

/* The old bytes are lost at the first moment that the hardware allows, and the new ones come at the last.
 * The source may be read at any moment between. */
void cp_async_16(void *shared, const void *global, bool present)
{
    require_shared_chunk(shared);
    if (reinterpret_cast<uintptr_t>(global) % CHUNK_BYTES != 0) fail("misaligned address in global memory");
    copy_queue &queue = current->copy_queues[thread_number()];
    if (queue.started - queue.landed == MAX_COPIES_IN_FLIGHT) fail("too many copies in flight");
    IF_TSAN(__tsan_write_range(shared, CHUNK_BYTES));
    fill_with_nan(shared, CHUNK_BYTES);
    queue.copies[queue.started++ % MAX_COPIES_IN_FLIGHT] = {
        shared, present ? global : nullptr, queue.committed_groups,
        present ? *static_cast<const uint4 *>(global) : uint4{}};
}

void cp_async_commit()
{
    current->copy_queues[thread_number()].committed_groups++;
}
