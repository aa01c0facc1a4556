/* `lockstep pull` */
#include "cli/command.h"
#include "cli/hub/adapter_base.h"
#include "cli/hub/hub.h"
#include "common/memory.h"
#include "common/numbers.h"

struct pull_options {
    const char *revision;
    bool draft, adapter;
};

static struct flag_table pull_flags(uint32_t audience)
{
    static const struct flag rows[] = {
        {.name = "revision",
         .type = FLAG_TEXT,
         .offset = offsetof(struct pull_options, revision),
         .value_name = "NAME",
         .help = "A branch, a tag, refs/pr/N or a commit. Default: main."},
        {.name = "draft",
         .type = FLAG_SWITCH,
         .offset = offsetof(struct pull_options, draft),
         .help = "Fetch draft models or EAGLE heads, which need no tokenizer."},
        {.name = "adapter",
         .type = FLAG_SWITCH,
         .offset = offsetof(struct pull_options, adapter),
         .help = "Fetch LoRA adapters for --lora-modules, without their bases."},
    };
    return (struct flag_table){rows, COUNT_OF(rows), audience};
}

static bool pull(struct hub_request request, struct error *err)
{
    char *folder = hub_resolve(request, err);
    if (!folder) return false;
    const bool needs_base = request.kind == HUB_MODEL && folder_holds_adapter(folder);
    char *base = needs_base ? adapter_resolve_base(folder, true, err) : NULL;
    const bool ok = base || !needs_base;
    if (ok) puts(folder);
    free(base);
    free(folder);
    return ok;
}

static bool run_pull(const struct invocation *invocation, struct error *err)
{
    const struct pull_options *options = invocation->options;
    const struct flag_texts *names = &invocation->parsed.operands;
    if (names->count == 0)
        return error_set(err, ERROR_INVALID, "name a model, as in `lockstep pull openai-community/gpt2`");
    if (options->draft && options->adapter)
        return error_set(err, ERROR_INVALID, "--adapter: cannot be given with --draft");
    const enum hub_kind kind = options->draft ? HUB_DRAFT : options->adapter ? HUB_ADAPTER : HUB_MODEL;
    for (uint32_t i = 0; i < names->count; i++)
        if (!pull((struct hub_request){names->items[i], options->revision, kind, .newest = true}, err))
            return false;
    return true;
}

const struct command pull_command = {
    .name = "pull",
    .summary = "Download a model, or update it",
    .operands = "NAME...",
    .details =
        "Downloads the newest version of each model into the Hugging Face cache, and prints its folder.\n"
        "A LoRA adapter brings its base along.\n"
        "It reads the variables of huggingface_hub, such as HF_HUB_CACHE, HF_ENDPOINT and HF_TOKEN.",
    .examples = "  lockstep pull HuggingFaceTB/SmolLM2-360M-Instruct\n"
                "  lockstep pull openai-community/gpt2 --revision refs/pr/1\n"
                "  HF_HUB_CACHE=/models lockstep pull openai-community/gpt2 distilbert/distilgpt2\n",
    .most_operands = FLAG_MAX_TEXTS,
    .flags = pull_flags,
    .options_bytes = sizeof(struct pull_options),
    .run = run_pull,
};
