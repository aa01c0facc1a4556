#include "worker/model/config/classifier.h"

#include <fnmatch.h>

bool is_classifier(const struct json_object *config)
{
    const struct span class = config_class(config);
    return class.size && fnmatch("*ForSequenceClassification", class.data, 0) == 0 &&
           !json_member(json_member(config, "auto_map"), "AutoModelForSequenceClassification");
}

/* transformers saves neither setting for its default of two labels. */
static uint32_t count_labels(struct config_reader *reader)
{
    const struct json_object *names = json_member(reader->json, "id2label");
    if (!names) return read_integer(reader, "num_labels", 2, 1, MAX_LABELS);
    const int count = json_object_is_type(names, json_type_object) ? json_object_object_length(names) : 0;
    if (count >= 1 && count <= MAX_LABELS)
        return read_integer(reader, "num_labels", (uint32_t)count, 1, MAX_LABELS);
    REFUSE(reader, ERROR_INVALID, "id2label: must be an object with 1 to %d members", MAX_LABELS);
    return 1;
}

/* That of the loss with which transformers would train it. One label is a reward, whose loss has a sigmoid.
 */
static enum label_activation read_activation(struct config_reader *reader, uint32_t labels)
{
    const struct span problem = read_text(reader, "problem_type", "single_label_classification");
    if (span_is(problem, "regression")) return LABELS_IDENTITY;
    if (span_is(problem, "multi_label_classification")) return LABELS_SIGMOID;
    if (!span_is(problem, "single_label_classification"))
        REFUSE(reader, ERROR_UNSUPPORTED, "problem_type: \"%.*s\" is not supported", SPAN_EXCERPT(problem));
    return labels == 1 ? LABELS_SIGMOID : LABELS_SOFTMAX;
}

/* Some folders have -1, which matches no token. */
static uint32_t read_pad_id(struct config_reader *reader, const struct family *family,
                            const struct json_object *text_config)
{
    struct json_object *given;
    int64_t id = family->has_pad_id ? (int64_t)family->pad_id : -1;
    if (json_object_object_get_ex(text_config, "pad_token_id", &given)) {
        if (given && !json_object_is_type(given, json_type_int))
            REFUSE(reader, ERROR_INVALID, "pad_token_id: must be an id");
        id = given ? json_object_get_int64(given) : -1;
    }
    buffer_printf(reader->settings, "pad_token_id: %jd\n", (intmax_t)id);
    return id >= 0 && id < reader->spec->vocabulary ? (uint32_t)id : NO_PAD_ID;
}

void read_classifier(struct config_reader *reader, const struct family *family,
                     const struct json_object *text_config)
{
    struct model_spec *spec = reader->spec;
    spec->classifier.labels = count_labels(reader);
    spec->classifier.activation = read_activation(reader, spec->classifier.labels);
    spec->classifier.pad_id = read_pad_id(reader, family, text_config);
    spec->names.head = "score";
    spec->tied_head = false;
    spec->logit_factor = spec->logit_cap = 0;
}
