/* The input's parts are an adapter_config.json, a line "NAME DTYPE ROWS COLUMNS" for each tensor, and bytes
 * that are repeated as their data. The readers of the files' own formats have other targets. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/json.h"
#include "common/numbers.h"
#include "tests/fuzz/fuzz.h"
#include "worker/peft/peft.h"

enum { MAX_RANK = 4, MAX_SIDE = 16, MAX_BYTES = 1024 };

static const struct lora_target targets[] = {
    {"model.layers.0.self_attn.q_proj", 3, 2, 0},
    {"model.layers.1.self_attn.q_proj", 3, 2, 0},
    {"model.layers.0.mlp.gate", 2, 2, 0},
    {"model.layers.0.mlp.experts.*.gate_proj", 3, 2, 2},
    {"model.layers.0.mlp.experts.*.up_proj", 3, 2, 2},
    {"model.layers.0.mlp.experts.*.down_proj", 2, 3, 2},
    {"lm_head", 5, 2, 0},
};

static const char *const file_names[] = {"adapter_config.json", "adapter_model.safetensors"};
static char folder[] = P_tmpdir "/fuzz-adapter-XXXXXX";
static char paths[2][sizeof folder + 32];
static struct model_spec spec;

static void remove_folder(void)
{
    for (size_t i = 0; i < COUNT_OF(paths); i++) unlink(paths[i]);
    rmdir(folder);
}

static void set_up(void)
{
    CHECK(mkdtemp(folder) && atexit(remove_folder) == 0);
    for (size_t i = 0; i < COUNT_OF(paths); i++)
        snprintf(paths[i], sizeof paths[i], "%s/%s", folder, file_names[i]);
    spec.names = llama_tensor_names;
    spec.layer_count = 2;
    spec.layers[1].attention.kv_layers_back = 1;
}

static void write_file(const char *path, struct span bytes)
{
    unlink(path); /* Some file systems flush a file that is truncated. */
    FILE *file = fopen(path, "wb");
    CHECK(file && fwrite(bytes.data, 1, bytes.size, file) == bytes.size && fclose(file) == 0);
}

static struct span take_word(struct span *text)
{
    size_t size = 0;
    while (size < text->size && text->data[size] > ' ') size++;
    const struct span word = {text->data, size};
    *text = span_from(*text, size + 1);
    return word;
}

static size_t take_side(struct span *text)
{
    const struct span word = take_word(text);
    size_t side = 0;
    for (size_t i = 0; i < word.size; i++) side = (10 * side + (word.data[i] & 15)) % MAX_SIDE;
    return side;
}

/* Returns the size of the data. */
static size_t append_header(struct buffer *file, struct span lines)
{
    size_t bytes = 0;
    buffer_append_string(file, "{\"__metadata__\":{}");
    while (lines.size) {
        buffer_append_byte(file, ',');
        json_write_string(file, take_word(&lines));
        const struct span type = take_word(&lines);
        const size_t rows = take_side(&lines), columns = take_side(&lines), start = bytes;
        bytes += rows * columns * (span_is(type, "F64") ? 8 : span_is(type, "F32") ? 4 : 2);
        buffer_append_string(file, ":{\"dtype\":");
        json_write_string(file, type);
        buffer_printf(file, ",\"shape\":[%zu,%zu],\"data_offsets\":[%zu,%zu]}", rows, columns, start, bytes);
    }
    buffer_append_byte(file, '}');
    return bytes;
}

static void write_tensors(struct span lines, struct span data)
{
    struct buffer file = {0};
    buffer_extend(&file, sizeof(uint64_t));
    const size_t data_bytes = append_header(&file, lines);
    const uint64_t header_bytes = file.size - sizeof header_bytes;
    memcpy(file.data, &header_bytes, sizeof header_bytes);
    if (data.size == 0) data = span_of("<");
    for (size_t i = 0; i < data_bytes; i++) buffer_append_byte(&file, data.data[i % data.size]);
    write_file(paths[1], buffer_span(&file));
    buffer_free(&file);
}

/* What the worker trusts. */
static bool check_adapter(struct peft_adapter *adapter, struct error *err)
{
    uint32_t highest = 0;
    for (size_t i = 0; i < COUNT_OF(targets); i++)
        for (uint32_t expert = 0; expert < MAX(targets[i].experts, 1U); expert++) {
            const struct lora_shape shape = peft_shape(adapter, i, expert);
            if (shape.rank == 0) continue;
            struct lora_factors factors;
            if (!peft_read(adapter, i, expert, &factors, err)) return false;
            highest = MAX(highest, shape.rank);
            CHECK(isfinite(shape.scale));
            for (uint32_t k = 0; k < shape.rank * targets[i].inputs; k++) CHECK(isfinite(factors.a[k]));
            for (uint32_t k = 0; k < shape.rank * targets[i].outputs; k++) CHECK(isfinite(factors.b[k]));
        }
    struct peft_summary summary;
    CHECK(peft_summarise(adapter, &summary, err) && highest >= 1 && highest <= MAX_RANK &&
          highest == summary.rank);
    return true;
}

void fuzz_one(struct span input)
{
    if (!spec.layer_count) set_up();
    write_file(paths[0], fuzz_take_part(&input));
    const struct span lines = fuzz_take_part(&input);
    write_tensors(lines, input);
    const struct peft_model model = {&spec,    targets,   COUNT_OF(targets),
                                     MAX_RANK, MAX_BYTES, .base_folders = {folder}};
    struct error err = {0};
    struct peft_adapter *adapter = peft_open(folder, &model, &err);
    if (!adapter || !check_adapter(adapter, &err)) fuzz_check_refusal(&err);
    peft_close(adapter);
}
