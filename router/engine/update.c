#include <pthread.h>

#include "common/check.h"
#include "common/clock.h"
#include "common/memory.h"
#include "router/engine/update_queue.h"
#include "router/spool/upload.h"

struct update {
    struct change change; /* The engine's until it is settled, and then the caller's. */
    struct update_queue *queue;
    struct stream_waker waker;
    bool is_upload;

    /* Under the queue's mutex: */
    TAILQ_ENTRY(update) link, news_link;
    bool awaited, pending; /* By the caller, and by the engine. The later to let go frees it. */
    bool has_news, is_new, checked;
    struct error refusal;
};

struct update_queue {
    struct served_model *model;
    struct mailbox *mailbox;
    pthread_mutex_t mutex; /* Guards the rest. */
    TAILQ_HEAD(, update) pending, news;
    uint32_t counts[CHANGE_KINDS], total;
};

struct update_queue *update_queue_create(struct served_model *model, struct mailbox *mailbox)
{
    struct update_queue *queue = NEW(struct update_queue);
    *queue = (struct update_queue){model, mailbox, .mutex = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&queue->pending);
    TAILQ_INIT(&queue->news);
    return queue;
}

static void destroy(struct update *update)
{
    upload_destroy(update->change.files);
    free((char *)update->change.name);
    free((char *)update->change.folder);
    free(update);
}

void update_queue_destroy(struct update_queue *queue)
{
    for (struct update *update = TAILQ_FIRST(&queue->pending), *next; update; update = next) {
        next = TAILQ_NEXT(update, link);
        CHECK(!update->awaited);
        destroy(update);
    }
    pthread_mutex_destroy(&queue->mutex);
    free(queue);
}

/* Under the mutex, as is the next. */
static void post(struct update *update)
{
    if (update->has_news || !update->pending) return;
    update->has_news = true;
    TAILQ_INSERT_TAIL(&update->queue->news, update, news_link);
    mailbox_ring(update->queue->mailbox);
}

static void unpost(struct update *update)
{
    if (update->has_news) TAILQ_REMOVE(&update->queue->news, update, news_link);
    update->has_news = false;
}

/* The time is taken under the mutex, so whoever has a later request finds this update posted. */
static bool enter(struct update_queue *queue, struct update *update)
{
    const enum change_kind kind = update->change.kind;
    pthread_mutex_lock(&queue->mutex);
    const bool fits = queue->counts[kind] < (kind == CHANGE_WEIGHTS ? 1 : MAX_PENDING_UPDATES);
    if (fits) {
        queue->counts[kind]++;
        queue->total++;
        queue->model->weights_may_change = true;
        update->change.opened_seconds = clock_seconds();
        TAILQ_INSERT_TAIL(&queue->pending, update, link);
        post(update);
    }
    pthread_mutex_unlock(&queue->mutex);
    return fits;
}

struct update *update_open(struct update_queue *queue, struct change change, struct stream_waker waker,
                           struct error *err)
{
    if (change.name) change.name = string_format("%s", change.name);
    if (change.folder) change.folder = string_format("%s", change.folder);
    struct update *update = NEW(struct update);
    *update = (struct update){.change = change,
                              .queue = queue,
                              .waker = waker,
                              .is_upload = change.files != NULL,
                              .awaited = waker.wake != NULL,
                              .pending = true,
                              .is_new = true,
                              .checked = change.checked};
    if (enter(queue, update)) return update;
    destroy(update);
    if (change.kind == CHANGE_WEIGHTS)
        error_set(err, ERROR_UNAVAILABLE, "another call is loading weights");
    else
        error_set(err, ERROR_UNAVAILABLE, "%d such calls are waiting already", MAX_PENDING_UPDATES);
    return NULL;
}

void update_check(struct update *update, const struct error *refusal)
{
    pthread_mutex_lock(&update->queue->mutex);
    update->checked = refusal->kind == ERROR_NONE;
    update->refusal = *refusal;
    post(update);
    pthread_mutex_unlock(&update->queue->mutex);
}

uint32_t update_queue_count(struct update_queue *queue, enum change_kind kind)
{
    pthread_mutex_lock(&queue->mutex);
    const uint32_t count = queue->counts[kind];
    pthread_mutex_unlock(&queue->mutex);
    return count;
}

uint32_t update_queue_total(struct update_queue *queue)
{
    pthread_mutex_lock(&queue->mutex);
    const uint32_t total = queue->total;
    pthread_mutex_unlock(&queue->mutex);
    return total;
}

struct change *update_queue_next(struct update_queue *queue)
{
    struct change *found = NULL;
    pthread_mutex_lock(&queue->mutex);
    for (struct update *update; !found && (update = TAILQ_FIRST(&queue->news));) {
        unpost(update);
        update->change.checked = update->checked;
        if (update->change.failure.kind == ERROR_NONE) update->change.failure = update->refusal;
        if (update->is_new) found = &update->change;
        update->is_new = false;
    }
    pthread_mutex_unlock(&queue->mutex);
    return found;
}

void update_speak_of_upload(struct error *err, const char *folder)
{
    static const char FOLDER[] = "folder: ", NAME[] = "name: ", CONFIGURATION[] = "/adapter_config.json";
    struct buffer told = {0};
    const char *rest = err->message;
    if (span_starts_with(span_of(rest), span_of(FOLDER))) {
        rest += strlen(FOLDER);
    } else if (span_starts_with(span_of(rest), span_of(NAME))) {
        rest += strlen(NAME);
        buffer_append_string(&told, "adapter: ");
    }
    for (const char *path; (path = strstr(rest, folder));) {
        buffer_append(&told, (struct span){rest, (size_t)(path - rest)});
        rest = path + strlen(folder);
        const bool is_configuration = span_starts_with(span_of(rest), span_of(CONFIGURATION));
        buffer_append_string(&told, is_configuration ? "adapter_config_json" : "tensors");
        rest += strcspn(rest, ":,; ");
    }
    buffer_append_string(&told, rest);
    error_set(err, err->kind, "%s", told.data);
    buffer_free(&told);
}

void update_settle(struct change *change)
{
    struct update *update = (struct update *)change;
    struct update_queue *queue = update->queue;
    if (update->is_upload && change->failure.kind != ERROR_NONE)
        update_speak_of_upload(&change->failure, change->folder);
    upload_destroy(change->files);
    change->files = NULL;
    pthread_mutex_lock(&queue->mutex);
    unpost(update);
    TAILQ_REMOVE(&queue->pending, update, link);
    update->pending = false;
    queue->counts[change->kind]--;
    queue->model->weights_may_change = --queue->total > 0 || queue->model->paused;
    const bool awaited = update->awaited;
    if (awaited) update->waker.wake(update->waker.context);
    pthread_mutex_unlock(&queue->mutex);
    if (!awaited) destroy(update);
}

bool update_take(struct update *update, struct update_result *result, struct error *err)
{
    pthread_mutex_lock(&update->queue->mutex);
    const bool settled = !update->pending;
    pthread_mutex_unlock(&update->queue->mutex);
    err->kind = ERROR_NONE;
    if (!settled) return false;
    *err = update->change.failure;
    *result = (struct update_result){update->change.fingerprint, update->change.rounded_values};
    return err->kind == ERROR_NONE;
}

void update_release(struct update *update)
{
    struct update_queue *queue = update->queue;
    pthread_mutex_lock(&queue->mutex);
    update->awaited = false;
    error_set(&update->refusal, ERROR_UNAVAILABLE, "the call was cancelled");
    post(update);
    const bool pending = update->pending;
    pthread_mutex_unlock(&queue->mutex);
    if (!pending) destroy(update);
}
