#include "router/engine/update.h"

#include <limits.h>
#include <pthread.h>

#include "common/clock.h"
#include "common/file.h"
#include "common/memory.h"
#include "common/message.h"
#include "router/engine/mailbox.h"
#include "router/engine/model_description.h"

struct update {
    const struct settings *settings;
    struct served_model *model;
    struct mailbox *mailbox;
    char *first_root; /* Where --weights-dir led at the start, for when the working folder has gone. */

    pthread_mutex_t mutex; /* Guards the rest. */
    bool awaited, pending; /* By the caller, and by the engine. The next may open when neither is set. */
    char *folder;
    struct update_view view;
    struct stream_waker waker;
    struct error failure;
    struct update_result result;
};

struct update *update_create(const struct settings *settings, struct served_model *model,
                             struct mailbox *mailbox, struct error *err)
{
    char *root = settings->weights_dir ? realpath(settings->weights_dir, NULL) : NULL;
    if (settings->weights_dir && !(root && folder_exists(root))) {
        free(root);
        error_set(err, ERROR_INVALID, "--weights-dir: %s: no such folder", settings->weights_dir);
        return NULL;
    }
    struct update *update = NEW(struct update);
    *update = (struct update){
        .settings = settings, .model = model, .mailbox = mailbox, .mutex = PTHREAD_MUTEX_INITIALIZER};
    update->first_root = root;
    return update;
}

void update_destroy(struct update *update)
{
    if (!update) return;
    pthread_mutex_destroy(&update->mutex);
    free(update->first_root);
    free(update->folder);
    free(update);
}

static bool lies_within(const char *path, const char *root)
{
    const size_t size = strcmp(root, "/") == 0 ? 0 : strlen(root);
    return strncmp(path, root, size) == 0 && (path[size] == '\0' || path[size] == '/');
}

/* The caller frees the result. One error serves for all faults, so that it tells nothing of other folders. */
static char *resolve_folder(const char *weights_dir, struct span given, struct error *err)
{
    if (given.size == 0 || given.size >= PATH_MAX || memchr(given.data, '\0', given.size)) {
        error_set(err, ERROR_INVALID, "folder: must be a path of 1 to %d bytes", PATH_MAX - 1);
        return NULL;
    }
    char *joined =
        string_format("%s/%.*s", given.data[0] == '/' ? "" : weights_dir, (int)given.size, given.data);
    char *folder = realpath(joined, NULL), *root = realpath(weights_dir, NULL);
    const bool allowed = folder && root && lies_within(folder, root) && folder_exists(folder);
    free(joined);
    free(root);
    if (allowed) return folder;
    free(folder);
    error_set(err, ERROR_NOT_FOUND, "folder: \"%.*s\" is no folder within --weights-dir",
              SPAN_EXCERPT(given));
    return NULL;
}

static bool begin(struct update *update, const char *folder, uint32_t drain_seconds,
                  struct stream_waker waker)
{
    pthread_mutex_lock(&update->mutex);
    const bool vacant = !update->awaited && !update->pending;
    if (vacant) {
        update->awaited = update->pending = true;
        update->model->weights_may_change = true;
        free(update->folder);
        update->folder = string_format("%s", folder);
        update->view = (struct update_view){
            .folder = update->folder, .opened_seconds = clock_seconds(), .drain_seconds = drain_seconds};
        update->waker = waker;
    }
    pthread_mutex_unlock(&update->mutex);
    return vacant;
}

/* Later requests wait already. */
static void check_text_files(struct update *update, const char *folder)
{
    struct error refusal = {0};
    const bool agrees = served_model_check_folder(update->model, folder, &refusal);
    if (!agrees) error_prefix(&refusal, "folder");
    pthread_mutex_lock(&update->mutex);
    update->view.checked = agrees;
    if (!agrees) update->view.refusal = refusal;
    pthread_mutex_unlock(&update->mutex);
    mailbox_ring(update->mailbox);
}

bool update_open(struct update *update, const Lockstep__V1__LoadWeightsRequest *request,
                 struct stream_waker waker, struct error *err)
{
    const struct settings *settings = update->settings;
    char *root = realpath(settings->weights_dir, NULL);
    char *folder = resolve_folder(root ? root : update->first_root, message_span(request->folder), err);
    free(root);
    if (!folder) return false;
    const uint32_t drain_seconds =
        request->drain_seconds_presence_case ? request->drain_seconds : settings->drain_seconds;
    const bool begun = begin(update, folder, drain_seconds, waker);
    if (begun) check_text_files(update, folder);
    free(folder);
    return begun || error_set(err, ERROR_UNAVAILABLE, "another call is loading weights");
}

bool update_take(struct update *update, struct update_result *result, struct error *err)
{
    pthread_mutex_lock(&update->mutex);
    const bool settled = !update->pending;
    *err = settled ? update->failure : (struct error){.kind = ERROR_NONE};
    *result = update->result;
    pthread_mutex_unlock(&update->mutex);
    return settled && err->kind == ERROR_NONE;
}

void update_release(struct update *update)
{
    pthread_mutex_lock(&update->mutex);
    update->awaited = false;
    error_set(&update->view.refusal, ERROR_UNAVAILABLE, "the call was cancelled");
    pthread_mutex_unlock(&update->mutex);
    mailbox_ring(update->mailbox);
}

bool update_peek(struct update *update, struct update_view *view)
{
    pthread_mutex_lock(&update->mutex);
    const bool pending = update->pending;
    if (pending && view) *view = update->view;
    pthread_mutex_unlock(&update->mutex);
    return pending;
}

void update_settle(struct update *update, struct update_result result, const struct error *failure)
{
    pthread_mutex_lock(&update->mutex);
    update->pending = false;
    update->model->weights_may_change = false;
    update->failure = failure ? *failure : (struct error){.kind = ERROR_NONE};
    update->result = result;
    if (update->awaited) update->waker.wake(update->waker.context);
    pthread_mutex_unlock(&update->mutex);
}
