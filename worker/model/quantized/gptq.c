/* GPTQ, as AutoGPTQ and GPTQModel store it. `sym` is not read, since the zero points are stored either way.
 */
#include "kernels/math/codes.h"
#include "worker/model/quantized/scheme.h"

static struct quantized_form read_form(struct config_reader *reader, struct quantized_form form)
{
    form.code = read_integer_code(reader, "bits", code_bits(form.code));
    form.group_inputs = read_group_inputs(reader, "group_size", form.group_inputs);
    form.needs_order = read_switch(reader, "desc_act", form.needs_order);
    add_form(reader, form);
    return form;
}

/* GPTQModel's `dynamic` gives other settings to the modules that match a pattern. */
static void read_exceptions(struct config_reader *reader, struct quantized_form usual)
{
    if (!reader->json || reader_has_failed(reader)) return;
    json_object_object_foreach(reader->json, pattern, settings) {
        if (span_starts_with(span_of(pattern), span_of("-:"))) continue;
        struct config_reader inner = reader_enter(reader, settings);
        refuse_if_set(&inner, "adapter");
        read_form(&inner, usual);
        reader_leave(reader, &inner, NULL);
    }
}

void read_gptq(struct config_reader *reader)
{
    static const char *const formats[] = {"gptq", "gptq_v2", NULL};
    const size_t format = read_choice(reader, either_key(reader, "format", "checkpoint_format"), formats);
    reader->spec->quantization.method = formats[format];
    refuse_if_set(reader, "is_marlin_format");
    refuse_if_set(reader, "adapter");
    refuse_if_set(reader, "rotation");
    const struct quantized_form defaults = {PACKING_GPTQ, CODE_INT4,           1,
                                            128,          .needs_zeros = true, .zeros_less_one = format == 0};
    const struct quantized_form usual = read_form(reader, defaults);
    struct config_reader exceptions = reader_enter(reader, json_member(reader->json, "dynamic"));
    read_exceptions(&exceptions, usual);
    reader_leave(reader, &exceptions, "dynamic");
}
