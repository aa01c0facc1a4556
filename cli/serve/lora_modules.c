#include "cli/serve/lora_modules.h"

#include "cli/hub/hub.h"
#include "common/memory.h"
#include "common/span.h"

static struct span name_of(const char *value)
{
    return (struct span){value, strcspn(value, "=")};
}

bool lora_modules_check(const struct settings *settings, struct error *err)
{
    const struct flag_texts *values = &settings->lora_modules;
    if (values->count > settings->max_loras)
        return error_set(err, ERROR_INVALID, "%u adapters, but --max-loras is %u", values->count,
                         settings->max_loras);
    for (uint32_t i = 0; i < values->count; i++) {
        const struct span value = span_of(values->items[i]), name = name_of(value.data);
        if (name.size == 0 || name.size + 1 >= value.size || value.data[0] == '{')
            return error_set(err, ERROR_INVALID, "\"%.*s\" is not NAME=PATH", SPAN_EXCERPT(value));
        for (uint32_t earlier = 0; earlier < i; earlier++)
            if (span_equal(name, name_of(values->items[earlier])))
                return error_set(err, ERROR_INVALID, "the name \"%.*s\" is given twice", SPAN_EXCERPT(name));
    }
    return true;
}

char *lora_module_resolve(const char *value, struct error *err)
{
    const struct span name = name_of(value);
    char *folder = hub_resolve((struct hub_request){.name = value + name.size + 1, .kind = HUB_ADAPTER}, err);
    char *resolved = folder ? string_format("%.*s=%s", (int)name.size, name.data, folder) : NULL;
    free(folder);
    return resolved;
}
