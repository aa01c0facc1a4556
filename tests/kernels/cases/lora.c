#include "kernels/math/lora.h"

#include <math.h>

#include "common/bounds.h"
#include "tests/kernels/cases/cases.h"
#include "tests/kernels/picks.h"
#include "tests/kernels/products.h"
#include "tests/kernels/weights.h"

enum {
    UNTOUCHED = 512, /* Exact in every number type, and beyond any result. */
    ADAPTERS = 3,
    FIRST_TERM = 2,
};

/* The last adapter has no term of any rank. */
static const uint32_t PLACES[ADAPTERS + 2] = {0, 1, MAX_LORA_PLACES, 7, 300};

struct lora_shape {
    uint32_t rows, inputs, rank, part_outputs[MAX_LORA_PARTS];
    enum epilogue epilogue;
    bool interleaved, in_by_pick;
    uint32_t top_k, experts;
};

/* The arguments, with the host's pointers. */
struct lora_call {
    struct lora_args args;
    struct lora_term *terms; /* [ADAPTERS, terms_of_each] */
};

static uint32_t terms_of_each(const struct lora_args *args)
{
    return MAX(args->experts, 1) * args->part_count;
}

static size_t repeats(const struct lora_args *args)
{
    return MAX(args->picks.top_k, 1);
}

static size_t in_floats_per_row(const struct lora_args *args)
{
    return args->inputs * (args->in_by_pick ? repeats(args) : 1);
}

static uint32_t result_columns(const struct lora_args *args)
{
    return product_columns(args->epilogue, lora_outputs(args));
}

/* ---- Making calls up */

/* The first adapter has the highest rank throughout. The others have any, and leave some parts alone. */
static struct lora_term *random_terms(struct trial *trial, const struct lora_args *args,
                                      uint32_t highest_rank)
{
    const uint32_t count = terms_of_each(args);
    struct lora_term *terms = TRIAL_ARRAY(trial, struct lora_term, ADAPTERS * count);
    for (uint32_t i = 0; i < ADAPTERS * count; i++) {
        const size_t rank = i < count ? highest_rank : i % 4 == 1 ? 0 : 1 + random_below(trial, highest_rank);
        terms[i] = (struct lora_term){
            random_floats(trial, rank * args->inputs, 3 / sqrtf((float)args->inputs)),
            random_floats(trial, rank * args->part_outputs[i % args->part_count], 1 / sqrtf((float)rank + 1)),
            (uint32_t)rank, 1 + random_float(trial, 0.5F)};
    }
    return terms;
}

/* Long runs, as prompts make, among single rows. Padding has none. */
static uint32_t *random_places(struct trial *trial, const struct lora_args *args)
{
    uint32_t *places = TRIAL_ARRAY(trial, uint32_t, args->rows);
    for (uint32_t row = 0, run = 1; row < args->rows; run++)
        for (const uint32_t end = MIN(row + (run % 4 == 2 ? 37 : 1), args->rows); row < end; row++)
            places[row] = args->experts && picks_pad(&args->picks, row) ? 0 : PLACES[run % COUNT_OF(PLACES)];
    return places;
}

static struct lora_call random_call(struct trial *trial, const struct lora_shape *shape)
{
    struct lora_args args = {.epilogue = shape->epilogue,
                             .rows = shape->rows,
                             .inputs = shape->inputs,
                             .interleaved = shape->interleaved,
                             .experts = shape->experts,
                             .in_by_pick = shape->in_by_pick};
    for (uint32_t part = 0; part < MAX_LORA_PARTS; part++)
        if ((args.part_outputs[part] = shape->part_outputs[part])) args.part_count = part + 1;
    if (shape->experts) args.picks = picks_random(trial, shape->rows, shape->top_k, shape->experts);
    args.places = random_places(trial, &args);
    args.in = random_floats(trial, shape->rows * in_floats_per_row(&args), 1);
    args.sums = random_bias(trial, (size_t)lora_items(&args) * lora_outputs(&args), shape->epilogue);
    device_demand(trial, (struct backend_demand){.lora_rows = lora_items(&args), .lora_rank = shape->rank});
    return (struct lora_call){args, random_terms(trial, &args, shape->rank)};
}

/* ---- Running them */

/* Aligned to its elements and no more. */
static const float *upload_factors(struct trial *trial, const float *factors, size_t count)
{
    float *shifted = TRIAL_ARRAY(trial, float, count + 1);
    shifted[0] = NAN;
    memcpy(shifted + 1, factors, count * sizeof *factors);
    return device_floats(trial, shifted, count + 1) + 1;
}

/* Whatever is not to be read is poison, or NULL. */
static const struct lora_term *const *upload_adapters(struct trial *trial, const struct lora_call *call)
{
    const struct lora_args *args = &call->args;
    const size_t count = terms_of_each(args), bytes = (FIRST_TERM + count) * sizeof(struct lora_term);
    const struct lora_term **adapters = device_output(trial, NULL, (MAX_LORA_PLACES + 1) * sizeof(void *));
    for (size_t adapter = 0; adapter <= ADAPTERS; adapter++) {
        struct lora_term *terms = TRIAL_ARRAY(trial, struct lora_term, FIRST_TERM + count);
        memset(terms, 0xff, FIRST_TERM * sizeof *terms);
        for (size_t i = 0; adapter < ADAPTERS && i < count; i++) {
            const struct lora_term term = call->terms[adapter * count + i];
            if (term.rank == 0) continue;
            terms[FIRST_TERM + i] = (struct lora_term){
                upload_factors(trial, term.a, (size_t)term.rank * args->inputs),
                upload_factors(trial, term.b, (size_t)term.rank * args->part_outputs[i % args->part_count]),
                term.rank, term.scale};
        }
        /* An input would be read back, and its addresses would enter the digests that builds compare. */
        const void *uploaded = device_output(trial, terms, bytes);
        device_write(trial, adapters + PLACES[adapter + 1], &uploaded, sizeof uploaded);
    }
    return adapters;
}

static struct grid out_grid(struct trial *trial, const struct lora_args *args)
{
    const struct grid shape = {product_type(trial, args->epilogue), lora_items(args), result_columns(args),
                               .margin = random_below(trial, 4)};
    float *floats = TRIAL_ARRAY(trial, float, (size_t)shape.rows *shape.width);
    for (size_t i = 0; i < (size_t)shape.rows * shape.width; i++) floats[i] = UNTOUCHED;
    return grid_create(trial, shape, floats);
}

static float *run_with(struct trial *trial, struct lora_args args, const struct lora_term *const *adapters)
{
    const struct grid shape = {NUMBER_F32, lora_items(&args), lora_outputs(&args),
                               .margin = random_below(trial, 4)};
    const struct grid sums = grid_create(trial, shape, args.sums);
    const struct grid out = args.epilogue == EPILOGUE_STORE ? (struct grid){0} : out_grid(trial, &args);
    args.sums = sums.first, args.sums_stride = sums.stride;
    args.out = out.first, args.out_stride = out.stride;
    args.in = device_operands(trial, args.in, args.rows * in_floats_per_row(&args));
    args.places = device_words(trial, args.places, args.rows);
    args.adapters = adapters;
    args.first_term = FIRST_TERM;
    if (args.experts) args.picks = picks_upload(trial, &args.picks, args.experts);
    trial->backend->ops->lora(trial->backend, &args);
    float *stored = grid_read(trial, sums);
    return args.epilogue == EPILOGUE_STORE ? stored : grid_read(trial, out);
}

/* ---- What must change no bit */

static void check_fewer_rows(struct trial *trial, const struct lora_args *all,
                             const struct lora_term *const *adapters, const float *whole)
{
    static const uint32_t counts[] = {1, 3, 10, 45};
    const size_t row_results = repeats(all) * result_columns(all);
    for (size_t i = 0; i < COUNT_OF(counts) && counts[i] < all->rows; i++) {
        const uint32_t *rows = random_permutation(trial, all->rows);
        struct lora_args some = *all;
        some.rows = counts[i];
        some.sums = chosen_rows(trial, all->sums, repeats(all) * lora_outputs(all), rows, some.rows);
        some.in = chosen_rows(trial, all->in, in_floats_per_row(all), rows, some.rows);
        some.places = chosen_rows(trial, all->places, 1, rows, some.rows);
        if (all->experts) some.picks = picks_of_rows(trial, &all->picks, rows, some.rows, all->experts);
        expect_same(trial, "fewer rows", run_with(trial, some, adapters),
                    chosen_rows(trial, whole, row_results, rows, some.rows), some.rows * row_results);
    }
}

/* Every third row is NaN, and the rows without an adapter do not read their inputs. */
static void check_nan_neighbours(struct trial *trial, struct lora_args args,
                                 const struct lora_term *const *adapters, const float *whole)
{
    const size_t width = in_floats_per_row(&args), row_results = repeats(&args) * result_columns(&args);
    float *in = columns_from(trial, args.in, args.rows, width, 0, width);
    for (size_t i = 0; i < args.rows * width; i++)
        if (i / width % 3 == 0 || args.places[i / width] == 0) in[i] = NAN;
    args.in = in;
    const float *results = run_with(trial, args, adapters);
    REQUIRE(trial, args.places[0] == PLACES[1] && isnan(results[0]));
    for (size_t row = 0; row < args.rows; row++)
        if (row % 3 || args.places[row] == 0)
            expect_same(trial, "among rows of NaN", results + row * row_results, whole + row * row_results,
                        row_results);
}

/* Columns of [items, the parts' outputs] or of the results, as a rank that holds a share of each part has
 * them. */
static float *share_of(struct trial *trial, const struct lora_args *all, const struct lora_args *share,
                       const uint32_t *firsts, const float *floats, uint32_t divisor)
{
    const size_t width = lora_outputs(share) / divisor, whole_width = lora_outputs(all) / divisor;
    float *taken = TRIAL_ARRAY(trial, float, lora_items(all) * width);
    for (size_t item = 0; item < lora_items(all); item++)
        for (uint32_t part = 0; part < all->part_count; part++)
            for (uint32_t i = 0; i < share->part_outputs[part]; i++)
                taken[item * width + lora_column(share, part, i) / divisor] =
                    floats[item * whole_width + lora_column(all, part, firsts[part] + i) / divisor];
    return taken;
}

static void check_share(struct trial *trial, const struct lora_call *call, const float *whole)
{
    const struct lora_args *all = &call->args;
    const uint32_t count = ADAPTERS * terms_of_each(all);
    struct lora_call share = {*all, TRIAL_ARRAY(trial, struct lora_term, count)};
    uint32_t firsts[MAX_LORA_PARTS] = {0};
    for (uint32_t part = 0; part < all->part_count; part++) {
        firsts[part] = all->part_outputs[part] / 14 * 2;
        share.args.part_outputs[part] = all->part_outputs[part] / 10 * 6;
    }
    for (uint32_t i = 0, part = 0; i < count; i++, part = i % all->part_count) {
        share.terms[i] = call->terms[i];
        share.terms[i].b = columns_from(trial, call->terms[i].b, call->terms[i].rank, all->part_outputs[part],
                                        firsts[part], share.args.part_outputs[part]);
    }
    share.args.sums = share_of(trial, all, &share.args, firsts, all->sums, 1);
    expect_same(trial, "a share of the outputs", run_with(trial, share.args, upload_adapters(trial, &share)),
                share_of(trial, all, &share.args, firsts, whole, epilogue_is_gated(all->epilogue) ? 2 : 1),
                (size_t)lora_items(all) * result_columns(&share.args));
}

static void check_lora(struct trial *trial, const void *shape)
{
    const struct lora_call call = random_call(trial, shape);
    const struct lora_args *args = &call.args;
    const struct lora_term *const *adapters = upload_adapters(trial, &call);
    const float *whole = run_with(trial, *args, adapters);
    expect_close(trial, "results", whole, (size_t)lora_items(args) * result_columns(args),
                 product_tolerance(trial, args->epilogue, args->inputs, false));
    if (!trial->reference) return;
    check_fewer_rows(trial, args, adapters, whole);
    check_nan_neighbours(trial, *args, adapters, whole);
    check_share(trial, &call, whole);
}

/* ---- Sums that gain no term */

static bool has_no_term(uint32_t place)
{
    return place == 0 || place == PLACES[ADAPTERS + 1];
}

static void check_like_matmul(struct trial *trial, struct lora_args args,
                              const struct lora_term *const *adapters, struct multiplication job)
{
    job.epilogue = EPILOGUE_STORE;
    args.sums = multiplication_run(trial, &job);
    for (job.epilogue = EPILOGUE_STORE; job.epilogue <= EPILOGUE_CLAMPED_SWIGLU; job.epilogue++) {
        args.epilogue = job.epilogue;
        const float *fused = multiplication_run(trial, &job), *results = run_with(trial, args, adapters);
        const size_t width = result_columns(&args);
        for (size_t row = 0; row < args.rows; row++)
            if (has_no_term(args.places[row]))
                expect_same(trial, "a row without a term", results + row * width, fused + row * width, width);
    }
}

static void check_negative_zeros(struct trial *trial, const struct lora_call *call,
                                 const struct lora_term *const *adapters)
{
    const struct lora_args *args = &call->args;
    for (size_t i = 0; i < (size_t)args->rows * lora_outputs(args); i++) args->sums[i] = -0.0F;
    const float *results = run_with(trial, *args, adapters);
    for (size_t row = 0; row < args->rows; row++)
        for (uint32_t part = 0; part < args->part_count; part++) {
            size_t adapter = 0;
            while (adapter < ADAPTERS && PLACES[adapter + 1] != args->places[row]) adapter++;
            if (adapter < ADAPTERS && call->terms[adapter * args->part_count + part].rank) continue;
            expect_same(trial, "-0 without a term",
                        results + row * lora_outputs(args) + lora_column(args, part, 0), args->sums,
                        args->part_outputs[part]);
        }
}

static void check_without_terms(struct trial *trial, const void *shape)
{
    const struct lora_call call = random_call(trial, shape);
    const struct lora_term *const *adapters = upload_adapters(trial, &call);
    const uint32_t outputs = lora_outputs(&call.args);
    for (enum matrix_format format = MATRIX_PLAIN; format <= MATRIX_INT8; format += MATRIX_INT8) {
        const struct matrix_shape matrix = {outputs, call.args.inputs, outputs, NUMBER_BF16,
                                            .format = format};
        struct multiplication job =
            multiplication_create(trial, weights_random(trial, matrix, GRAIN_EXACT), call.args.rows, 1);
        job.in = call.args.in;
        job.bias = random_bias(trial, outputs, EPILOGUE_CLAMPED_SWIGLU);
        check_like_matmul(trial, call.args, adapters, job);
    }
    check_negative_zeros(trial, &call, adapters);
}

#define LORA(name, size, run, rows, inputs, rank, ...)                                   \
    {                                                                                    \
        "lora/" name "/" #rows "x" #inputs "x" #rank, size, run,                         \
            &(const struct lora_shape){rows, inputs, rank, .part_outputs = __VA_ARGS__}, \
    }

const struct kernel_case lora_cases[] = {
    LORA("store", SIZE_SMALL, check_lora, 1, 64, 1, {70}),
    LORA("store", SIZE_SMALL, check_lora, 83, 296, 16, {131, 64, 45}),
    LORA("store-ragged", SIZE_SMALL, check_lora, 9, 37, 7, {50, 0, 11}),
    LORA("store-interleaved", SIZE_SMALL, check_lora, 5, 8, 3, {75, 75}, .interleaved = true),
    LORA("store-wide", SIZE_SMALL, check_lora, 6, 32, 5, {1100, 1003}),
    LORA("store-highest-rank", SIZE_SMALL, check_lora, 3, 40, 512, {90}),
    LORA("gelu", SIZE_SMALL, check_lora, 12, 72, 9, {77}, EPILOGUE_GELU),
    LORA("swiglu", SIZE_SMALL, check_lora, 44, 96, 18, {531, 531}, EPILOGUE_SWIGLU, .interleaved = true),
    LORA("geglu", SIZE_SMALL, check_lora, 7, 64, 4, {33, 33}, EPILOGUE_GEGLU, .interleaved = true),
    LORA("experts-store", SIZE_SMALL, check_lora, 50, 48, 3, {70}, .in_by_pick = true, .top_k = 3,
         .experts = 6),
    LORA("experts-swiglu", SIZE_SMALL, check_lora, 19, 64, 6, {40, 40}, EPILOGUE_SWIGLU, .interleaved = true,
         .top_k = 2, .experts = 4),
    LORA("experts-clamped", SIZE_SMALL, check_lora, 12, 32, 8, {82}, EPILOGUE_CLAMPED_SWIGLU, .top_k = 2,
         .experts = 5),
    LORA("no-term", SIZE_SMALL, check_without_terms, 43, 64, 2, {70, 38, 42}),
    LORA("experts-many", SIZE_MEDIUM, check_lora, 40, 16, 2, {10}, .top_k = 32, .experts = 1024),
    LORA("head", SIZE_MEDIUM, check_lora, 5, 576, 8, {49153}),
    LORA("store", SIZE_LARGE, check_lora, 300, 4096, 64, {4096, 1024, 1024}),
    LORA("swiglu", SIZE_LARGE, check_lora, 300, 2048, 16, {8192, 8192}, EPILOGUE_SWIGLU, .interleaved = true),
    LORA("experts-store", SIZE_LARGE, check_lora, 200, 768, 16, {2048}, .in_by_pick = true, .top_k = 8,
         .experts = 32),
    {0},
};
