#include "worker/model/quantized/module.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/memory.h"
#include "kernels/math/codes.h"
#include "worker/model/stored_check.h"

enum { WORD_BITS = 32, WORD_BYTES = 4 };

/* Despite its name, weight_scale_inv multiplies too. */
static const struct suffixes {
    const char *codes, *scales[2], *zeros, *groups, *shape;
} suffixes[] = {
    [PACKING_BYTES] = {".weight",
                       {".weight_scale", ".weight_scale_inv"},
                       ".weight_zero_point",
                       ".weight_g_idx",
                       ".weight_shape"},
    [PACKING_WORDS] =
        {".weight_packed", {".weight_scale"}, ".weight_zero_point", ".weight_g_idx", ".weight_shape"},
    [PACKING_NIBBLES] = {".weight_packed", {".weight_scale"}, .shape = ".weight_shape"},
    [PACKING_BLOCKS] = {".weight_blocks", .scales = {".weight_scales"}},
    [PACKING_GPTQ] = {".qweight", {".scales"}, ".qzeros", .groups = ".g_idx"},
    [PACKING_AWQ] = {".qweight", {".scales"}, .zeros = ".qzeros"},
};

/* One form, tried on a module's tensors. */
struct attempt {
    const struct module_search *search;
    const struct module_request *request;
    struct quantized_module module;
    const struct quantized_form *form;
    uint32_t passed_checks; /* The attempt that gets furthest has the most telling error. */
    struct error failure;
};

bool grid_refuse(const struct stored_grid *grid, struct error *err, const char *format, ...)
{
    char fault[sizeof err->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault, sizeof fault, format, arguments);
    va_end(arguments);
    return error_set(err, ERROR_INVALID, "%s: %.200s: %s", grid->item->shard->path, grid->item->stored->name,
                     fault);
}

/* `suffix` may be NULL. */
static struct stored_grid look_up(const struct module_search *search, const char *module, const char *suffix)
{
    if (!suffix) return (struct stored_grid){0};
    char *name = string_format("%s%s", module, suffix);
    const struct catalog_item *item = catalog_find(search->catalog, search->prefix, name);
    free(name);
    return (struct stored_grid){item, suffix, .row_outputs = 1};
}

static bool has_type(const struct stored_grid *grid, const char *type_name)
{
    return strcmp(grid->item->stored->type_name, type_name) == 0;
}

/* ---- Checks */

static bool refuse_type(struct attempt *attempt, const struct stored_grid *grid, const char *wanted)
{
    grid_refuse(grid, &attempt->failure, "dtype: %.40s is not supported here, only %s",
                grid->item->stored->type_name, wanted);
    attempt->failure.kind = ERROR_UNSUPPORTED;
    return false;
}

static bool refuse_missing(struct attempt *attempt, const char *suffix)
{
    const struct stored_grid *codes = &attempt->module.tensors[MODULE_CODES];
    struct span stem = span_of(attempt->request->module);
    /* An alias stands for the module's name and ".weight". */
    if (codes->item->aliased) {
        stem = span_of(codes->item->aliased->name);
        stem.size -= strlen(codes->suffix) - strlen(".weight");
        suffix += strlen(".weight");
    }
    return error_set(&attempt->failure, ERROR_INVALID, "%s: %.*s%s: missing, though the module is quantised",
                     codes->item->shard->path, (int)stem.size, stem.data, suffix);
}

static bool check_dimensions(struct attempt *attempt, const struct stored_grid *grid, const uint64_t *shape,
                             uint32_t dimensions)
{
    const struct stored_tensor *stored = grid->item->stored;
    attempt->passed_checks++;
    if (!stored_has_shape(stored, shape, dimensions)) {
        struct buffer fault = {0};
        stored_contrast_shape(stored, shape, dimensions, &fault);
        buffer_append_string(&fault, " for ");
        quantized_form_describe(attempt->form, &fault);
        grid_refuse(grid, &attempt->failure, "%s", fault.data);
        buffer_free(&fault);
        return false;
    }
    attempt->passed_checks++;
    if (stored->strided)
        return grid_refuse(grid, &attempt->failure, "is a view; save it after .contiguous()");
    return stored->bytes == (uint64_t)grid->rows * grid->columns * grid->element_bytes ||
           grid_refuse(grid, &attempt->failure, "data_offsets: do not match its shape and type");
}

/* One column may be stored as a vector, and one number as a scalar. */
static bool check_shape(struct attempt *attempt, const struct stored_grid *grid)
{
    const uint32_t dimensions = grid->item->stored->dimensions;
    const bool is_short = grid->columns == 1 && (dimensions == 1 || (dimensions == 0 && grid->rows == 1));
    const bool swaps = grid->transposed && !is_short;
    const uint64_t shape[] = {swaps ? grid->columns : grid->rows, swaps ? grid->rows : grid->columns};
    return check_dimensions(attempt, grid, shape, is_short ? dimensions : 2);
}

/* ---- The tensors */

static struct stored_grid *take(struct attempt *attempt, enum module_tensor tensor, const char *suffix)
{
    attempt->module.tensors[tensor] = look_up(attempt->search, attempt->request->module, suffix);
    return &attempt->module.tensors[tensor];
}

/* Returns the type that the tensor must have. */
static const char *lay_out_codes(const struct attempt *attempt, struct stored_grid *codes)
{
    const struct quantized_module *module = &attempt->module;
    const enum packing packing = module->form.packing;
    const bool in_words = packing == PACKING_WORDS || packing == PACKING_GPTQ || packing == PACKING_AWQ;
    codes->element_bytes = in_words ? WORD_BYTES : 1;
    const uint32_t per_element = codes->element_bytes * 8 / code_bits(module->form.code);
    codes->row_outputs = packing == PACKING_AWQ ? per_element : 1;
    codes->rows = DIVIDE_UP(module->outputs, codes->row_outputs);
    codes->columns = DIVIDE_UP(module->inputs, packing == PACKING_AWQ ? 1 : per_element);
    codes->transposed = packing == PACKING_GPTQ || packing == PACKING_AWQ ||
                        (packing == PACKING_BYTES && attempt->request->transposed);
    if (packing == PACKING_BYTES) return module->form.code == CODE_FP8 ? "F8_E4M3" : "I8";
    return in_words ? "I32" : "U8";
}

static bool find_codes(struct attempt *attempt, struct stored_grid *codes)
{
    const char *type_name = lay_out_codes(attempt, codes);
    attempt->passed_checks++;
    if (!has_type(codes, type_name)) return refuse_type(attempt, codes, type_name);
    if (attempt->form->packing != PACKING_BLOCKS) return check_shape(attempt, codes);
    const uint64_t shape[] = {codes->rows, DIVIDE_UP(attempt->module.inputs, CODE_BLOCK_INPUTS),
                              CODE_BLOCK_INPUTS / 2};
    return check_dimensions(attempt, codes, shape, COUNT_OF(shape));
}

/* A row for each `row_outputs` outputs, and a column for each group. */
static void lay_out_by_group(const struct quantized_module *module, struct stored_grid *grid,
                             uint32_t row_outputs)
{
    const uint32_t stored_outputs = module->outputs * (grid->item->of_both_halves ? 2 : 1);
    grid->first_output = grid->item->of_both_halves && grid->item->is_second_half ? module->outputs : 0;
    grid->row_outputs = row_outputs ? row_outputs : stored_outputs;
    grid->rows = DIVIDE_UP(stored_outputs, grid->row_outputs);
    grid->columns = DIVIDE_UP(module->inputs, module->form.group_inputs);
    grid->transposed = module->tensors[MODULE_CODES].transposed;
}

static bool find_scales(struct attempt *attempt, const struct suffixes *names)
{
    static const struct {
        const char *name;
        enum scale_type type;
    } types[] = {{"F32", SCALE_F32},
                 {"BF16", SCALE_BF16},
                 {"F16", SCALE_F16},
                 {"U8", SCALE_E8M0},
                 {"F8_E8M0", SCALE_E8M0}};
    struct stored_grid *scales = take(attempt, MODULE_SCALES, names->scales[0]);
    if (!scales->item) scales = take(attempt, MODULE_SCALES, names->scales[1]);
    if (!scales->item)
        return refuse_missing(attempt,
                              names->scales[1] ? ".weight_scale_inv or .weight_scale" : names->scales[0]);
    size_t i = 0;
    while (i < COUNT_OF(types) && !has_type(scales, types[i].name)) i++;
    if (i == COUNT_OF(types)) return refuse_type(attempt, scales, "F32, BF16, F16, U8 and F8_E8M0");
    attempt->module.scale_type = types[i].type;
    scales->element_bytes = scale_bytes(types[i].type);
    lay_out_by_group(&attempt->module, scales, attempt->form->block_outputs);
    return check_shape(attempt, scales);
}

/* They are packed into words along the outputs, or lie as the scales do, with a byte each. */
static bool find_zeros(struct attempt *attempt, const char *suffix)
{
    const struct quantized_form *form = attempt->form;
    struct stored_grid *zeros = take(attempt, MODULE_ZEROS, suffix);
    if (!zeros->item) return !form->needs_zeros || refuse_missing(attempt, suffix);
    const bool may_be_packed = form->packing != PACKING_BYTES && form->block_outputs == 1;
    const bool packed = may_be_packed && (form->packing != PACKING_WORDS || !has_type(zeros, "I8"));
    const char *type_name = packed ? "I32" : form->code == CODE_FP8 ? "F8_E4M3" : "I8";
    if (!has_type(zeros, type_name)) return refuse_type(attempt, zeros, type_name);
    zeros->element_bytes = packed ? WORD_BYTES : 1;
    lay_out_by_group(&attempt->module, zeros,
                     packed ? WORD_BITS / code_bits(form->code) : form->block_outputs);
    return check_shape(attempt, zeros);
}

static bool check_integers(struct attempt *attempt, struct stored_grid *vector, uint32_t count)
{
    if (!has_type(vector, "I32") && !has_type(vector, "I64"))
        return refuse_type(attempt, vector, "I32 and I64");
    vector->rows = 1;
    vector->columns = count;
    vector->element_bytes = has_type(vector, "I32") ? 4 : 8;
    return check_dimensions(attempt, vector, (const uint64_t[]){count}, 1);
}

static bool find_lists(struct attempt *attempt, const struct suffixes *names)
{
    const struct quantized_module *module = &attempt->module;
    struct stored_grid *groups = take(attempt, MODULE_GROUPS, names->groups);
    struct stored_grid *shape = take(attempt, MODULE_SHAPE, names->shape);
    if (!groups->item && names->groups && module->form.needs_order &&
        module->form.group_inputs < module->inputs)
        return refuse_missing(attempt, names->groups);
    return (!groups->item || check_integers(attempt, groups, module->inputs)) &&
           (!shape->item || check_integers(attempt, shape, 2));
}

/* ---- Choosing a form */

static bool try_form(struct attempt *attempt)
{
    const struct suffixes *names = &suffixes[attempt->form->packing];
    struct quantized_module *module = &attempt->module;
    *module = (struct quantized_module){*attempt->form, attempt->request->outputs,
                                        .inputs = attempt->request->inputs};
    const uint32_t all_inputs = ROUND_UP(module->inputs, CODE_BLOCK_INPUTS);
    if (module->form.group_inputs == 0 || module->form.group_inputs > all_inputs)
        module->form.group_inputs = all_inputs;
    struct stored_grid *codes = take(attempt, MODULE_CODES, names->codes);
    return codes->item && find_codes(attempt, codes) && find_scales(attempt, names) &&
           find_zeros(attempt, names->zeros) && find_lists(attempt, names);
}

static bool mean_the_same(const struct quantized_module *a, const struct quantized_module *b)
{
    const struct stored_grid *scales = &a->tensors[MODULE_SCALES];
    return a->form.packing == b->form.packing && a->form.code == b->form.code &&
           a->form.group_inputs == b->form.group_inputs &&
           (scales->rows == 1 || scales->row_outputs == b->tensors[MODULE_SCALES].row_outputs);
}

static bool refuse_codes(const struct module_search *search, const char *module, const char *fault,
                         struct error *err)
{
    struct buffer scheme = {0};
    quantization_describe(search->quantization, &scheme);
    grid_refuse(&(struct stored_grid){.item = module_codes(search, module)}, err,
                "%s config.json's quantization_config, which is %s", fault, scheme.data);
    buffer_free(&scheme);
    return false;
}

bool module_find(const struct module_search *search, const struct module_request *request,
                 struct quantized_module *module, struct error *err)
{
    struct attempt best = {0};
    bool found = false;
    for (uint32_t i = 0; i < search->quantization->form_count; i++) {
        struct attempt attempt = {search, request, .form = &search->quantization->forms[i]};
        if (try_form(&attempt)) {
            if (found && !mean_the_same(module, &attempt.module))
                return refuse_codes(search, request->module, "fits two different parts of", err);
            *module = attempt.module;
            found = true;
        } else if (attempt.passed_checks > best.passed_checks) {
            best = attempt;
        }
    }
    if (found) return true;
    if (best.passed_checks == 0)
        return refuse_codes(search, request->module, "holds quantised weights that do not fit", err);
    *err = best.failure;
    return false;
}

const struct catalog_item *module_codes(const struct module_search *search, const char *module)
{
    for (size_t packing = 0; packing < COUNT_OF(suffixes); packing++) {
        const struct catalog_item *item = look_up(search, module, suffixes[packing].codes).item;
        /* Without a scheme, a `weight` of an odd type is refused for that. */
        if (item && (packing != PACKING_BYTES || (search->quantization->method && !item->stored->usable)))
            return item;
    }
    return NULL;
}

bool module_exists(const struct module_search *search, const char *module)
{
    return look_up(search, module, ".weight").item || module_codes(search, module);
}

bool module_check_plain(const struct module_search *search, const char *module, struct error *err)
{
    if (!search->quantization->method) return true;
    for (const struct suffixes *names = suffixes; names < suffixes + COUNT_OF(suffixes); names++)
        for (size_t i = 0; i < COUNT_OF(names->scales); i++) {
            const struct stored_grid scales = look_up(search, module, names->scales[i]);
            if (scales.item)
                return grid_refuse(&scales, err,
                                   "an unused scale, since its module has no quantised weights");
        }
    return true;
}

char *module_label(const struct quantized_module *module, const char *name, const struct stored_grid *grid)
{
    const struct quantized_form *form = &module->form;
    return string_format("%s%s %s %u %u, %u bits in groups of %u, zeros less %d, %u outputs a row from %u%s",
                         name, grid->suffix, grid->item->stored->type_name, module->outputs, module->inputs,
                         code_bits(form->code), form->group_inputs, form->zeros_less_one,
                         grid->rows > 1 ? grid->row_outputs : 0, grid->first_output,
                         grid->transposed ? ", transposed" : "");
}
