#include "worker/lora/pool.h"

#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"

/* Memory is dealt out in at most so many equal units, which bounds the copies that a move takes. */
enum { MOST_UNITS = 1 << 14, UNIT_ALIGNMENT_BYTES = 256 };

struct tenant {
    struct byte_range extent;
    struct lora_layout layout;
};

struct lora_pool *lora_pool_create(struct device *device, const struct lora_targets *targets,
                                   struct lora_pool_size size)
{
    CHECK(size.bytes > 0 && size.places <= MAX_LORA_PLACES);
    struct arena *arena = &device->arena;
    struct lora_pool *pool = ARENA_NEW(arena, struct lora_pool);
    *pool = (struct lora_pool){.targets = targets,
                               .size = size,
                               .memory = device_allocate(device, size.bytes, 1),
                               .table = device_allocate(device, size.places + 1, sizeof(void *)),
                               .holds_adapter = ARENA_ARRAY(arena, bool, size.places),
                               .free_bytes = size.bytes,
                               .device = device,
                               .tenants = ARENA_ARRAY(arena, struct tenant, size.places),
                               .terms = ARENA_ARRAY(arena, struct lora_term, targets->term_count)};
    return pool;
}

size_t lora_pool_charge(const struct lora_pool *pool, size_t bytes)
{
    const size_t unit_bytes = ROUND_UP(DIVIDE_UP(pool->size.bytes, MOST_UNITS), UNIT_ALIGNMENT_BYTES);
    return ROUND_UP(bytes, unit_bytes);
}

size_t lora_pool_held_bytes(const struct lora_pool *pool, uint32_t place)
{
    const bool holds = place >= 1 && place <= pool->size.places && pool->holds_adapter[place - 1];
    return holds ? pool->tenants[place - 1].extent.bytes : 0;
}

/* ---- Holes */

static int compare_starts(const void *a, const void *b)
{
    const struct byte_range *one = a, *other = b;
    return (one->first_bytes > other->first_bytes) - (one->first_bytes < other->first_bytes);
}

struct byte_range *lora_pool_holes(const struct lora_pool *pool)
{
    struct byte_range *extents = NEW_ARRAY(struct byte_range, pool->size.places + 2);
    size_t taken = 0, holes = 0, end_bytes = 0;
    for (uint32_t i = 0; i < pool->size.places; i++)
        if (pool->holds_adapter[i]) extents[taken++] = pool->tenants[i].extent;
    qsort(extents, taken, sizeof *extents, compare_starts);
    extents[taken++] = (struct byte_range){pool->size.bytes, 0};
    for (size_t i = 0; i < taken; i++) {
        const struct byte_range next = extents[i];
        if (next.first_bytes > end_bytes)
            extents[holes++] = (struct byte_range){end_bytes, next.first_bytes - end_bytes};
        end_bytes = next.first_bytes + next.bytes;
    }
    extents[holes] = (struct byte_range){0};
    return extents;
}

struct byte_range first_fit(const struct byte_range *holes, size_t bytes)
{
    for (const struct byte_range *hole = holes; hole->bytes; hole++)
        if (hole->bytes >= bytes) return (struct byte_range){hole->first_bytes, bytes};
    return (struct byte_range){0};
}

/* ---- Tenants */

/* Every term is written, so nothing of an earlier tenant shows. */
static void send_terms(struct lora_pool *pool, uint32_t place)
{
    const struct tenant *tenant = &pool->tenants[place - 1];
    char *start = pool->memory + tenant->extent.first_bytes;
    const uint32_t count = pool->targets->term_count;
    for (uint32_t i = 0; i < count; i++) {
        const struct relative_term *term = &tenant->layout.terms[i];
        pool->terms[i] = (struct lora_term){(const float *)(start + term->a_bytes),
                                            (const float *)(start + term->b_bytes), term->rank, term->scale};
    }
    device_send(pool->device, start, pool->terms, count * sizeof *pool->terms);
    device_send(pool->device, &pool->table[place], &start, sizeof start);
}

/* A copy's two areas must not overlap, so none is longer than the distance. */
static void move_down(struct lora_pool *pool, uint32_t place, size_t distance_bytes)
{
    struct tenant *tenant = &pool->tenants[place - 1];
    const struct lora_layout *layout = &tenant->layout;
    tenant->extent.first_bytes -= distance_bytes;
    for (size_t done = layout->first_bytes; done < layout->end_bytes; done += distance_bytes) {
        char *to = pool->memory + tenant->extent.first_bytes + done;
        const size_t bytes = MIN(distance_bytes, layout->end_bytes - done);
        const struct copy_args copy = {to, to + distance_bytes, bytes, bytes, bytes, .rows = 1};
        pool->device->ops->copy(pool->device->backend, &copy, 1);
    }
    send_terms(pool, place);
}

static void close_hole(struct lora_pool *pool, struct byte_range hole)
{
    for (uint32_t i = 0; i < pool->size.places; i++) {
        if (!pool->holds_adapter[i] || pool->tenants[i].extent.first_bytes != hole.first_bytes + hole.bytes)
            continue;
        move_down(pool, i + 1, hole.bytes);
        return;
    }
    UNREACHABLE();
}

struct byte_range lora_pool_make_room(struct lora_pool *pool, size_t bytes)
{
    CHECK(bytes <= pool->free_bytes);
    struct byte_range *holes = lora_pool_holes(pool);
    const struct byte_range found = first_fit(holes, bytes);
    if (!found.bytes) close_hole(pool, holes[0]);
    free(holes);
    return found;
}

void lora_pool_admit(struct lora_pool *pool, uint32_t place, struct byte_range extent,
                     struct lora_layout *layout)
{
    CHECK(!pool->holds_adapter[place - 1] && layout->end_bytes <= extent.bytes &&
          extent.bytes <= pool->free_bytes);
    pool->tenants[place - 1] = (struct tenant){extent, *layout};
    *layout = (struct lora_layout){0};
    pool->holds_adapter[place - 1] = true;
    pool->free_bytes -= extent.bytes;
    send_terms(pool, place);
}

void lora_pool_evict(struct lora_pool *pool, uint32_t place)
{
    if (!pool->holds_adapter[place - 1]) return;
    pool->holds_adapter[place - 1] = false;
    pool->free_bytes += pool->tenants[place - 1].extent.bytes;
    lora_layout_free(&pool->tenants[place - 1].layout);
}

void lora_pool_empty(struct lora_pool *pool)
{
    for (uint32_t place = 1; pool && place <= pool->size.places; place++) lora_pool_evict(pool, place);
}

void lora_pool_mark_matrices(const struct lora_pool *pool, uint32_t place, bool *touched)
{
    const bool *touches = pool->tenants[place - 1].layout.touches;
    for (uint32_t i = 0; i < pool->targets->matrix_count; i++) touched[i] |= touches[i];
}
