/* AWQ, as AutoAWQ's GEMM modules store it. The scales that it gave to activations are part of the weights.
 * `zero_point` is not read: AutoRound makes it false for symmetric weights, and stores their zero points too.
 */
#include "worker/model/quantized/scheme.h"

void read_awq(struct config_reader *reader)
{
    read_choice(reader, either_key(reader, "format", "version"), (const char *const[]){"gemm", NULL});
    if (span_is(read_text(reader, "backend", ""), "llm-awq"))
        REFUSE(reader, ERROR_UNSUPPORTED, "backend: \"llm-awq\" is not supported");
    const char *bits_key = either_key(reader, "w_bit", "bits");
    const uint32_t bits = read_integer(reader, bits_key, 4, 1, 64);
    if (bits != 4)
        REFUSE(reader, ERROR_UNSUPPORTED, "%s: %u is not supported for awq, only 4", bits_key, bits);
    const uint32_t group_inputs =
        read_group_inputs(reader, either_key(reader, "q_group_size", "group_size"), 128);
    add_form(reader, (struct quantized_form){PACKING_AWQ, CODE_INT4, 1, group_inputs, .needs_zeros = true});
}
