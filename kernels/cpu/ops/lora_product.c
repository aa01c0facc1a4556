/* A tile that reaches past the rows or the rank repeats the last one, and drops what that gives. Few rows
 * wait for memory anyway. */
#include "kernels/cpu/ops/lora_product.h"

#include "common/numbers.h"
#include "kernels/cpu/vector.h"

enum {
    TILE_PARTS = 4,
    ROWS = SUM_PARTS >= 16 ? 4 : 3,
    TILE_OUTPUTS = TILE_PARTS * PART_LANES,
    AHEAD_OUTPUTS = 128,
};

/* ---- Shrinking */

struct shrink_tile {
    const float *in[ROWS], *a[LORA_TILE_RANKS];
    struct floats sums[ROWS][LORA_TILE_RANKS];
};

/* Part `p` of every sum, over whole vectors. Fetches as many floats from `ahead` as it reads of `a`. */
INLINE void shrink_part(struct shrink_tile *tile, int p, size_t inputs, const float *ahead)
{
    float_part sums[ROWS][LORA_TILE_RANKS] = {0};
    for (size_t i = (size_t)p * PART_LANES; i < inputs; i += LANES) {
        float_part in[ROWS];
        FOR_UNROLLED(r, ROWS) in[r] = part_load(tile->in[r] + i);
        FOR_UNROLLED(j, LORA_TILE_RANKS) {
            const float_part a = part_load(tile->a[j] + i);
            __builtin_prefetch(ahead + i * LORA_TILE_RANKS + j * LANES);
            FOR_UNROLLED(r, ROWS) sums[r][j] = part_accumulate(sums[r][j], in[r], a);
        }
    }
    FOR_UNROLLED(r, ROWS)
        FOR_UNROLLED(j, LORA_TILE_RANKS) tile->sums[r][j].part[p] = sums[r][j];
}

INLINE float shrunk_sum(const struct shrink_tile *tile, uint32_t r, uint32_t j, uint32_t inputs)
{
    const uint32_t left = inputs % LANES, whole = inputs - left;
    if (left == 0) return floats_sum(tile->sums[r][j]);
    return floats_sum(floats_fma(floats_load_first(tile->in[r] + whole, left, 0),
                                 floats_load_first(tile->a[j] + whole, left, 0), tile->sums[r][j]));
}

void ISA(cpu_lora_shrink)(const struct lora_product *product, const float *const *in, uint32_t inputs,
                          uint32_t first, uint32_t end)
{
    struct shrink_tile tile;
    for (; first < end; first += LORA_TILE_RANKS)
        for (uint32_t row = 0; row < product->rows; row += ROWS) {
            const uint32_t rows = MIN(product->rows - row, ROWS), ranks = MIN(end - first, LORA_TILE_RANKS);
            for (uint32_t r = 0; r < ROWS; r++) tile.in[r] = in[row + MIN(r, rows - 1)];
            for (size_t j = 0; j < LORA_TILE_RANKS; j++)
                tile.a[j] = product->term.a + (first + MIN(j, ranks - 1)) * inputs;
            for (int p = 0; p < PARTS; p++)
                shrink_part(&tile, p, inputs - inputs % LANES, tile.a[ranks - 1] + inputs);
            for (uint32_t r = 0; r < rows; r++)
                for (uint32_t j = 0; j < ranks; j++)
                    product->shrunk[(row + r) * product->shrunk_stride + first + j] =
                        shrunk_sum(&tile, r, j, inputs) * product->term.scale;
        }
}

/* ---- Expanding */

/* Adds to one of each two floats. The other gains -0, which changes no number. */
INLINE void add_to_pairs(float *pairs, uint32_t member, float_part addends)
{
    typedef uint32_t half_part __attribute__((vector_size(sizeof(float_part) / 2)));
    typedef uint64_t pair_part __attribute__((vector_size(sizeof(float_part))));
    half_part halves[2];
    memcpy(halves, &addends, sizeof addends);
    const uint64_t others = (uint64_t)FLOAT_SIGN_BIT << 32 * (1 - member);
    FOR_UNROLLED(i, 2) {
        const pair_part spread = __builtin_convertvector(halves[i], pair_part) << 32 * member | others;
        part_store(pairs + i * PART_LANES, part_load(pairs + i * PART_LANES) + (float_part)spread);
    }
}

INLINE void add_part(const struct lora_columns *columns, float *sums, size_t output, float_part addends)
{
    if (columns->step == 1)
        part_store(sums + output, part_load(sums + output) + addends);
    else
        add_to_pairs(sums + 2 * output - columns->member, columns->member, addends);
}

INLINE void expand_tile(const struct lora_product *product, const struct lora_columns *columns, uint32_t row,
                        size_t output)
{
    const uint32_t rows = MIN(product->rows - row, ROWS);
    const float *shrunk[ROWS], *b = product->term.b + output;
    for (uint32_t r = 0; r < ROWS; r++)
        shrunk[r] = product->shrunk + (row + MIN(r, rows - 1)) * product->shrunk_stride;
    float_part sums[ROWS][TILE_PARTS] = {0};
    for (uint32_t j = 0; j < product->term.rank; j++, b += columns->outputs)
        FOR_UNROLLED(p, TILE_PARTS) {
            const float_part factors = part_load(b + p * PART_LANES);
            if (p % PARTS == 0) __builtin_prefetch(b + p * PART_LANES + AHEAD_OUTPUTS);
            FOR_UNROLLED(r, ROWS) sums[r][p] = part_accumulate(sums[r][p], part_splat(shrunk[r][j]), factors);
        }
    FOR_UNROLLED(r, ROWS) {
        if (r >= (int)rows) break;
        FOR_UNROLLED(p, TILE_PARTS)
            add_part(columns, columns->sums[row + r], output + p * PART_LANES, sums[r][p]);
    }
}

/* At most a vector of outputs. */
static void expand_rest(const struct lora_product *product, const struct lora_columns *columns, uint32_t row,
                        uint32_t output)
{
    const uint32_t count = MIN(columns->end - output, LANES);
    const float *shrunk = product->shrunk + row * product->shrunk_stride, *b = product->term.b + output;
    struct floats sums = floats_splat(0);
    for (uint32_t j = 0; j < product->term.rank; j++, b += columns->outputs)
        sums = floats_fma(floats_splat(shrunk[j]), floats_load_first(b, count, 0), sums);
    float addends[LANES];
    floats_store(addends, sums);
    for (size_t i = 0; i < count; i++) columns->sums[row][(output + i) * columns->step] += addends[i];
}

void ISA(cpu_lora_expand)(const struct lora_product *product, const struct lora_columns *columns)
{
    const struct lora_columns own = *columns; /* Which no store can change. */
    uint32_t output = columns->first;
    for (; output + TILE_OUTPUTS <= columns->end; output += TILE_OUTPUTS)
        for (uint32_t row = 0; row < product->rows; row += ROWS) expand_tile(product, &own, row, output);
    for (; output < columns->end; output += LANES)
        for (uint32_t row = 0; row < product->rows; row++) expand_rest(product, columns, row, output);
}
