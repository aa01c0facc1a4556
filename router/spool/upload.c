#include "router/spool/upload.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "common/bounds.h"
#include "common/cancel.h"
#include "common/memory.h"
#include "common/message.h"
#include "common/numbers.h"
#include "common/upload_files.h"
#include "router/spool/tensor_file.h"

enum { COPIED_BYTES = 64 << 20 }; /* Between two looks at whether the call is still wanted. */

struct upload {
    struct upload_terms terms;
    struct spool_folder *folder;
    struct tensor_file sent;
    int descriptor; /* Until it has ended. */
    uint64_t received_bytes;

    /* For a partial one, once it is complete: */
    char *base_path;
    struct spool_folder *base; /* NULL unless the whole model underneath was uploaded too. */
    struct tensor_file earlier;
};

/* ---- Receiving */

static bool check_kind(const Lockstep__V1__UploadHeader *header, const struct tensor_file *sent,
                       struct error *err)
{
    if (header->adapter.len > MAX_ADAPTER_NAME_BYTES)
        return error_set(err, ERROR_INVALID, "adapter: %zu bytes, but the limit is %d", header->adapter.len,
                         MAX_ADAPTER_NAME_BYTES);
    if (header->adapter.len && header->partial)
        return error_set(err, ERROR_INVALID, "partial: an adapter must be sent whole");
    if (header->adapter.len)
        return header->adapter_config_json.len ||
               error_set(err, ERROR_INVALID, "adapter_config_json: an adapter needs it");
    if (header->adapter_config_json.len)
        return error_set(err, ERROR_INVALID, "adapter: adapter_config_json needs a name here");
    for (size_t i = 0; i < sent->count; i++)
        if (strstr(sent->tensors[i].name, ".lora_"))
            return error_set(err, ERROR_INVALID,
                             "tensors: %.200s: belongs to a LoRA adapter; send that by itself, with a name "
                             "in adapter, or merge it into the weights",
                             sent->tensors[i].name);
    return true;
}

/* Gives the descriptor, at the start of the data, or -1. */
static int open_tensors(struct upload *upload, const char *name, struct tensor_file *file, struct error *err)
{
    struct buffer header = {0};
    int descriptor = tensor_file_spell_header(file, &header, err)
                         ? spool_folder_open(upload->folder, name, header.size + file->data_bytes, err)
                         : -1;
    if (descriptor >= 0 && !spool_write(descriptor, &(struct iovec){header.data, header.size}, 1, err)) {
        close(descriptor);
        descriptor = -1;
    }
    buffer_free(&header);
    return descriptor;
}

static bool open_files(struct upload *upload, struct spool *spool, const Lockstep__V1__UploadHeader *header,
                       struct error *err)
{
    upload->folder = spool_folder_create(spool, err);
    if (!upload->folder) return false;
    const bool is_adapter = header->adapter.len > 0;
    upload->descriptor = open_tensors(upload, is_adapter ? "adapter_model.safetensors" : UPLOAD_TENSORS_FILE,
                                      &upload->sent, err);
    if (upload->descriptor < 0) return false;
    return is_adapter ? spool_folder_write(upload->folder, "adapter_config.json",
                                           message_span(header->adapter_config_json), err)
                      : spool_folder_write_configuration(upload->folder, err);
}

struct upload *upload_begin(struct spool *spool, const Lockstep__V1__UploadHeader *header, struct error *err)
{
    struct upload *upload = NEW(struct upload);
    upload->descriptor = -1;
    const bool is_valid =
        (tensor_file_read(&upload->sent, header, err) && check_kind(header, &upload->sent, err)) ||
        error_within(err, "header");
    if (!is_valid || !open_files(upload, spool, header, err)) {
        upload_destroy(upload);
        return NULL;
    }
    upload->terms = (struct upload_terms){
        .adapter = arena_copy(&upload->sent.arena, message_span(header->adapter)),
        .partial = header->partial,
        .has_drain_seconds = header->drain_seconds_presence_case != 0,
        .drain_seconds = header->drain_seconds,
    };
    return upload;
}

bool upload_write(struct upload *upload, struct iovec *pieces, size_t count, struct error *err)
{
    for (size_t i = 0; i < count; i++) upload->received_bytes += pieces[i].iov_len;
    if (upload->received_bytes > upload->sent.data_bytes)
        return error_set(err, ERROR_INVALID, "data: more than the %ju bytes of the header's tensors",
                         (uintmax_t)upload->sent.data_bytes);
    return spool_write(upload->descriptor, pieces, count, err);
}

bool upload_end(struct upload *upload, struct error *err)
{
    const struct tensor_file *sent = &upload->sent;
    for (const struct listed_tensor *tensor = sent->tensors; tensor < sent->tensors + sent->count; tensor++)
        if (tensor->offset_bytes + tensor->bytes > upload->received_bytes)
            return error_set(err, ERROR_INVALID, "data: ends after %ju of %ju bytes, before all of %.200s",
                             (uintmax_t)upload->received_bytes, (uintmax_t)sent->data_bytes, tensor->name);
    const int descriptor = upload->descriptor;
    upload->descriptor = -1;
    return close(descriptor) == 0 || spool_fail(err);
}

/* ---- Folding earlier partial uploads in */

static bool copy_bytes(int to, int from, uint64_t offset_bytes, uint64_t bytes, struct error *err)
{
    const off_t end = (off_t)(offset_bytes + bytes);
    for (off_t at = (off_t)offset_bytes; at < end;) {
        if (!check_not_cancelled(err)) return false;
        const ssize_t copied = sendfile(to, from, &at, (size_t)MIN(end - at, (off_t)COPIED_BYTES));
        if (copied == 0) errno = ENODATA;
        if (copied <= 0 && errno != EINTR) return spool_fail(err);
    }
    return true;
}

/* Whether a tensor of one of the served upload's files has not been sent again. Only the workers know which
 * other names it has, so they let the later of two win. */
static bool survives(const struct upload *upload, const struct upload *served, const struct tensor_file *file,
                     const struct listed_tensor *tensor)
{
    return !tensor_file_has(&upload->sent, tensor->name) &&
           (file == &served->sent || !tensor_file_has(&served->sent, tensor->name));
}

static void list_survivors(struct upload *upload, const struct upload *served, const struct tensor_file *file)
{
    for (size_t i = 0; i < file->count; i++)
        if (survives(upload, served, file, &file->tensors[i]))
            tensor_file_add(&upload->earlier, &file->tensors[i]);
}

static bool copy_survivors(const struct upload *upload, int to, const struct upload *served,
                           const struct tensor_file *file, const char *name, struct error *err)
{
    char *path = string_format("%s/%s", upload_folder(served), name);
    const int from = open(path, O_RDONLY | O_CLOEXEC);
    bool ok = from >= 0 ||
              error_set(err, ERROR_PRECONDITION, "%s: %s; send the whole model", path, strerror(errno));
    for (size_t i = 0; ok && i < file->count; i++) {
        const struct listed_tensor *tensor = &file->tensors[i];
        if (survives(upload, served, file, tensor))
            ok = copy_bytes(to, from, file->header_bytes + tensor->offset_bytes, tensor->bytes, err);
    }
    if (from >= 0) close(from);
    free(path);
    return ok;
}

/* `served` is NULL unless it is partial too. */
static bool write_earlier(struct upload *upload, const struct upload *served, struct error *err)
{
    if (served) {
        list_survivors(upload, served, &served->earlier);
        list_survivors(upload, served, &served->sent);
    }
    const int to = open_tensors(upload, UPLOAD_EARLIER_FILE, &upload->earlier, err);
    if (to < 0) return false;
    const bool ok =
        !served || (copy_survivors(upload, to, served, &served->earlier, UPLOAD_EARLIER_FILE, err) &&
                    copy_survivors(upload, to, served, &served->sent, UPLOAD_TENSORS_FILE, err));
    return (close(to) == 0 || spool_fail(err)) && ok;
}

bool upload_complete(struct upload *upload, const char *served_folder, const struct upload *served,
                     struct error *err)
{
    if (!upload->terms.partial) return true;
    const bool follows_partial = served && served->terms.partial;
    struct spool_folder *base = follows_partial ? served->base : served ? served->folder : NULL;
    upload->base = base ? spool_folder_share(base) : NULL;
    upload->base_path = string_format("%s", follows_partial ? served->base_path : served_folder);
    char *link = string_format("%s/" UPLOAD_BASE_LINK, upload_folder(upload));
    const bool linked = symlink(upload->base_path, link) == 0 || spool_fail(err);
    free(link);
    return linked && write_earlier(upload, follows_partial ? served : NULL, err);
}

/* ---- The rest */

struct upload_terms upload_terms(const struct upload *upload)
{
    return upload->terms;
}

const char *upload_folder(const struct upload *upload)
{
    return spool_folder_path(upload->folder);
}

void upload_destroy(struct upload *upload)
{
    if (!upload) return;
    if (upload->descriptor >= 0) close(upload->descriptor);
    spool_folder_release(upload->folder);
    spool_folder_release(upload->base);
    tensor_file_free(&upload->sent);
    tensor_file_free(&upload->earlier);
    free(upload->base_path);
    free(upload);
}
