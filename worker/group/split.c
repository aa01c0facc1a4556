#include "worker/group/split.h"

#include "common/numbers.h"

/* Kernels work on panels of columns, so a share begins at one where there are enough to go round. */
enum { PANEL_COLUMNS = 16 };

/* Of `units` dealt out as evenly as can be, with the larger shares first. */
static struct share deal(uint32_t units, struct rank rank)
{
    const uint32_t each = units / rank.count, left_over = units % rank.count;
    return (struct share){rank.index * each + MIN(rank.index, left_over), each + (rank.index < left_over)};
}

static struct share times(struct share share, uint32_t unit)
{
    return (struct share){share.first * unit, share.count * unit};
}

static void add_share(struct split *split, uint32_t rank, uint32_t count)
{
    split->shares[rank] = (struct share){split->total, count};
    split->total += count;
    split->most = MAX(split->most, count);
}

static struct split split_units(uint32_t total, uint32_t unit, struct rank rank)
{
    struct split split = {0};
    for (struct rank other = {0, rank.count}; other.index < rank.count; other.index++)
        add_share(&split, other.index,
                  MIN(deal(DIVIDE_UP(total, unit), other).count * unit, total - split.total));
    split.own = split.shares[rank.index];
    return split;
}

struct split split_columns(uint32_t total, struct rank rank)
{
    return split_units(total, total >= PANEL_COLUMNS * rank.count ? PANEL_COLUMNS : 1, rank);
}

struct split split_groups(uint32_t total, uint32_t group_columns, struct rank rank)
{
    const bool too_few = DIVIDE_UP(total, group_columns) < rank.count;
    return split_units(total, group_columns, too_few ? (struct rank){0, 1} : rank);
}

/* A rank's key heads, and its place among the ranks that hold them. */
static struct share key_heads_of(uint32_t keys, struct rank rank, struct rank *holder)
{
    *holder = (struct rank){0, 1};
    if (rank.count <= keys) return deal(keys, rank);
    for (uint32_t key = 0;; key++) {
        const struct share holders = deal(rank.count, (struct rank){key, keys});
        *holder = (struct rank){rank.index - holders.first, holders.count};
        if (holder->index < holder->count) return (struct share){key, 1};
    }
}

struct head_split split_heads(struct head_shape heads, struct rank rank)
{
    struct head_split split = {0};
    for (struct rank other = {0, rank.count}; other.index < rank.count; other.index++) {
        struct rank holder;
        const struct share keys = key_heads_of(heads.keys, other, &holder);
        const uint32_t queries = deal(keys.count * (heads.queries / heads.keys), holder).count;
        add_share(&split.queries, other.index, queries * heads.size);
        add_share(&split.key_sources, other.index, deal(keys.count * heads.size, holder).count);
        if (other.index != rank.index) continue;
        split.heads = (struct head_shape){queries, keys.count, heads.size};
        split.keys = times(keys, heads.size);
    }
    split.queries.own = split.queries.shares[rank.index];
    split.key_sources.own = split.key_sources.shares[rank.index];
    return split;
}

struct delta_split split_delta(struct delta_shape shape, struct rank rank)
{
    const uint32_t size = shape.value_size;
    const struct head_split split =
        split_heads((struct head_shape){shape.value_heads, shape.key_heads, size}, rank);
    return (struct delta_split){
        .shape = {split.heads.keys, split.heads.queries, shape.key_size, size},
        .keys = times((struct share){split.keys.first / size, split.heads.keys}, shape.key_size),
        .values = split.queries,
        .value_heads = {split.queries.own.first / size, split.heads.queries}};
}

static uint32_t mixer_heads(const struct layer_spec *layer)
{
    return layer_is_recurrent(layer) ? layer->delta_net.shape.value_heads : layer->attention.heads.queries;
}

/* The layer whose mixer has the fewest heads to share out. */
static const struct layer_spec *narrowest_layer(const struct model_spec *spec)
{
    const struct layer_spec *narrowest = spec->layers;
    for (const struct layer_spec *layer = spec->layers; layer < spec->layers + spec->layer_count; layer++)
        if (mixer_heads(layer) < mixer_heads(narrowest)) narrowest = layer;
    return narrowest;
}

/* Each rank must get at least one column of every matrix. */
static uint32_t most_ranks(const struct model_spec *spec)
{
    uint32_t most = MIN(MIN(spec->hidden, spec->vocabulary), (uint32_t)MAX_RANKS);
    if (spec->layer_inputs.width) most = MIN(most, spec->layer_inputs.width * spec->layer_count);
    for (const struct layer_spec *layer = spec->layers; layer < spec->layers + spec->layer_count; layer++) {
        const struct feed_forward_spec *block = &layer->feed_forward;
        most = MIN(most, mixer_heads(layer));
        if (block->dense.width) most = MIN(most, block->dense.width);
        if (block->experts.routing.experts) most = MIN(most, block->experts.each.width);
    }
    return most;
}

bool split_check_ranks(const struct model_spec *spec, uint32_t ranks, struct error *err)
{
    const struct layer_spec *layer = narrowest_layer(spec);
    return ranks <= most_ranks(spec) ||
           error_set(err, ERROR_INVALID,
                     "--tensor-parallel: %u ranks cannot share this model, which has %u %s heads; the sizes "
                     "that work are 1 to %u",
                     ranks, mixer_heads(layer), layer_is_recurrent(layer) ? "linear value" : "query",
                     most_ranks(spec));
}
