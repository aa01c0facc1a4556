#include "worker/peft/modules.h"

#include <stdlib.h>

static int compare_targets(const void *left, const void *right)
{
    return strcmp((*(const struct lora_target *const *)left)->module,
                  (*(const struct lora_target *const *)right)->module);
}

struct module_index modules_index(const struct peft_model *model, struct arena *arena)
{
    const struct lora_target **sorted = ARENA_ARRAY(arena, const struct lora_target *, model->target_count);
    for (size_t i = 0; i < model->target_count; i++) sorted[i] = &model->targets[i];
    qsort(sorted, model->target_count, sizeof(const struct lora_target *), compare_targets);
    return (struct module_index){model, sorted, arena};
}

static const struct lora_target *named(const struct module_index *index, const char *module)
{
    const struct lora_target wanted = {.module = module}, *key = &wanted;
    const struct lora_target **found = bsearch(&key, index->sorted, index->model->target_count,
                                               sizeof(const struct lora_target *), compare_targets);
    return found ? *found : NULL;
}

/* An adapter of the bare decoder lacks the prefix. */
static const struct lora_target *find(const struct module_index *index, const char *module)
{
    const struct lora_target *target = named(index, module);
    const char *prefix = index->model->spec->names.prefix;
    return target ? target : named(index, arena_format(index->arena, "%s%s", prefix, module));
}

static bool find_matrix(const struct module_index *index, const char *module, struct found_module *found)
{
    *found = (struct found_module){{find(index, module)}, 1, .expert_count = 1};
    return found->targets[0] && !found->targets[0]->experts;
}

static bool find_one_expert(const struct module_index *index, const char *module, struct found_module *found)
{
    static const char experts[] = ".experts.";
    const char *number = strstr(module, experts);
    if (!number) return false;
    number += strlen(experts);
    const size_t digits = strspn(number, "0123456789");
    const unsigned long expert = strtoul(number, NULL, 10);
    const struct lora_target *stack =
        find(index, arena_format(index->arena, "%.*s*%s", (int)(number - module), module, number + digits));
    *found = (struct found_module){{stack}, 1, (uint32_t)expert, 1, .is_one_expert = true};
    return digits > 0 && stack && expert < stack->experts;
}

static bool find_by_alias(const struct module_index *index, const char *tensor,
                          const struct tensor_alias *alias, struct found_module *found)
{
    const int scope = (int)strlen(tensor) - (int)strlen(alias->stored);
    if (scope < 1 || tensor[scope - 1] != '.' || strcmp(tensor + scope, alias->stored) != 0) return false;
    *found = (struct found_module){.target_count = alias->names[1] ? 2 : 1};
    for (uint32_t i = 0; i < found->target_count; i++) {
        const char *name = alias->names[i], *suffix = strrchr(name, '.');
        found->targets[i] =
            find(index, arena_format(index->arena, "%.*s%.*s", scope, tensor, (int)(suffix - name), name));
        if (!found->targets[i]) return false;
    }
    found->expert_count = found->targets[0]->experts ? found->targets[0]->experts : 1;
    return true;
}

bool modules_find(const struct module_index *index, const char *module, const char *parameter,
                  struct found_module *found)
{
    if (find_matrix(index, module, found) || find_one_expert(index, module, found)) return true;
    const char *tensor = arena_format(index->arena, "%s.%s", module, parameter);
    for (const struct tensor_alias *alias = index->model->spec->names.aliases; alias && alias->stored;
         alias++)
        if (find_by_alias(index, tensor, alias, found)) return true;
    return false;
}

bool modules_is_spare(const struct module_index *index, const char *module)
{
    const struct model_spec *spec = index->model->spec;
    const char *layers = arena_format(index->arena, "%s.", spec->names.layers), *at = strstr(module, layers);
    if (!at || !spec->names.attention.key) return false;
    char *rest;
    const unsigned long layer = strtoul(at + strlen(layers), &rest, 10);
    return layer < spec->layer_count && spec->layers[layer].attention.kv_layers_back && *rest == '.' &&
           (strcmp(rest + 1, spec->names.attention.key) == 0 ||
            strcmp(rest + 1, spec->names.attention.value) == 0);
}
