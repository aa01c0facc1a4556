#include "common/hosts.h"

#include "common/address.h"
#include "common/memory.h"

static bool check_one_host(const struct settings *settings, struct error *err)
{
    return settings->host_index == 0 ||
           error_set(err, ERROR_INVALID, "--host-index: needs --hosts, the number of hosts in the group");
}

static bool check_leader(const char *leader, struct error *err)
{
    struct address address;
    if (!leader) return error_set(err, ERROR_INVALID, "--hosts needs it, to say where host 0 is");
    return address_parse(leader, &address, err) &&
           (address.port != 0 || error_set(err, ERROR_INVALID, "the other hosts could not find port 0"));
}

bool hosts_check(const struct settings *settings, struct error *err)
{
    if (settings->hosts == 1) return check_one_host(settings, err);
    if (settings->host_index >= settings->hosts)
        return error_set(err, ERROR_INVALID, "--host-index: %u hosts are numbered from 0 to %u",
                         settings->hosts, settings->hosts - 1);
    if (settings->tensor_parallel % settings->hosts != 0)
        return error_set(err, ERROR_INVALID,
                         "--tensor-parallel: counts the ranks of all hosts, so %u must be a multiple of "
                         "--hosts, which is %u",
                         settings->tensor_parallel, settings->hosts);
    if (!check_leader(settings->leader, err)) return error_prefix(err, "--leader");
    if (!settings->link_key_file)
        return error_set(err, ERROR_INVALID,
                         "--link-key-file: --hosts needs it; give every host the same output of `openssl "
                         "rand -hex 32`");
    if (settings->part == PART_ROUTER && settings->host_index > 0)
        return error_set(err, ERROR_INVALID, "--part: only host 0 has a router");
    return !settings->spool_dir ||
           error_set(err, ERROR_INVALID,
                     "--spool-dir: uploads do not reach other hosts; with --hosts, use --weights-dir");
}

/* ---- Flags */

static void describe_as_given(const struct settings *settings, const char *name, struct buffer *out)
{
    const struct flag *flag = settings_flags(FOR_WORKER).rows;
    while (strcmp(flag->name, name) != 0) flag++;
    char *spelled = flag_spell(flag, settings, 0);
    const char *equals = spelled ? strchr(spelled, '=') : NULL;
    buffer_printf(out, "--%s %s\n", name, equals ? equals + 1 : spelled ? "given" : "not given");
    free(spelled);
}

void hosts_describe_flags(const struct settings *settings, struct buffer *out)
{
    static const char *const names[] = {
        "draft-tokens",    "draft-low-bit", "max-loras",        "max-lora-rank",    "lora-memory-mib",
        "quantize",        "activations",   "longrope",         "max-context",      "max-sequences",
        "kv-cache-tokens", "kv-cache-type", "max-batch-tokens", "state-memory-mib", NULL};
    for (const char *const *name = names; *name; name++) describe_as_given(settings, *name, out);
    buffer_printf(out, "--dtype %s\n", settings_dtype(settings) ? settings_dtype(settings) : "auto");
    buffer_printf(out, "--draft %s\n", settings_draft_is_model(settings) ? "a model" : settings->draft);
    buffer_printf(out, "--model %s\n", settings->adapter ? "an adapter" : "a whole model");
    buffer_printf(out, "--weights-dir %s\n", settings->weights_dir ? "given" : "not given");
    const struct flag_texts *modules = &settings->lora_modules;
    buffer_printf(out, "--lora-modules a list of %u\n", modules->count);
    for (const char *const *module = modules->items; module < modules->items + modules->count; module++)
        buffer_printf(out, "--lora-modules %.*s\n", (int)strcspn(*module, "="), *module);
}

static struct span take_until(struct span *rest, char end)
{
    const char *found = memchr(rest->data, end, rest->size);
    const struct span taken = {rest->data, found ? (size_t)(found - rest->data) : rest->size};
    *rest = span_from(*rest, taken.size + 1);
    return taken;
}

bool hosts_compare_flags(struct span own, struct span of_host_0, struct error *err)
{
    while (own.size > 0 || of_host_0.size > 0) {
        struct span value = take_until(&own, '\n'), other = take_until(&of_host_0, '\n');
        if (span_equal(value, other)) continue;
        const struct span name = take_until(&value, ' ');
        take_until(&other, ' ');
        return error_set(err, ERROR_PRECONDITION, "%.*s: %.*s, but %.*s on host 0", SPAN_EXCERPT(name),
                         SPAN_EXCERPT(value), SPAN_EXCERPT(other));
    }
    return true;
}

const char *hosts_folder(const struct settings *settings, uint32_t number)
{
    if (number == FOLDER_MODEL) return settings->model;
    if (number == FOLDER_WEIGHTS_DIR) return settings->weights_dir;
    if (number == FOLDER_ADAPTER) return settings->adapter;
    const uint32_t module = number - FOLDER_FIRST_LORA_MODULE;
    const char *equals =
        module < settings->lora_modules.count ? strchr(settings->lora_modules.items[module], '=') : NULL;
    return equals ? equals + 1 : NULL;
}
