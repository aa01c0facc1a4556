/* The input's parts are a config.json, a safetensors header and its data. The modules are tiny, so that whole
 * ones fit. */
#include "common/numbers.h"
#include "tests/fuzz/fuzz.h"
#include "tests/unit/worker/module_in_memory.h"

enum { OUTPUTS = 8, INPUTS = 64 };

static const struct module_request requests[] = {
    {"m", OUTPUTS, INPUTS, false},
    {"m", OUTPUTS, INPUTS, true},
    {"m", OUTPUTS - 1, INPUTS - 1, false},
    {"m.experts.0.up_proj", OUTPUTS / 2, INPUTS, false},
};

/* A rank's share has the weights that the whole has there. */
static void check_module(const struct folder_in_memory *folder, const struct module_request *request)
{
    float whole[OUTPUTS * INPUTS], part[OUTPUTS * INPUTS];
    const struct share share = {1, request->outputs - 2};
    struct coding coding;
    struct error err = {0};
    if (!unpack_in_memory(folder, request, (struct share){0, request->outputs}, &coding, whole, &err)) {
        fuzz_check_refusal(&err);
        return;
    }
    CHECK(coding.group_inputs > 0 && coding.group_inputs % CODE_BLOCK_INPUTS == 0);
    CHECK(unpack_in_memory(folder, request, share, &coding, part, &err));
    for (uint32_t i = 0; i < share.count * request->inputs; i++)
        CHECK(part[i] == whole[share.first * request->inputs + i]);
}

void fuzz_one(struct span input)
{
    struct folder_in_memory folder = {.config = fuzz_take_part(&input)};
    const struct span header = fuzz_take_part(&input);
    folder.data = input;
    struct arena arena = {0};
    struct error ignored;
    if (!safetensors_parse_header(header, input.size, &arena, &folder.header, &ignored))
        folder.header = (struct safetensors_header){0};
    for (size_t i = 0; i < COUNT_OF(requests); i++) check_module(&folder, &requests[i]);
    arena_free(&arena);
}
