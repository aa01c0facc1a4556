#include "common/request_fields.h"

#include <float.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/check.h"
#include "common/numbers.h"

#define NAMED(json_name, schema_path, kind) .name = (json_name), .path = (schema_path), .type = (kind)
#define AT(member, kind) NAMED(#member, #member, kind)
#define WITHIN(parent, member, kind) NAMED(#member, parent "." #member, kind)
#define SAMPLING(member, kind)                             \
    WITHIN("sampling", member, kind), .is_sampling = true, \
                                      .sampling_offset = offsetof(struct sampling, member)

const struct request_field request_fields[] = {
    {AT(model, FIELD_TEXT)},
    {NAMED("system_fingerprint", "fingerprint", FIELD_TEXT)},
    {AT(cache_salt, FIELD_TEXT)},
    {AT(n, FIELD_COUNT)},
    {AT(best_of, FIELD_COUNT)},
    {AT(seed, FIELD_OTHER)},
    {AT(max_draft_tokens, FIELD_COUNT)},
    {AT(prediction, FIELD_OTHER)},
    {AT(parse_output, FIELD_SWITCH)},
    {AT(priority, FIELD_INTEGER), .least = (double)INT64_MIN, .most = (double)INT64_MAX,
     .score_has_flag = true, .help = "Among one caller's requests, a lower number runs first."},

    {WITHIN("prompt", truncate_prompt_tokens, FIELD_INTEGER), .least = -1, .most = UINT32_MAX,
     .help = "Keep only the prompt's last N tokens."},
    {WITHIN("prompt", truncation_side, FIELD_TEXT)},
    {WITHIN("prompt.chat", messages, FIELD_OTHER)},
    {WITHIN("prompt.chat", continue_final_message, FIELD_SWITCH)},
    {WITHIN("prompt.chat", reasoning_effort, FIELD_TEXT)},
    {WITHIN("prompt.chat", prefix_token_ids, FIELD_IDS)},
    {NAMED("chat_template_kwargs", "prompt.chat.template_arguments_json", FIELD_OTHER)},
    /* The years 1 to 9999, as in Python. */
    {WITHIN("prompt.chat", time_unix_seconds, FIELD_INTEGER), .least = -62135596800, .most = 253402300799,
     .help = "The time that the chat template sees. Default: now."},

    {SAMPLING(temperature, FIELD_NUMBER), .most = 100,
     .help = "0 always takes the most likely token. Default: 1."},
    {SAMPLING(top_k, FIELD_COUNT), .least = -1, .help = "Draw from the N most likely tokens."},
    {SAMPLING(top_p, FIELD_NUMBER), .most = 1,
     .help = "Draw from the fewest tokens that hold this share of the probability. Default: 1."},
    {SAMPLING(min_p, FIELD_NUMBER), .most = 1,
     .help = "Draw from tokens at least X times as likely as the most likely one."},
    {SAMPLING(repetition_penalty, FIELD_NUMBER), .least = 0.01F, .most = 100,
     .help = "Above 1, discourages the tokens of the prompt and the output. Default: 1."},
    {SAMPLING(presence_penalty, FIELD_NUMBER), .least = -2, .most = 2,
     .help = "Taken from the logit of a token that is in the output."},
    {SAMPLING(frequency_penalty, FIELD_NUMBER), .least = -2, .most = 2,
     .help = "The same, for each time that it is there."},
    {SAMPLING(min_tokens, FIELD_COUNT), .help = "Do not end the output before it has N tokens."},
    {WITHIN("sampling", logit_bias, FIELD_OTHER), .least = -100, .most = 100},
    {WITHIN("sampling", allowed_token_ids, FIELD_IDS)},
    {WITHIN("sampling", bad_words, FIELD_TEXTS), .help = "Never complete this word. May be repeated."},

    {WITHIN("stopping", max_tokens, FIELD_COUNT)},
    {NAMED("max_completion_tokens", "stopping.max_tokens", FIELD_COUNT)},
    {NAMED("stop", "stopping.strings", FIELD_TEXTS),
     .help = "End the output before this text. May be repeated."},
    {NAMED("stop_token_ids", "stopping.token_ids", FIELD_IDS)},
    {WITHIN("stopping", ignore_eos, FIELD_SWITCH), .help = "Go on past the model's end-of-sequence token."},
    {NAMED("include_stop_str_in_output", "stopping.include_match", FIELD_SWITCH)},
    {WITHIN("stopping", skip_special_tokens, FIELD_SWITCH)},

    {NAMED("logprobs_mode", "logprobs.mode", FIELD_OTHER)},
    {NAMED("logprob_token_ids", "logprobs.selected_ids", FIELD_IDS)},
    {AT(return_routed_experts, FIELD_SWITCH), .score_has_flag = true,
     .help = "With --json, list the experts that each position picked."},
    {AT(routed_experts_prompt_start, FIELD_COUNT), .score_has_flag = true,
     .help = "Leave the first N positions out of that list."},
    {0},
};

_Static_assert(COUNT_OF(request_fields) <= MAX_REQUEST_FIELDS, "Others size their arrays by this.");

const struct request_field *request_field_named(const char *name)
{
    for (const struct request_field *field = request_fields; field->name; field++)
        if (strcmp(field->name, name) == 0) return field;
    UNREACHABLE();
}

const struct request_field *request_field_at(struct span text)
{
    for (const struct request_field *field = request_fields; field->name; field++) {
        const struct span path = span_of(field->path);
        if (text.size > path.size && span_starts_with(text, path) && strchr(":.[", text.data[path.size]))
            return field;
    }
    return NULL;
}

struct spelling {
    char text[32];
};

/* With the fewest digits that tell a float from its neighbours. An integer is spelled in full. */
static struct spelling spell(const struct request_field *field, double value)
{
    struct spelling spelling;
    const bool is_whole = field->type == FIELD_INTEGER;
    for (int digits = is_whole ? 20 : FLT_DIG;; digits++) {
        snprintf(spelling.text, sizeof spelling.text, "%.*g", digits, value);
        if (digits >= FLT_DECIMAL_DIG || strtof(spelling.text, NULL) == value) return spelling;
    }
}

bool request_field_check(const struct request_field *field, double value, const char *written,
                         struct error *err)
{
    if (value >= field->least && value <= field->most) return true;
    const struct spelling own = spell(field, value);
    return error_set(err, ERROR_INVALID, "%s: %.*s is not from %s to %s", field->path,
                     SPAN_EXCERPT(span_of(written ? written : own.text)), spell(field, field->least).text,
                     spell(field, field->most).text);
}

bool sampling_check(const struct sampling *sampling, struct error *err)
{
    for (const struct request_field *field = request_fields; field->name; field++) {
        if (!field->is_sampling || field->type != FIELD_NUMBER) continue;
        const float *value = (const float *)((const char *)sampling + field->sampling_offset);
        if (!request_field_check(field, *value, NULL, err)) return false;
    }
    return true;
}
