#include "worker/adapter_loader.h"

#include <xxhash.h>

#include "common/memory.h"
#include "common/numbers.h"
#include "kernels/cpu/pages.h"
#include "worker/errand.h"

enum { TURN_BYTES = 32 << 20 };

static const double MEBIBYTE = 1 << 20;

struct load {
    const struct adapter_loader *loader;
    uint32_t place;
    char *folder, *served_folder;
    size_t room_bytes, leaving_bytes; /* As of the order, so that no rank's timing has a say in what fits. */
    bool again, given_up;
    struct errand errand;

    /* The errand's, until it has ended: */
    struct byte_range *holes; /* They can only grow meanwhile. */
    struct peft_adapter *files;
    struct loaded_adapter answer;
    size_t charge_bytes;
    struct byte_range extent; /* All zero if no hole is large enough yet. */
    struct lora_layout layout;
    struct page_heap heap;
    char *image; /* NULL if the factors have gone straight into the pool. */

    size_t sent_bytes;
};

struct adapter_loader {
    const struct worker *worker;
    struct lora_pool *pool; /* NULL if there is no memory for adapters. */
    struct load *running;
    struct load *next; /* Waits for a step to end, or for one that has been given up. */
};

/* ---- Reading */

static struct lora_shape shape_of(void *context, size_t target, uint32_t expert)
{
    const struct load *load = context;
    return peft_shape(load->files, target, expert);
}

static bool read_factors(void *context, size_t target, uint32_t expert, struct lora_factors *factors,
                         struct error *err)
{
    const struct load *load = context;
    return errand_goes_on(&load->errand, err) && peft_read(load->files, target, expert, factors, err);
}

static bool check_room(struct load *load, struct error *err)
{
    if (load->charge_bytes <= load->room_bytes) return true;
    const size_t pool_bytes = load->loader->pool->size.bytes;
    const bool fits_alone = load->charge_bytes <= pool_bytes;
    load->answer.lacks_room = load->charge_bytes <= load->room_bytes + load->leaving_bytes;
    return error_set(err, fits_alone ? ERROR_PRECONDITION : ERROR_INVALID,
                     "--lora-memory-mib: the adapter needs %.2f MiB, but %.2f of %.0f are free; raise it%s",
                     (double)load->charge_bytes / MEBIBYTE, (double)load->room_bytes / MEBIBYTE,
                     (double)pool_bytes / MEBIBYTE, fits_alone ? ", or unload an adapter" : "");
}

static bool lay_out(struct load *load, struct error *err)
{
    const struct lora_pool *pool = load->loader->pool;
    const struct lora_source source = {load, shape_of, read_factors};
    load->charge_bytes = lora_pool_charge(pool, lora_bytes(pool->targets, source));
    if (!check_room(load, err)) return false;
    load->extent = first_fit(load->holes, load->charge_bytes);
    /* No step reads a hole, so on the host nothing need be copied. */
    if (!load->extent.bytes || !load->loader->worker->device->backend->shares_host_memory) {
        load->image = pages_allocate(&load->heap, load->charge_bytes, err);
        if (!load->image) return false;
    }
    char *to = load->image ? load->image : pool->memory + load->extent.first_bytes;
    return lora_lay_out(pool->targets, source, to, &load->layout, err);
}

static bool summarise(struct load *load, struct error *err)
{
    struct peft_summary *summary = &load->answer.summary;
    if (!peft_summarise(load->files, summary, err)) return false;
    const uint64_t words[] = {summary->hash_low, summary->hash_high,
                              load->loader->worker->device->backend->lora_arithmetic};
    const XXH128_hash_t hash = XXH3_128bits(words, sizeof words);
    summary->hash_low = hash.low64;
    summary->hash_high = hash.high64;
    return true;
}

static bool read_adapter(void *context, struct error *err)
{
    struct load *load = context;
    const struct worker *worker = load->loader->worker;
    const struct lora_pool *pool = load->loader->pool;
    if (!pool)
        return error_set(err, ERROR_PRECONDITION,
                         "--lora-memory-mib: the KV cache has left no memory for adapters; set it, and lower "
                         "--kv-cache-tokens or --max-context");
    const struct peft_model model = {.spec = &worker->config.spec,
                                     .targets = pool->targets->modules,
                                     .target_count = pool->targets->module_count,
                                     .max_rank = pool->size.max_rank,
                                     .max_bytes = pool->size.bytes,
                                     .base_folders = {load->served_folder, worker->settings->model},
                                     .passed_before = load->again};
    load->files = peft_open(load->folder, &model, err);
    const bool ok = load->files && lay_out(load, err) && summarise(load, err);
    peft_close(load->files);
    return ok;
}

/* ---- Orders */

static void free_load(struct load **load)
{
    if (!*load) return;
    lora_layout_free(&(*load)->layout);
    pages_release_all(&(*load)->heap);
    free((*load)->holes);
    free((*load)->folder);
    free((*load)->served_folder);
    free(*load);
    *load = NULL;
}

static void end_running(struct adapter_loader *loader)
{
    if (loader->running) errand_close(&loader->running->errand);
    free_load(&loader->running);
}

struct adapter_loader *adapter_loader_create(const struct worker *worker)
{
    struct adapter_loader *loader = NEW(struct adapter_loader);
    loader->worker = worker;
    loader->pool = model_runner_decoder(worker->runner)->model->adapters->pool;
    return loader;
}

void adapter_loader_destroy(struct adapter_loader *loader)
{
    if (!loader) return;
    end_running(loader);
    free_load(&loader->next);
    lora_pool_empty(loader->pool);
    free(loader);
}

static bool check_place(const struct adapter_loader *loader, uint32_t place, struct error *err)
{
    return (place >= 1 && place <= settings_adapter_places(loader->worker->settings)) ||
           error_set(err, ERROR_INTERNAL, "adapter: there is no place %u", place);
}

static size_t bytes_in(const struct lora_pool *pool, struct word_list places)
{
    size_t bytes = 0;
    for (size_t i = 0; pool && i < places.count; i++) bytes += lora_pool_held_bytes(pool, places.items[i]);
    return bytes;
}

bool adapter_loader_load(struct adapter_loader *loader, const struct adapter_order *order, struct error *err)
{
    const struct lora_pool *pool = loader->pool;
    const uint32_t place = order->place;
    if (!check_place(loader, place, err)) return false;
    if (pool && pool->holds_adapter[place - 1])
        return error_set(err, ERROR_INTERNAL, "adapter: place %u is not empty", place);
    if (loader->next || (loader->running && !loader->running->given_up))
        return error_set(err, ERROR_INTERNAL, "adapter: another is still loading");
    loader->next = NEW(struct load);
    *loader->next = (struct load){.loader = loader,
                                  .place = place,
                                  .folder = string_format("%s", order->folder),
                                  .served_folder = string_format("%s", order->served_folder),
                                  .again = order->again,
                                  .room_bytes = pool ? pool->free_bytes : 0,
                                  .leaving_bytes = bytes_in(pool, order->leaving),
                                  .answer = {.is_known = true, .number = order->number}};
    return true;
}

/* Steps must not wait for a slow disk, so a reading that goes on is only told to end. */
bool adapter_loader_drop(struct adapter_loader *loader, uint32_t place, struct error *err)
{
    if (!check_place(loader, place, err)) return false;
    if (loader->next && loader->next->place == place) free_load(&loader->next);
    if (loader->running && loader->running->place == place) {
        loader->running->given_up = true;
        errand_abandon(&loader->running->errand);
    }
    if (loader->pool) lora_pool_evict(loader->pool, place);
    return true;
}

/* ---- Turns */

int adapter_loader_watch(struct adapter_loader *loader)
{
    if (loader->next && !loader->running) {
        loader->running = loader->next;
        loader->next = NULL;
        if (loader->pool) loader->running->holes = lora_pool_holes(loader->pool);
        errand_start(&loader->running->errand, read_adapter, loader->running);
    }
    return loader->running ? loader->running->errand.ended_bell : -1;
}

/* Returns whether the pool has all factors now. */
static bool send_slice(const struct adapter_loader *loader, struct load *load)
{
    if (!load->image) return true;
    const size_t first = load->layout.first_bytes + load->sent_bytes;
    const size_t bytes = MIN(load->layout.end_bytes - first, (size_t)TURN_BYTES);
    device_send(loader->worker->device, loader->pool->memory + load->extent.first_bytes + first,
                load->image + first, bytes);
    load->sent_bytes += bytes;
    return first + bytes == load->layout.end_bytes;
}

bool adapter_loader_take_turn(struct adapter_loader *loader, struct loaded_adapter *loaded, struct error *err)
{
    struct load *load = loader->running;
    loaded->is_known = false;
    if (errand_finish(&load->errand, &load->answer.refusal) && !load->given_up) {
        if (!load->extent.bytes) load->extent = lora_pool_make_room(loader->pool, load->charge_bytes);
        if (!load->extent.bytes || !send_slice(loader, load)) return true;
        lora_pool_admit(loader->pool, load->place, load->extent, &load->layout);
    }
    if (!load->given_up) *loaded = load->answer;
    end_running(loader);
    return device_finish(loader->worker->device, err);
}
