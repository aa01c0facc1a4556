#include "router/request/served_model.h"

#include <pthread.h>
#include <sodium.h>
#include <stdlib.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

struct fingerprint fingerprint_of_hash(const uint8_t hash[FINGERPRINT_HASH_BYTES])
{
    struct fingerprint fingerprint = {"fp_"};
    const size_t used = strlen(fingerprint.text);
    sodium_bin2hex(fingerprint.text + used, sizeof fingerprint.text - used, hash, FINGERPRINT_HASH_BYTES);
    return fingerprint;
}

struct fingerprint served_model_fingerprint(const struct served_model *model)
{
    pthread_mutex_lock(&mutex);
    const struct fingerprint fingerprint = model->fingerprint;
    pthread_mutex_unlock(&mutex);
    return fingerprint;
}

void served_model_set_fingerprint(struct served_model *model, struct fingerprint fingerprint)
{
    pthread_mutex_lock(&mutex);
    model->fingerprint = fingerprint;
    pthread_mutex_unlock(&mutex);
}

bool fingerprint_check(struct fingerprint own, struct span wanted, struct error *err)
{
    return wanted.size == 0 || span_is(wanted, own.text) ||
           error_set(err, ERROR_PRECONDITION, "fingerprint: \"%.*s\", but this server's is \"%s\"",
                     SPAN_EXCERPT(wanted), own.text);
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(((const struct served_adapter *)a)->name, ((const struct served_adapter *)b)->name);
}

void served_model_set_adapters(struct served_model *model, struct served_adapter *adapters, size_t count)
{
    qsort(adapters, count, sizeof *adapters, compare_names);
    pthread_mutex_lock(&mutex);
    struct served_adapter *old = model->adapters;
    model->adapters = adapters;
    model->adapter_count = count;
    pthread_mutex_unlock(&mutex);
    free(old);
}

const struct served_adapter *served_model_list_adapters(const struct served_model *model, struct arena *arena,
                                                        size_t *count)
{
    pthread_mutex_lock(&mutex);
    *count = model->adapter_count;
    struct served_adapter *copy = ARENA_ARRAY(arena, struct served_adapter, *count);
    if (*count > 0) memcpy(copy, model->adapters, *count * sizeof *copy);
    pthread_mutex_unlock(&mutex);
    return copy;
}

bool served_model_refuse_name(const struct served_model *model, struct span name, struct error *err)
{
    pthread_mutex_lock(&mutex);
    const bool has_adapters = model->adapter_count > 0;
    pthread_mutex_unlock(&mutex);
    return error_set(err, ERROR_NOT_FOUND, "model: \"%.*s\" is not served here; this server has \"%s\"%s",
                     SPAN_EXCERPT(name), model->name,
                     has_adapters ? ", and the adapters that /v1/models and GetModel list" : "");
}

bool served_model_find(const struct served_model *model, struct span name, struct fingerprint *fingerprint,
                       struct error *err)
{
    if (name.size == 0 || span_is(name, model->name)) {
        *fingerprint = served_model_fingerprint(model);
        return true;
    }
    pthread_mutex_lock(&mutex);
    const struct fingerprint *found = NULL;
    for (size_t i = 0; !found && i < model->adapter_count; i++)
        if (span_is(name, model->adapters[i].name)) found = &model->adapters[i].fingerprint;
    if (found) *fingerprint = *found;
    pthread_mutex_unlock(&mutex);
    return found || served_model_refuse_name(model, name, err);
}
