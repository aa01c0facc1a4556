#include <stdio.h>
#include <unistd.h>

#include "common/memory.h"
#include "common/numbers.h"
#include "tests/unit/unit.h"
#include "tests/unit/worker/support.h"
#include "worker/mode.h"
#include "worker/model/checkpoint.h"
#include "worker/model/safetensors.h"

#define TENSOR(name, type, shape, offsets) \
    "\"" name "\":{\"dtype\":\"" type "\",\"shape\":[" shape "],\"data_offsets\":[" offsets "]}"

enum { DATA_BYTES = 24 };
static const char good[] =
    "{\"__metadata__\":{\"format\":\"pt\"}," TENSOR("b", "F32", "2", "12,20") "," TENSOR(
        "a", "BF16", "2,3", "0,12") "," TENSOR("mask", "BOOL", "2,2", "20,24") "}  ";

static bool parse(const char *json, struct arena *arena, struct safetensors_header *header, struct error *err)
{
    return safetensors_parse_header(span_of(json), DATA_BYTES, arena, header, err);
}

START_TEST(a_header_places_its_tensors)
{
    struct arena arena = {0};
    struct safetensors_header header;
    struct error err;
    ck_assert(parse(good, &arena, &header, &err));
    ck_assert_uint_eq(header.count, 3);
    const struct stored_tensor *tensors = header.tensors;
    ck_assert(tensors[0].type == NUMBER_BF16 && tensors[0].dimensions == 2 && tensors[0].shape[1] == 3);
    ck_assert(tensors[1].usable && tensors[1].offset_bytes == 12 && tensors[1].bytes == 8);
    ck_assert(!tensors[2].usable);
    arena_free(&arena);
}

static const struct {
    const char *json, *message;
} bad_headers[] = {
    {"[]", "damaged header"},
    {"{\"a\":3}", "a: dtype"},
    {"{" TENSOR("a", "F32", "5", "0,24") "}", "do not match its shape"},
    {"{" TENSOR("a", "F32", "6,4611686018427387905", "0,24") "}", "do not match its shape"},
    {"{" TENSOR("a", "F32", "-6", "0,24") "}", "shape: must hold whole numbers"},
    {"{" TENSOR("a", "F32", "6.0", "0,24") "}", "shape: must hold whole numbers"},
    {"{" TENSOR("a", "F32", "1,1,1,1,1,1,1,1,6", "0,24") "}", "shape: must be a list"},
    {"{" TENSOR("a", "F32", "6", "24,0") "}", "a start and an end"},
    {"{" TENSOR("a", "F32", "6", "24") "}", "a start and an end"},
    {"{" TENSOR("a", "F32", "7", "0,28") "}", "truncated"},
    {"{" TENSOR("a", "F32", "5", "0,20") "}", "too long"},
    {"{" TENSOR("a", "F32", "5", "4,24") "}", "leave a gap"},
    {"{" TENSOR("a", "F32", "4", "0,16") "," TENSOR("b", "F32", "4", "8,24") "}", "b: data_offsets: overlap"},
};

START_TEST(a_bad_header_is_refused_with_its_cause)
{
    struct arena arena = {0};
    struct safetensors_header header;
    struct error err;
    ck_assert(!parse(bad_headers[_i].json, &arena, &header, &err));
    assert_error(&err, bad_headers[_i].message);
    arena_free(&arena);
}

START_TEST(no_spoilt_header_reaches_past_the_data)
{
    static const char alphabet[] = "0123456789-,:[]{}\"\\e\xff";
    uint64_t random = 1;
    for (uint32_t trial = 0; trial < 5000; trial++) {
        char json[sizeof good];
        memcpy(json, good, sizeof good);
        for (uint32_t changes = 1 + trial % 3; changes > 0; changes--) {
            const char byte = alphabet[random_below(&random, sizeof alphabet - 1)];
            json[random_below(&random, sizeof good - 1)] = byte;
        }
        struct arena arena = {0};
        struct safetensors_header header;
        struct error err;
        const size_t count = parse(json, &arena, &header, &err) ? header.count : 0;
        for (size_t i = 0; i < count; i++)
            ck_assert_uint_le(header.tensors[i].offset_bytes + header.tensors[i].bytes, DATA_BYTES);
        arena_free(&arena);
    }
}

START_TEST(a_file_that_is_no_safetensors_says_what_it_is)
{
    size_t bytes;
    struct error err;
    ck_assert(
        !safetensors_header_bytes(span_of("version https://git-lfs.github.com/spec/v1"), 130, &bytes, &err));
    assert_error(&err, "git lfs pull");
    ck_assert(!safetensors_header_bytes(span_of("<!DOCTYPE html>"), 5000, &bytes, &err));
    assert_error(&err, "not a safetensors file");
    ck_assert(!safetensors_header_bytes((struct span){"\x50\0\0\0\0\0\0\0", 8}, 0x57, &bytes, &err));
    assert_error(&err, "truncated within its header");
}

/* ---- Checkpoints */

#define EMBEDDING "model.embed_tokens.weight"
#define HEAD "lm_head.weight"
#define PAIR(first, second) \
    "{" TENSOR(first, "F16", "2,2", "0,8") "," TENSOR(second, "F16", "2,2", "8,16") "}"

/* The file is gone again by the time that it returns. */
static struct checkpoint *open_checkpoint(const char *json, const char *data, struct model_spec *spec,
                                          struct checkpoint_options options)
{
    char folder[] = "/tmp/lockstep-test-XXXXXX";
    ck_assert_ptr_nonnull(mkdtemp(folder));
    char *path = string_format("%s/model.safetensors", folder);
    FILE *file = fopen(path, "wb");
    const uint64_t header_bytes = strlen(json);
    ck_assert(file && fwrite(&header_bytes, sizeof header_bytes, 1, file) &&
              fprintf(file, "%s%s", json, data) > 0);
    fclose(file);
    struct error err;
    struct checkpoint *checkpoint = checkpoint_open(folder, spec, options, &err);
    ck_assert(unlink(path) == 0 && rmdir(folder) == 0);
    free(path);
    ck_assert_msg(checkpoint, "%s", err.message);
    return checkpoint;
}

/* Summed over ranks, after each has read the first `read_bytes` of both tensors. */
static uint64_t hash_of(const char *json, const char *data, uint32_t ranks, size_t read_bytes)
{
    static const char *const names[] = {EMBEDDING, HEAD};
    uint64_t sum = 0;
    for (uint32_t rank = 0; rank < ranks; rank++) {
        struct model_spec spec = tiny_spec;
        struct checkpoint *checkpoint =
            open_checkpoint(json, data, &spec, (struct checkpoint_options){.rank = rank, .ranks = ranks});
        struct tensor_source *source = checkpoint_source(checkpoint);
        struct error err;
        for (size_t i = 0; i < COUNT_OF(names); i++) {
            struct tensor tensor = {.shape = {2, 2}};
            char bytes[8];
            ck_assert(source->find(source, names[i], &tensor, &err) &&
                      source->read(source, &tensor, 0, read_bytes, bytes, &err));
        }
        struct weights_hash hash;
        ck_assert(checkpoint_hash(checkpoint, &hash, &err));
        sum += hash.low;
        checkpoint_close(checkpoint);
    }
    return sum;
}

START_TEST(the_hash_depends_on_the_tensors_alone)
{
    const uint64_t hash = hash_of(PAIR(EMBEDDING, HEAD), "11111111abcdefgh", 1, 8);
    ck_assert_uint_eq(hash_of(PAIR(EMBEDDING, HEAD), "11111111abcdefgh", 3, 2), hash);
    ck_assert_uint_eq(hash_of(PAIR(HEAD, "embed_tokens.weight"), "abcdefgh11111111", 2, 0), hash);
    ck_assert_uint_ne(hash_of(PAIR(EMBEDDING, HEAD), "11111111abcdefgi", 2, 2), hash);
    ck_assert_uint_ne(hash_of(PAIR(HEAD, EMBEDDING), "11111111abcdefgh", 1, 8), hash);
}

/* The head is served as bf16, which has no room for the lowest bits of "1" to "7" in an f16, and has for "8".
 */
START_TEST(ranks_count_each_rounded_value_once_and_report_the_types)
{
    const uint32_t ranks = (uint32_t)_i;
    uint64_t rounded = 0;
    for (uint32_t rank = 0; rank < ranks; rank++) {
        struct model_spec spec = tiny_spec;
        const struct checkpoint_options options = {rank, ranks, "f16:hb", .counts_rounding = true};
        struct checkpoint *checkpoint =
            open_checkpoint(PAIR(EMBEDDING, HEAD), "1111111111812131", &spec, options);
        struct tensor_source *source = checkpoint_source(checkpoint);
        struct tensor embedding = {.shape = {2, 2}}, head = embedding;
        struct weights_hash hash;
        struct error err;
        uint16_t numbers[3];
        ck_assert(source->find(source, EMBEDDING, &embedding, &err) &&
                  source->find(source, HEAD, &head, &err));
        ck_assert(embedding.type == NUMBER_F16 && head.type == NUMBER_BF16);
        for (int twice = 0; twice < 2; twice++)
            ck_assert(source->read(source, &head, 0, sizeof numbers, numbers, &err));
        ck_assert(checkpoint_hash(checkpoint, &hash, &err));
        rounded += checkpoint_rounded_values(checkpoint);
        char *types = checkpoint_served_types(checkpoint);
        ck_assert_str_eq(types, options.types);
        free(types);
        checkpoint_close(checkpoint);
    }
    ck_assert_uint_eq(rounded, 3);
}

START_TEST(a_head_is_tied_by_the_flag_unless_the_file_has_another)
{
    static const struct {
        const char *json, *data;
        bool flag, tied;
    } cases[] = {
        {PAIR(EMBEDDING, HEAD), "1234567812345678", true, true},
        {PAIR(EMBEDDING, HEAD), "1234567812345679", true, false},
        {PAIR(EMBEDDING, HEAD), "1234567812345678", false, false},
        {PAIR(EMBEDDING, "other"), "1234567812345679", true, true},
        {PAIR(HEAD, "other"), "1234567812345679", true, true},
    };
    struct model_spec spec = {.names = llama_tensor_names, .tied_head = cases[_i].flag};
    struct checkpoint *checkpoint =
        open_checkpoint(cases[_i].json, cases[_i].data, &spec, (struct checkpoint_options){.ranks = 1});
    ck_assert_int_eq(spec.tied_head, cases[_i].tied);
    struct tensor_source *source = checkpoint_source(checkpoint);
    struct error err;
    ck_assert(source->find(source, EMBEDDING, &(struct tensor){.shape = {2, 2}}, &err));
    ck_assert(!source->find(source, EMBEDDING, &(struct tensor){.shape = {4, 0}}, &err));
    assert_error(&err, "its shape is [2, 2], but config.json makes it [4]");
    checkpoint_close(checkpoint);
}

/* Every module is 8 by 8. The first layer has seven, and the second four and its experts. */
START_TEST(the_shares_of_codes_are_those_of_the_tensors)
{
#define FP8(module, offsets) TENSOR("model.layers." module ".weight", "F8_E4M3", "1", offsets)
    static const char json[] = "{" FP8("0.self_attn.k_proj", "0,1") "," FP8("0.mlp.up_proj", "1,2") "," FP8(
        "1.mlp.experts.0.down_proj", "2,3") "}";
    struct model_spec spec = llama_spec((struct llama_sizes){8, 8, 8, 2, 8, {2, 2, 4}});
    spec.layers[1].feed_forward =
        (struct feed_forward_spec){.experts = {spec.layers[0].feed_forward.dense, .routing.experts = 2}};
    spec.quantization = (struct quantization){"fp8", {{PACKING_BYTES, .code = CODE_FP8}}, 1};
    struct checkpoint *checkpoint = open_checkpoint(json, "abc", &spec, (struct checkpoint_options){0});
    const struct stored_weights stored = stored_weights_of(checkpoint, &spec);
    ck_assert_double_eq(stored.coded_dense, 2.0 / 11);
    ck_assert_double_eq(stored.coded_experts, 1.0 / 3);
    checkpoint_close(checkpoint);
}

void add_tests(TCase *tests)
{
    tcase_add_test(tests, a_header_places_its_tensors);
    tcase_add_loop_test(tests, a_bad_header_is_refused_with_its_cause, 0, COUNT_OF(bad_headers));
    tcase_add_test(tests, no_spoilt_header_reaches_past_the_data);
    tcase_add_test(tests, a_file_that_is_no_safetensors_says_what_it_is);
    tcase_add_test(tests, the_hash_depends_on_the_tensors_alone);
    tcase_add_loop_test(tests, ranks_count_each_rounded_value_once_and_report_the_types, 1, 4);
    tcase_add_loop_test(tests, a_head_is_tied_by_the_flag_unless_the_file_has_another, 0, 5);
    tcase_add_test(tests, the_shares_of_codes_are_those_of_the_tensors);
}
