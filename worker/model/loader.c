#include "worker/model/loader.h"

#include "common/log.h"
#include "kernels/math/codes.h"
#include "worker/model/assembly.h"
#include "worker/model/destination.h"

static struct matrix *create_matrix(struct loader *loader, const struct assembly *assembly,
                                    enum matrix_format format)
{
    struct matrix_shape shape = assembly->shape;
    shape.format = format;
    if (format != MATRIX_CODED) shape.coding = (struct coding){0};
    struct matrix *matrix = device_create_matrix(loader->device, &shape);
    if (!matrix && !device_finish(loader->device, &loader->failure))
        error_prefix(&loader->failure, "%s", assembly->mapping.parts[0].module);
    return matrix;
}

static struct destination *add_destination(struct loader *loader, const struct assembly *assembly)
{
    struct arena *arena = &loader->device->arena;
    struct destination *added = ARENA_NEW(arena, struct destination);
    *added = (struct destination){.mapping = assembly->mapping,
                                  .suffix = arena_copy(arena, span_of(assembly->suffix)).data,
                                  .shape = assembly->shape};
    for (uint32_t i = 0; i < added->mapping.part_count + added->mapping.stops_short; i++)
        added->mapping.parts[i].module = arena_copy(arena, span_of(added->mapping.parts[i].module)).data;
    struct tensor_source *source = loader->source;
    *(source->destinations ? &source->last_destination->next : &source->destinations) = added;
    return source->last_destination = added;
}

static void fill_expert(struct loader *loader, const struct assembly *assembly, struct filling filling)
{
    const struct matrix_shape *shape = &assembly->shape;
    if (shape->coding.reordered) {
        uint32_t *order = (uint32_t *)buffer_at_least(&loader->order, shape->inputs * sizeof *order);
        assembly_read_order(loader, assembly, order);
        filling.order = order;
    }
    const bool waits = !loader->device->backend->shares_host_memory;
    const uint32_t piece_outputs =
        outputs_in(waits ? LARGE_PIECE_BYTES : assembly_piece_bytes(assembly), shape);
    for (uint32_t first = 0; first < shape->outputs; first += piece_outputs) {
        const struct share piece = {first, MIN(piece_outputs, shape->outputs - first)};
        char *numbers = buffer_at_least(&loader->piece, piece.count * matrix_output_bytes(shape));
        assembly_read(loader, assembly, piece, numbers);
        if (loader_has_failed(loader)) return;
        destination_fill_piece(&filling, piece, numbers);
    }
}

static void fill(struct loader *loader, struct assembly *assembly, const struct destination *destination)
{
    for (uint32_t expert = 0; expert < stack_height(&assembly->mapping); expert++)
        if (assembly_find_expert(loader, assembly, expert))
            fill_expert(loader, assembly,
                        (struct filling){loader->device, destination, expert, .floats = &loader->floats});
}

uint32_t loader_fusible_parts(struct loader *loader, const struct weight_mapping *mapping)
{
    struct weight_mapping first = *mapping;
    struct coding coding;
    while (first.part_count > 1 && mapping_agreement(loader, &first, &coding) == CODED_UNALIKE)
        first.part_count--;
    return first.part_count;
}

static void warn_of_floats(struct loader *loader, const struct assembly *assembly)
{
    struct coding coding;
    if (assembly->shape.format == MATRIX_PLAIN && loader->device->rank == 0 &&
        mapping_agreement(loader, &assembly->mapping, &coding) == CODED_UNALIKE)
        log_warning(
            "%s: the experts are not quantised alike, so they are dequantised, which takes more memory",
            assembly->mapping.parts[0].module);
}

void loader_load_matrix(struct loader *loader, const struct weight_mapping *mapping, struct matrix **exact,
                        struct matrix **low_bit)
{
    struct assembly assembly = {*mapping, .suffix = ".weight"};
    if (mapping->columns.count == 0) assembly.mapping.columns.count = mapping->inputs;
    if (!assembly_find_shape(loader, &assembly)) return;
    warn_of_floats(loader, &assembly);
    const bool coded = assembly.shape.format == MATRIX_CODED;
    const bool is_low_bit =
        coded ? code_bits(assembly.shape.coding.code) == 4 : exact && mapping->format == MATRIX_INT4;
    struct destination *destination = add_destination(loader, &assembly);
    if (exact || is_low_bit)
        destination->matrix = create_matrix(loader, &assembly, coded ? MATRIX_CODED : mapping->format);
    if (low_bit && !is_low_bit) destination->draft = create_matrix(loader, &assembly, MATRIX_DRAFT);
    if (exact) *exact = destination->matrix;
    if (low_bit) *low_bit = is_low_bit ? destination->matrix : destination->draft;
    fill(loader, &assembly, destination);
}

const float *loader_load_vector(struct loader *loader, const struct weight_mapping *mapping,
                                const char *suffix)
{
    struct assembly assembly = {*mapping, .suffix = suffix};
    assembly.mapping.transposed = assembly.mapping.stops_short = false;
    assembly.mapping.inputs = 0;
    assembly.mapping.columns = (struct share){0, 1};
    if (!assembly_find_shape(loader, &assembly)) return NULL;
    assembly.shape.type = NUMBER_F32;
    struct destination *destination = add_destination(loader, &assembly);
    destination->vector = device_allocate(loader->device, destination_bytes(destination), 1);
    fill(loader, &assembly, destination);
    return destination->vector;
}

bool loader_finish(struct loader *loader, struct error *err)
{
    buffer_free(&loader->piece);
    buffer_free(&loader->stored);
    buffer_free(&loader->order);
    buffer_free(&loader->floats);
    if (loader_has_failed(loader)) *err = loader->failure;
    return !loader_has_failed(loader) && (!loader->device || device_finish(loader->device, err));
}
