#include "worker/lora/layout.h"

#include "common/memory.h"
#include "common/numbers.h"

enum { ALIGNMENT_BYTES = 64, TRANSPOSED_OUTPUTS = 16 };

static size_t factor_bytes(uint32_t rank, uint32_t width)
{
    return ROUND_UP((size_t)rank * width * sizeof(float), ALIGNMENT_BYTES);
}

static size_t term_bytes(const struct lora_targets *targets)
{
    return ROUND_UP(targets->term_count * sizeof(struct lora_term), ALIGNMENT_BYTES);
}

/* The parts that come from one module hold no more of its outputs than it has. */
static size_t expert_bytes(const struct lora_targets *targets, struct lora_source source,
                           const struct lora_matrix *matrix, uint32_t expert)
{
    size_t bytes = 0;
    const void *last_a = NULL;
    for (const struct lora_part *part = matrix->parts; part < matrix->parts + matrix->part_count; part++) {
        const struct lora_shape shape = source.shape(source.context, part->target, expert);
        if (shape.rank == 0) continue;
        if (shape.a_identity != last_a) bytes += factor_bytes(shape.rank, matrix->inputs);
        const bool is_counted = part > matrix->parts && part[-1].target == part->target;
        bytes +=
            is_counted ? ALIGNMENT_BYTES : factor_bytes(shape.rank, targets->modules[part->target].outputs);
        last_a = shape.a_identity;
    }
    return bytes;
}

size_t lora_bytes(const struct lora_targets *targets, struct lora_source source)
{
    size_t bytes = term_bytes(targets);
    for (const struct lora_matrix *matrix = targets->matrices; matrix; matrix = matrix->next)
        for (uint32_t expert = 0; expert < matrix->height; expert++)
            bytes += expert_bytes(targets, source, matrix, expert);
    return bytes;
}

/* Returns where it has put them. */
static size_t add_a(struct lora_layout *layout, char *image, const float *a, uint32_t rank, uint32_t inputs)
{
    const size_t start = layout->end_bytes;
    memcpy(image + start, a, (size_t)rank * inputs * sizeof(float));
    layout->end_bytes += factor_bytes(rank, inputs);
    return start;
}

static size_t stored_output(const struct lora_part *part, size_t output)
{
    return part->picked ? part->picked[output] : part->taken.first + output;
}

static size_t add_b(struct lora_layout *layout, char *image, const float *b, uint32_t rank,
                    const struct lora_part *part)
{
    const size_t start = layout->end_bytes, count = part->taken.count;
    float *to = (float *)(image + start);
    for (size_t first = 0; first < count; first += TRANSPOSED_OUTPUTS) {
        const size_t end = MIN(first + TRANSPOSED_OUTPUTS, count);
        for (size_t row = 0; row < rank; row++)
            for (size_t output = first; output < end; output++)
                to[row * count + output] = b[stored_output(part, output) * rank + row];
    }
    layout->end_bytes += factor_bytes(rank, part->taken.count);
    return start;
}

/* As where the values are the keys. */
static bool repeats_part(const struct lora_matrix *matrix, const struct lora_part *part)
{
    return part > matrix->parts && part[-1].target == part->target &&
           part[-1].taken.first == part->taken.first;
}

static bool add_expert(struct lora_layout *layout, char *image, struct lora_source source,
                       const struct lora_matrix *matrix, uint32_t expert, struct error *err)
{
    struct relative_term *terms = layout->terms + matrix->first_term + (size_t)expert * matrix->part_count;
    struct relative_term term = {0};
    const void *last_a = NULL;
    for (const struct lora_part *part = matrix->parts; part < matrix->parts + matrix->part_count; part++) {
        const struct lora_shape shape = source.shape(source.context, part->target, expert);
        if (shape.rank == 0) continue;
        struct lora_factors factors;
        if (!source.read(source.context, part->target, expert, &factors, err)) return false;
        if (shape.a_identity != last_a)
            term.a_bytes = add_a(layout, image, factors.a, shape.rank, matrix->inputs);
        if (!repeats_part(matrix, part)) term.b_bytes = add_b(layout, image, factors.b, shape.rank, part);
        last_a = shape.a_identity;
        term.rank = shape.rank;
        term.scale = shape.scale;
        terms[part - matrix->parts] = term;
        layout->touches[matrix->index] = true;
    }
    return true;
}

bool lora_lay_out(const struct lora_targets *targets, struct lora_source source, char *image,
                  struct lora_layout *layout, struct error *err)
{
    *layout = (struct lora_layout){.terms = NEW_ARRAY(struct relative_term, targets->term_count),
                                   .touches = NEW_ARRAY(bool, targets->matrix_count),
                                   .first_bytes = term_bytes(targets),
                                   .end_bytes = term_bytes(targets)};
    for (const struct lora_matrix *matrix = targets->matrices; matrix; matrix = matrix->next)
        for (uint32_t expert = 0; expert < matrix->height; expert++)
            if (!add_expert(layout, image, source, matrix, expert, err)) return false;
    return true;
}

void lora_layout_free(struct lora_layout *layout)
{
    free(layout->terms);
    free(layout->touches);
    *layout = (struct lora_layout){0};
}
