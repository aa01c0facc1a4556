#include "router/access/callers_file.h"

#include "common/file.h"
#include "common/json.h"
#include "common/log.h"
#include "common/memory.h"
#include "router/access/names.h"
#include "router/callers/id_tree.h"

/* docs/callers.md lists it. */
enum { MAX_FILE_BYTES = 4 << 20 };

struct terms {
    uint64_t id;
    uint32_t weight;
    struct caller_limits limits;
};

struct callers_file {
    struct terms of_others;
    struct id_tree listed;
};

static bool check_object(const struct json_object *value, struct error *err)
{
    return !value || json_object_is_type(value, json_type_object) ||
           error_set(err, ERROR_INVALID, "must be an object");
}

static bool read_count(const struct json_object *value, uint32_t most, uint32_t *out)
{
    const int64_t given = json_object_is_type(value, json_type_int) ? json_object_get_int64(value) : 0;
    *out = (uint32_t)given;
    return given >= 1 && given <= most;
}

static bool read_term(const char *key, const struct json_object *value, struct terms *terms,
                      struct error *err)
{
    if (strcmp(key, "weight") == 0)
        return read_count(value, MAX_CALLER_WEIGHT, &terms->weight) ||
               error_set(err, ERROR_INVALID, "weight: must be an integer from 1 to %d", MAX_CALLER_WEIGHT);
    uint32_t *limit = strcmp(key, "open_requests") == 0         ? &terms->limits.open_requests
                      : strcmp(key, "requests_per_minute") == 0 ? &terms->limits.requests_per_minute
                      : strcmp(key, "tokens_per_minute") == 0   ? &terms->limits.tokens_per_minute
                                                                : NULL;
    if (!limit)
        return error_set(err, ERROR_INVALID,
                         "%.*s: not weight, open_requests, requests_per_minute or tokens_per_minute",
                         SPAN_EXCERPT(span_of(key)));
    return read_count(value, UINT32_MAX, limit) || !value ||
           error_set(err, ERROR_INVALID, "%s: must be an integer from 1 to %u, or null for no limit", key,
                     UINT32_MAX);
}

/* Leaves those alone that `object` lacks. */
static bool read_terms(struct json_object *object, struct terms *terms, struct error *err)
{
    if (!check_object(object, err)) return false;
    if (!object) return true;
    json_object_object_foreach(object, name, value) {
        if (!read_term(name, value, terms, err)) return false;
    }
    return true;
}

/* An entry that no request matches would leave its caller without limits, and nobody would know. */
static bool check_name(struct span name, struct error *err)
{
    if (name.size == 0) return error_set(err, ERROR_INVALID, "a name is empty");
    if (name.data[0] == ' ' || name.data[name.size - 1] == ' ')
        return error_set(err, ERROR_INVALID, "\"%.*s\": a name begins or ends with a space",
                         SPAN_EXCERPT(name));
    if (span_is(name, "anonymous") || span_starts_with(name, span_of("key-line-")))
        log_warning(
            "--callers-file: \"%.*s\" does not match those who are only shown so, for lack of a name. "
            "They get the default",
            SPAN_EXCERPT(name));
    return true;
}

static bool read_caller(struct callers_file *file, const char *name, struct json_object *object,
                        struct error *err)
{
    if (!check_name(span_of(name), err)) return false;
    struct caller caller;
    caller_set_name(&caller, span_of(name));
    if (id_tree_find(&file->listed, caller.id))
        return error_set(err, ERROR_INVALID, "%s: listed twice", caller.name);
    struct terms *terms = id_tree_add(&file->listed, caller.id, sizeof *terms);
    terms->weight = file->of_others.weight;
    terms->limits = file->of_others.limits;
    return read_terms(object, terms, err) || error_prefix(err, "%.*s", SPAN_EXCERPT(span_of(name)));
}

static bool read_callers(struct callers_file *file, struct json_object *callers, struct error *err)
{
    if (!check_object(callers, err)) return false;
    if (!callers) return true;
    json_object_object_foreach(callers, name, value) {
        if (!read_caller(file, name, value, err)) return false;
    }
    return true;
}

static bool read_root(struct callers_file *file, struct json_object *root, struct error *err)
{
    const int known_count =
        json_object_object_get_ex(root, "default", NULL) + json_object_object_get_ex(root, "callers", NULL);
    if (json_object_object_length(root) > known_count)
        return error_set(err, ERROR_INVALID, "may have only the members \"default\" and \"callers\"");
    return (read_terms(json_member(root, "default"), &file->of_others, err) ||
            error_prefix(err, "default")) &&
           (read_callers(file, json_member(root, "callers"), err) || error_prefix(err, "callers"));
}

static bool read_text(struct callers_file *file, struct span text, struct error *err)
{
    struct json_object *root = json_parse_object(text, err);
    const bool ok = root && read_root(file, root, err);
    json_object_put(root);
    return ok;
}

struct callers_file *callers_file_read(const char *path, struct error *err)
{
    struct callers_file *file = NEW(struct callers_file);
    file->of_others.weight = 1;
    struct buffer text = {0};
    const bool ok = file_read_text(path, MAX_FILE_BYTES, &text, err) &&
                    (read_text(file, buffer_span(&text), err) || error_prefix(err, "%s", path));
    buffer_free(&text);
    if (ok) return file;
    callers_file_destroy(file);
    return NULL;
}

void callers_file_destroy(struct callers_file *file)
{
    if (file) id_tree_clear(&file->listed);
    free(file);
}

void callers_file_apply(const struct callers_file *file, struct caller *caller)
{
    const struct terms *own = id_tree_find(&file->listed, caller->id), *terms = own ? own : &file->of_others;
    caller->weight = terms->weight;
    caller->limits = terms->limits;
    caller->is_listed |= own != NULL;
}
