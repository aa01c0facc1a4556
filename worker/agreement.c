#include "worker/agreement.h"

#include <xxhash.h>

#include "common/bounds.h"
#include "common/file.h"
#include "common/hosts.h"
#include "common/memory.h"
#include "worker/model/config/match.h"

enum { MAX_CONFIG_BYTES = 64 << 20 };

bool agree_on(const struct settings *settings, struct group *group, struct span bytes, const char *complaint,
              struct error *err)
{
    if (settings->hosts == 1) return true;
    XXH128_hash_t hashes[MAX_RANKS];
    hashes[settings->rank] = XXH3_128bits(bytes.data, bytes.size);
    if (!group_gather(group, hashes, sizeof *hashes, err)) return false;
    if (!XXH128_isEqual(hashes[settings->rank], hashes[0]))
        return error_set(err, ERROR_PRECONDITION, "%s", complaint);
    /* One that differs never comes here. So it is the first to tell the router, and with the cause. */
    return group_least(group, &(uint64_t){0}, err);
}

bool agree_on_configuration(const struct worker *worker, struct error *err)
{
    struct buffer text = {0};
    config_describe(&worker->config, &text);
    const bool ok = agree_on(worker->settings, worker->group, buffer_span(&text),
                             "its config.json differs from host 0's", err);
    buffer_free(&text);
    return ok;
}

bool agree_on_arithmetic(const struct worker *worker, struct error *err)
{
    struct buffer text = {0};
    mode_describe_arithmetic(&worker->mode, worker->device->backend, &text);
    char *complaint = string_format("its device or its build computes unlike host 0's (%s)", text.data);
    const bool ok = agree_on(worker->settings, worker->group, buffer_span(&text), complaint, err);
    free(complaint);
    buffer_free(&text);
    return ok;
}

bool agree_on_weights(const struct worker *worker, struct error *err)
{
    const struct settings *settings = worker->settings;
    if (settings->hosts == 1) return true;
    struct weights_hash parts[MAX_RANKS], sum = {0};
    parts[settings->rank] = worker->weights_hash;
    if (!group_gather(worker->group, parts, sizeof *parts, err)) return false;
    for (uint32_t rank = 0; rank < settings->tensor_parallel; rank++) {
        if (host_of_rank(settings, rank) != settings->host_index) continue;
        sum.low += parts[rank].low;
        sum.high += parts[rank].high;
    }
    return agree_on(settings, worker->group, (struct span){(const char *)&sum, sizeof sum},
                    "its weights differ from host 0's", err);
}

bool agree_on_drafter(const struct worker *worker, struct checkpoint *drafter, struct error *err)
{
    if (worker->settings->hosts == 1 || !drafter) return true;
    char *path = string_format("%s/config.json", worker->settings->draft);
    struct buffer facts = {0};
    struct weights_hash hash;
    const bool is_read =
        file_read(path, MAX_CONFIG_BYTES, &facts, err) && checkpoint_hash_stored(drafter, &hash, err);
    if (is_read) buffer_append(&facts, (struct span){(const char *)&hash, sizeof hash});
    const bool ok = is_read ? agree_on(worker->settings, worker->group, buffer_span(&facts),
                                       "--draft: its files differ from host 0's", err)
                            : error_prefix(err, "--draft");
    buffer_free(&facts);
    free(path);
    return ok;
}
