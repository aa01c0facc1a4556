/* `lockstep pull` */
#include "cli/command.h"
#include "cli/hub/hub.h"
#include "common/memory.h"
#include "common/numbers.h"

struct pull_options {
    const char *revision;
    bool draft;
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
    };
    return (struct flag_table){rows, COUNT_OF(rows), audience};
}

static bool run_pull(const struct invocation *invocation, struct error *err)
{
    const struct pull_options *options = invocation->options;
    const struct flag_texts *names = &invocation->parsed.operands;
    if (names->count == 0)
        return error_set(err, ERROR_INVALID, "name a model, as in `lockstep pull openai-community/gpt2`");
    for (uint32_t i = 0; i < names->count; i++) {
        char *folder = hub_resolve((struct hub_request){.name = names->items[i],
                                                        .revision = options->revision,
                                                        .draft = options->draft,
                                                        .newest = true},
                                   err);
        if (!folder) return false;
        puts(folder);
        free(folder);
    }
    return true;
}

const struct command pull_command = {
    .name = "pull",
    .summary = "Download a model, or update it",
    .operands = "NAME...",
    .details =
        "Downloads the newest version of each model into the Hugging Face cache, and prints its folder.\n"
        "It reads the variables of huggingface_hub, such as HF_HUB_CACHE, HF_ENDPOINT and HF_TOKEN.",
    .examples = "  lockstep pull HuggingFaceTB/SmolLM2-360M-Instruct\n"
                "  lockstep pull openai-community/gpt2 --revision refs/pr/1\n"
                "  HF_HUB_CACHE=/models lockstep pull openai-community/gpt2 distilbert/distilgpt2\n",
    .most_operands = FLAG_MAX_TEXTS,
    .flags = pull_flags,
    .options_bytes = sizeof(struct pull_options),
    .run = run_pull,
};
