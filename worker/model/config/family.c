#include "worker/model/config/family.h"

#include <fnmatch.h>

#include "common/numbers.h"
#include "worker/model/config/classifier.h"

/* The build defines FAMILIES(X) to give X the name of each file in worker/model/families. */
#include "families.h"

#define DECLARE(name) extern const struct family name##_family;
#define LIST(name) &name##_family,

FAMILIES(DECLARE)
static const struct family *const families[] = {FAMILIES(LIST) NULL};

struct span config_class(const struct json_object *json)
{
    const struct json_object *classes = json_member(json, "architectures");
    return json_span(json_object_is_type(classes, json_type_array) ? json_object_array_get_idx(classes, 0)
                                                                   : NULL);
}

/* transformers goes by model_type alone, and tools write the names of their wrappers here, such as
 * FSDPLlamaForCausalLM. But a class for another task has no trained head, and one with code of its own in the
 * folder may compute anything. */
static bool takes_class(const struct family *family, const struct json_object *json, struct span class)
{
    static const char *const patterns[] = {"*ForCausalLM", "*LMHeadModel", "*WithValueHead",
                                           "GPT2DoubleHeadsModel", "OptimizedModule"};
    if (class.size == 0 || span_is(class, family->classes[0]) || span_is(class, family->classes[1]) ||
        is_classifier(json))
        return true;
    if (json_member(json, "auto_map")) return false;
    for (size_t i = 0; i < COUNT_OF(patterns); i++)
        if (fnmatch(patterns[i], class.data, 0) == 0) return true;
    return false;
}

static bool has_type(const struct family *family, struct span type)
{
    return span_is(type, family->model_type) ||
           (family->other_model_type && span_is(type, family->other_model_type));
}

static void refuse_type(struct span type, struct span class, struct error *err)
{
    struct buffer known = {0};
    for (const struct family *const *family = families; *family; family++)
        buffer_printf(&known, "%s%s",
                      family == families ? ""
                      : family[1]        ? ", "
                                         : " and ",
                      (*family)->model_type);
    error_set(err, ERROR_UNSUPPORTED, "model_type: \"%.*s\"%s%.*s is not supported, only %s",
              SPAN_EXCERPT(type), class.size ? " of " : "", SPAN_EXCERPT(class), known.data);
    buffer_free(&known);
}

const struct family *family_find(struct span model_type, const struct json_object *config, struct error *err)
{
    const struct span class = config_class(config);
    for (const struct family *const *family = families; *family; family++) {
        if (!has_type(*family, model_type)) continue;
        if (takes_class(*family, config, class)) return *family;
        error_set(err, ERROR_UNSUPPORTED, "architectures: \"%.*s\" is not supported, only %s",
                  SPAN_EXCERPT(class), (*family)->classes[0]);
        return NULL;
    }
    if (model_type.size == 0)
        error_set(err, ERROR_INVALID, "model_type: missing; the folder must be one that transformers saved");
    else
        refuse_type(model_type, class, err);
    return NULL;
}
