#include "worker/model/quantization.h"

void quantized_form_describe(const struct quantized_form *form, struct buffer *out)
{
    static const char *const codes[] = {
        [CODE_INT8] = "int8", [CODE_INT4] = "int4", [CODE_FP8] = "fp8", [CODE_FP4] = "fp4"};
    buffer_printf(out, "%s%s", form->packing == PACKING_BYTES ? "" : "packed ", codes[form->code]);
    if (form->group_inputs == 0)
        buffer_printf(out, " by %s", form->block_outputs ? "channel" : "tensor");
    else if (form->block_outputs == 1)
        buffer_printf(out, " in groups of %u", form->group_inputs);
    else
        buffer_printf(out, " in blocks of %ux%u", form->block_outputs, form->group_inputs);
    if (form->needs_zeros) buffer_append_string(out, " with zero points");
    if (form->needs_order) buffer_append_string(out, " in activation order");
}

void quantization_describe(const struct quantization *quantization, struct buffer *out)
{
    buffer_append_string(out, quantization->method ? quantization->method : "none");
    for (uint32_t i = 0; i < quantization->form_count; i++) {
        buffer_append_string(out, i ? " or " : ", ");
        quantized_form_describe(&quantization->forms[i], out);
    }
}
