#include "router/request/truncation.h"

#include "common/message.h"
#include "common/request_fields.h"

bool read_truncation(const struct served_model *model, const Lockstep__V1__Prompt *prompt,
                     uint32_t output_tokens, struct truncation *out, struct error *err)
{
    const struct span side = message_span(prompt->truncation_side);
    *out = (struct truncation){SIZE_MAX, span_is(side, "right")};
    if (side.size > 0 && !out->keeps_start && !span_is(side, "left"))
        return error_set(err, ERROR_INVALID, "prompt.truncation_side: must be left or right");
    if (!prompt->truncate_prompt_tokens_presence_case) return true;

    const struct request_field *field = request_field_named("truncate_prompt_tokens");
    const int64_t given = prompt->truncate_prompt_tokens;
    if (!request_field_check(field, (double)given, NULL, err)) return false;
    if (given == 0) return error_set(err, ERROR_INVALID, "%s: 0 would leave no token", field->path);
    if (given < 0 && output_tokens >= model->context_tokens)
        return error_set(err, ERROR_INVALID, "%s: an output of %u tokens leaves no room in the context of %u",
                         field->path, output_tokens, model->context_tokens);
    out->kept_tokens = given < 0 ? model->context_tokens - output_tokens : (size_t)given;
    return true;
}

struct frame {
    size_t before, after;
};

/* How many tokens the tokenizer puts around any text. */
static struct frame frame_of(const struct tokenizer *tokenizer)
{
    const struct encode_options options = {.add_special_tokens = true};
    struct id_list empty = {0}, filled = {0};
    struct frame frame = {0};
    struct error ignored;
    if (tokenizer_encode(tokenizer, span_of(""), options, &empty, &ignored) &&
        tokenizer_encode(tokenizer, span_of("a"), options, &filled, &ignored)) {
        while (frame.before < empty.count && empty.ids[frame.before] == filled.ids[frame.before])
            frame.before++;
        frame.after = empty.count - frame.before;
    }
    id_list_free(&empty);
    id_list_free(&filled);
    return frame;
}

bool truncate_prompt(struct id_list *ids, struct truncation truncation, const struct tokenizer *tokenizer)
{
    const size_t kept = truncation.kept_tokens;
    if (ids->count <= kept) return false;
    struct frame frame = tokenizer ? frame_of(tokenizer) : (struct frame){0};
    if (frame.before + frame.after > kept) frame = (struct frame){0};
    const size_t front = truncation.keeps_start ? kept - frame.after : frame.before, back = kept - front;
    memmove(ids->ids + front, ids->ids + ids->count - back, back * sizeof *ids->ids);
    ids->count = kept;
    return true;
}
