#include "worker/peft/saved_name.h"

#include <fnmatch.h>

#include "common/numbers.h"

enum { MAX_NAME_BYTES = 512 };

static const char *const trainers_wrappers[] = {
    "base_model.model.",     "_orig_mod.",        "module.",
    "_fsdp_wrapped_module.", "_fpw_module.",      "_checkpoint_wrapped_module.",
    "_forward_module.",      "pretrained_model.", NULL};
static const char *const nesting[] = {"base_layer.", NULL};
static const char *const multimodal_wrapper[] = {"language_model.", NULL};

/* The first that matches counts. An adapter's name, such as "default", may follow a factor's. */
static const struct kind {
    const char *pattern;
    enum saved_role role;
    const char *ending;  /* Where the module's name stops. */
    const char *refusal; /* Unless NULL. */
} kinds[] = {
    {"*vision_tower.*", .role = SAVED_ELSEWHERE},
    {"*audio_tower.*", .role = SAVED_ELSEWHERE},
    {"*multi_modal_projector.*", .role = SAVED_ELSEWHERE},
    {"*embed_vision.*", .role = SAVED_ELSEWHERE},
    {"*embed_audio.*", .role = SAVED_ELSEWHERE},
    {"*.visual.*", .role = SAVED_ELSEWHERE},
    {"*.lora_embedding_*", .refusal = "an adapter on the embedding is not supported"},
    {"*.conv1d.lora_*", .refusal = "conv1d: an adapter on a convolution is not supported"},
    {"*.lora_magnitude_vector*", .refusal = "use_dora: DoRA is not supported"},
    {"*.lora_B.*bias", .refusal = "lora_bias: a bias on lora_B is not supported"},
    {"*.modules_to_save.*", .refusal = "modules_to_save: training whole modules is not supported"},
    {"*trainable_tokens*", .refusal = "trainable_token_indices: trained tokens are not supported"},
    {"*.bias", .refusal = "a trained bias is not supported"},
    {"*.lora_A.*weight", SAVED_A, .ending = ".lora_A."},
    {"*.lora_B.*weight", SAVED_B, .ending = ".lora_B."},
    {"*.weight", SAVED_WEIGHT, .ending = ".weight"},
    {"*", .refusal = "neither a lora_A.weight nor a lora_B.weight"},
};

static size_t part_bytes(const char *name, const char *const *parts)
{
    while (*parts && strncmp(name, *parts, strlen(*parts)) != 0) parts++;
    return *parts ? strlen(*parts) : 0;
}

/* Takes each of `parts` out of the name wherever it follows a dot or the start, and counts them. */
static uint32_t remove_parts(char *name, const char *const *parts)
{
    uint32_t removed = 0;
    char *to = name;
    while (*name) {
        size_t bytes = part_bytes(name, parts);
        removed += bytes > 0;
        if (bytes == 0) {
            bytes = strcspn(name, ".");
            bytes += name[bytes] == '.';
            to = (char *)memmove(to, name, bytes) + bytes;
        }
        name += bytes;
    }
    *to = '\0';
    return removed;
}

static const char *up_to(const char *name, const char *ending, struct arena *arena)
{
    const char *end = strstr(name, ending);
    return arena_copy(arena, (struct span){name, end ? (size_t)(end - name) : strlen(name)}).data;
}

bool saved_name_parse(const char *name, struct arena *arena, struct saved_name *saved, struct error *err)
{
    char bare[MAX_NAME_BYTES];
    if (strlen(name) >= sizeof bare) return error_set(err, ERROR_INVALID, "its name is too long");
    const struct kind *kind = kinds;
    while (kind < kinds + COUNT_OF(kinds) - 1 && fnmatch(kind->pattern, name, 0) != 0) kind++;
    if (kind->refusal) return error_set(err, ERROR_UNSUPPORTED, "%s", kind->refusal);
    *saved = (struct saved_name){.role = kind->role};
    if (kind->role == SAVED_ELSEWHERE) return true;
    memcpy(bare, name, strlen(name) + 1);
    remove_parts(bare, trainers_wrappers);
    saved->depth = remove_parts(bare, nesting);
    saved->key = up_to(bare, kind->ending, arena);
    remove_parts(bare, multimodal_wrapper);
    saved->module = up_to(bare, kind->ending, arena);
    return true;
}
