#include "worker/weights_loader.h"

#include "common/memory.h"

static void drop_staging(struct weights_loader *loader)
{
    staging_destroy(loader->staging);
    loader->staging = NULL;
    loader->reading = false;
}

void weights_loader_free(struct weights_loader *loader)
{
    drop_staging(loader);
    free(loader->folder);
}

/* Steps must not wait for a slow disk, so a reading that goes on is only told to end. */
void weights_loader_discard(struct weights_loader *loader)
{
    loader->number = 0;
    loader->reads_next = false;
    if (loader->reading)
        staging_abandon(loader->staging);
    else
        drop_staging(loader);
}

static void read_folder(struct weights_loader *loader)
{
    drop_staging(loader);
    loader->staging = staging_start(loader->worker, loader->folder);
    loader->reading = true;
    loader->reads_next = false;
}

void weights_loader_stage(struct weights_loader *loader, uint64_t number, const char *folder)
{
    weights_loader_discard(loader);
    loader->number = number;
    free(loader->folder);
    loader->folder = string_format("%s", folder);
    loader->reads_next = true;
    if (!loader->reading) read_folder(loader);
}

bool weights_loader_switch(struct weights_loader *loader, char **served_folder, struct error *err)
{
    if (!loader->staging || loader->reading) return error_set(err, ERROR_INTERNAL, "no weights to switch to");
    const bool ok = staging_apply(loader->staging, err) || error_prefix(err, "switching the weights");
    drop_staging(loader);
    free(*served_folder);
    *served_folder = loader->folder;
    loader->folder = NULL;
    /* Ranks wait for each other here, where that counts as progress, and not in a device's collective. */
    return ok && group_least(loader->worker->group, &(uint64_t){0}, err);
}

int weights_loader_descriptor(const struct weights_loader *loader)
{
    return loader->reading ? staging_descriptor(loader->staging) : -1;
}

bool weights_loader_end_reading(struct weights_loader *loader, struct read_weights *read)
{
    if (loader->reads_next) {
        read_folder(loader);
        return false;
    }
    *read = (struct read_weights){.number = loader->number};
    loader->reading = false;
    if (!staging_finish(loader->staging, &read->weights, &read->refusal) || loader->number == 0)
        drop_staging(loader);
    return loader->number != 0;
}
