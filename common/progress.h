/* Lets a long computation show that it is not stuck. Each thread has a flag of its own, which whoever
 * watches that thread clears. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

extern _Thread_local atomic_bool progress_made;

/* Call it after each piece of work that takes well under a second. It costs one store. */
static inline void progress_note(void)
{
    atomic_store_explicit(&progress_made, true, memory_order_relaxed);
}
