#include "tests/unit/worker/module_in_memory.h"

#include "common/check.h"
#include "common/memory.h"
#include "kernels/math/codes.h"
#include "worker/model/assembly.h"
#include "worker/model/quantized/scheme.h"
#include "worker/model/quantized/unpack.h"

static bool read_memory(void *context, const struct catalog_item *item, uint64_t offset_bytes, size_t bytes,
                        void *to, struct error *err)
{
    (void)err;
    const struct span *data = context;
    CHECK(offset_bytes + bytes <= item->stored->bytes);
    CHECK(item->stored->offset_bytes + item->stored->bytes <= data->size);
    memcpy(to, data->data + item->stored->offset_bytes + offset_bytes, bytes);
    return true;
}

static bool unpack(struct span data, const struct quantized_module *module, struct share outputs,
                   struct coding *coding, float *weights, struct error *err)
{
    struct unpacker unpacker = {.read = read_memory, .context = &data};
    struct coded_weights found = {.coding.group_inputs = CODE_BLOCK_INPUTS};
    bool ok = unpack_coding(&unpacker, module, &found, err);
    *coding = found.coding;
    const size_t record_bytes = record_layout_for(coding, module->inputs).bytes;
    uint8_t *records = NEW_ARRAY(uint8_t, outputs.count * record_bytes);
    uint32_t *order = NEW_ARRAY(uint32_t, module->inputs);
    const struct records_args args = {records, record_bytes, outputs.first, outputs.count, coding};
    ok = ok && unpack_order(&unpacker, module, order, err) && unpack_records(&unpacker, module, &args, err);
    for (size_t i = 0; ok && i < outputs.count; i++)
        dequantize_record(records + i * record_bytes, coding, module->inputs, order,
                          weights + i * module->inputs);
    free(order);
    free(records);
    unpacker_free(&unpacker);
    return ok;
}

static bool find(const struct module_search *search, const struct module_request *request,
                 struct quantized_module *module, struct error *err)
{
    if (module_codes(search, request->module)) return module_find(search, request, module, err);
    return module_check_plain(search, request->module, err) && error_set(err, ERROR_INVALID, "not quantised");
}

bool unpack_in_memory(const struct folder_in_memory *folder, const struct module_request *request,
                      struct share outputs, struct coding *coding, float *weights, struct error *err)
{
    struct model_spec *spec = NEW(struct model_spec);
    struct shards *shards = NEW(struct shards);
    shards->items[shards->count++] = (struct shard){.path = "memory", .header = folder->header};
    struct catalog catalog = {0};
    const struct module_search search = {&catalog, "", &spec->quantization};
    struct quantized_module module = {0};
    struct json_object *config = json_parse_object(folder->config, err);
    const bool ok = config && scheme_read(config, spec, err) &&
                    catalog_list(&catalog, shards, llama_tensor_names.aliases, err) &&
                    find(&search, request, &module, err) &&
                    unpack(folder->data, &module, outputs, coding, weights, err);
    json_object_put(config);
    arena_free(&shards->arena);
    free(shards);
    free(spec);
    return ok;
}
