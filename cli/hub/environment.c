#include "cli/hub/environment.h"

#include <ctype.h>
#include <pwd.h>
#include <strings.h>
#include <unistd.h>

#include "common/file.h"
#include "common/memory.h"
#include "common/numbers.h"

enum { MAX_TOKEN_FILE_BYTES = 1 << 16, USUAL_TIMEOUT_SECONDS = 10, MAX_TIMEOUT_SECONDS = 86400 };

const char *environment_value(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* `name` if that variable is set, or else its older spelling. */
static const char *variable_in_force(const char *name, const char *older_name)
{
    return environment_value(name) ? name : older_name;
}

/* NULL for a user who is unknown. No name means this process's own. */
static const char *home_folder(struct span user_name)
{
    const char *home = environment_value("HOME");
    if (home && !user_name.size) return home;
    char *name = string_format("%.*s", (int)user_name.size, user_name.data);
    const struct passwd *user = user_name.size ? getpwnam(name) : getpwuid(getuid());
    free(name);
    if (user) return user->pw_dir;
    return user_name.size ? NULL : "";
}

/* Appends the value of the $NAME or ${NAME} that `text` begins with, or else one byte. Returns the rest. */
static const char *expand_next(struct buffer *out, const char *text)
{
    static const char word[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_";
    if (text[0] == '$') {
        const size_t braces = text[1] == '{';
        const char *start = text + 1 + braces, *end = start + strspn(start, word);
        char *name = string_format("%.*s", (int)(end - start), start);
        const char *value = !braces || *end == '}' ? getenv(name) : NULL;
        free(name);
        if (value) {
            buffer_append_string(out, value);
            return end + braces;
        }
    }
    buffer_append_byte(out, text[0]);
    return text + 1;
}

/* A container's settings pass no shell, so ~ and variables are expanded here, as Python's os.path does it.
 * wordexp would also split the path at spaces and drop its quotes. */
static char *expand_path(const char *path)
{
    struct buffer expanded = {0};
    const size_t first_size = strcspn(path, "/");
    const char *home = path[0] == '~' ? home_folder((struct span){path + 1, first_size - 1}) : NULL;
    buffer_append_string(&expanded, home ? home : "");
    for (const char *rest = home ? path + first_size : path; *rest;) rest = expand_next(&expanded, rest);
    return expanded.data;
}

/* The path in `variable`, or else PARENT/NAME. */
static char *path_from(const char *variable, const char *parent, const char *name)
{
    const char *path = environment_value(variable);
    return path ? expand_path(path) : string_format("%s/%s", parent, name);
}

static bool is_true(const char *variable)
{
    static const char *const spellings[] = {"1", "on", "yes", "true"};
    const char *value = environment_value(variable);
    for (size_t i = 0; value && i < COUNT_OF(spellings); i++)
        if (strcasecmp(value, spellings[i]) == 0) return true;
    return false;
}

/* The token goes into a header, so it must be one word. */
static bool keep_token(struct hub_environment *environment, struct span text, const char *source,
                       struct error *err)
{
    while (text.size && isspace((uint8_t)text.data[0])) text = span_from(text, 1);
    while (text.size && isspace((uint8_t)text.data[text.size - 1])) text.size--;
    for (size_t i = 0; i < text.size; i++)
        if (!isgraph((uint8_t)text.data[i]))
            return error_set(err, ERROR_INVALID, "%s: must hold the token alone, without spaces", source);
    if (text.size) environment->token = string_format("%.*s", (int)text.size, text.data);
    return true;
}

static bool read_token(struct hub_environment *environment, const char *hub_home, struct error *err)
{
    const char *variable = variable_in_force("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    const char *given = environment_value(variable);
    if (given && !keep_token(environment, span_of(given), variable, err)) return false;
    if (environment->token) return true;
    char *path = path_from("HF_TOKEN_PATH", hub_home, "token");
    struct buffer text = {0};
    const bool ok = !file_exists(path) || (file_read_text(path, MAX_TOKEN_FILE_BYTES, &text, err) &&
                                           keep_token(environment, buffer_span(&text), path, err));
    buffer_free(&text);
    free(path);
    return ok;
}

static bool read_endpoint(struct hub_environment *environment, struct error *err)
{
    const char *given = environment_value("HF_ENDPOINT");
    struct span url = span_of(given ? given : "https://huggingface.co");
    if (!span_starts_with(url, span_of("https://")) && !span_starts_with(url, span_of("http://")))
        return error_set(err, ERROR_INVALID, "HF_ENDPOINT: must begin with https:// or http://");
    while (url.data[url.size - 1] == '/') url.size--;
    environment->endpoint = string_format("%.*s", (int)url.size, url.data);
    return true;
}

static bool read_timeout(const char *variable, long *seconds, struct error *err)
{
    const char *given = environment_value(variable);
    char *end = NULL;
    const long value = given ? strtol(given, &end, 10) : 0;
    *seconds = value ? MIN(value, MAX_TIMEOUT_SECONDS) : USUAL_TIMEOUT_SECONDS;
    return !given || (value >= 0 && end != given && !end[strspn(end, " \t\r\n")]) ||
           error_set(err, ERROR_INVALID, "%s: must be a whole number of seconds", variable);
}

bool hub_environment_read(struct hub_environment *environment, struct error *err)
{
    char *caches = path_from("XDG_CACHE_HOME", home_folder(span_of("")), ".cache");
    char *hub_home = path_from("HF_HOME", caches, "huggingface");
    const char *offline = variable_in_force("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE");
    *environment = (struct hub_environment){
        .cache_folder =
            path_from(variable_in_force("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), hub_home, "hub"),
        .withholds_token = is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN"),
        .offline = is_true(offline) ? offline : NULL,
        .hides_progress = is_true("HF_HUB_DISABLE_PROGRESS_BARS"),
        .avoids_symlinks = is_true("HF_HUB_DISABLE_SYMLINKS"),
    };
    const bool ok =
        read_endpoint(environment, err) &&
        read_timeout("HF_HUB_ETAG_TIMEOUT", &environment->question_seconds, err) &&
        read_timeout("HF_HUB_DOWNLOAD_TIMEOUT", &environment->stall_seconds, err) &&
        (environment->offline || environment->withholds_token || read_token(environment, hub_home, err));
    free(hub_home);
    free(caches);
    return ok;
}

void hub_environment_free(struct hub_environment *environment)
{
    free(environment->endpoint);
    free(environment->cache_folder);
    free(environment->token);
}
