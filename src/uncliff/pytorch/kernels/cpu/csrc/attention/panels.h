/* What both passes of attention share.
 *
 * A panel has one query in each lane. Scores, with a row for each key, are then already packed for the
 * next product, and the softmax needs no sums across lanes. */
#pragma once

#include "attention/attention.h"
#include "attention/tiles.h"
#include "vectors/blocks.h"

#define BLOCK_KEYS 96
#define BLOCK_FLOATS (BLOCK_KEYS * TILE_COLUMNS)
#define KEPT_MASK_BYTES (2 << 20)

typedef struct {
    const Attention *layer;
    const Call *call;
    i64 panels, stride, longest, masks, mask_floats;
    i64 share_bytes, steps_at, heads_at, panels_at, masks_at, mask_values_at, gave_up_at;
} AttentionJob;

/* One panel's masks, laid out as its scores are. Heads and samples with the same masks share it. */
typedef struct {
    i64 mask_origin, flags_origin, first_query; /* Where it was read from. */
    i64 plain;                                  /* Keys below this need no mask. */
    i64 first, end;                             /* Keys outside this range are masked for every query, */
    float ceiling;                              /* with scores of no more than this. */
    float *addends, *replaces; /* Where the latter has its sign set, the addend is the score. */
} PanelMask;

/* One thread's work on one panel of queries. Its panels have `columns` floats in each row. */
typedef struct {
    const AttentionJob *job;
    i64 sample, head, first_query, queries, columns;
    Step *block_rows, *block_columns;
    float *keys, *values; /* Whole heads, in rows `stride` apart. */
    float *packed_queries, *scores, *spare;
    float *rest; /* The panels that one pass adds. */
    PanelMask *masks;
    const PanelMask *mask;
    i64 checked_below, checked_from; /* The keys and values outside this range have been checked, */
    bool is_finite;                  /* and this is what was found. */
} Panel;

static i64 head_floats(const AttentionJob *job) { return job->layer->keys * job->stride; }
static i64 panel_floats(const AttentionJob *job) { return job->stride * TILE_COLUMNS; }

/* A pass adds this many whole heads, panels and blocks of scores to the workspace. */
static AttentionJob plan_attention(const Attention *layer, const Call *call, i64 heads, i64 panels,
                                   i64 blocks) {
    AttentionJob job = {layer, call, ceil_divide(layer->queries, TILE_COLUMNS), staggered(layer->width)};
    job.longest = greater(greater(layer->width, TILE_COLUMNS), BLOCK_KEYS);
    const int parts = call->tensors[FLAGS] || layer->causal ? 2 : call->tensors[MASK] ? 1 : 0;
    job.mask_floats = parts * layer->keys * TILE_COLUMNS;
    job.masks = job.panels * job.mask_floats * (i64)sizeof(float) <= KEPT_MASK_BYTES ? job.panels : 1;
    const i64 floats = (1 + panels) * panel_floats(&job) + (2 + blocks) * BLOCK_FLOATS;
    job.steps_at = reserve(&job.share_bytes, 2 * job.longest * sizeof(Step));
    job.heads_at = reserve(&job.share_bytes, (2 + heads) * head_floats(&job) * sizeof(float));
    job.panels_at = reserve(&job.share_bytes, floats * sizeof(float));
    job.masks_at = reserve(&job.share_bytes, job.masks * sizeof(PanelMask));
    job.mask_values_at = reserve(&job.share_bytes, job.masks * job.mask_floats * sizeof(float));
    job.gave_up_at = reserve(&job.share_bytes, 1);
    return job;
}

static void prepare_panel(Panel *panel, const AttentionJob *job, i64 share) {
    char *workspace = job->call->workspace + share * job->share_bytes;
    Step *steps = (Step *)(workspace + job->steps_at);
    *panel = (Panel){.job = job,
                     .block_rows = steps,
                     .block_columns = steps + job->longest,
                     .keys = (float *)(workspace + job->heads_at),
                     .packed_queries = (float *)(workspace + job->panels_at),
                     .masks = (PanelMask *)(workspace + job->masks_at)};
    panel->values = panel->keys + head_floats(job);
    panel->scores = panel->packed_queries + panel_floats(job);
    panel->spare = panel->scores + BLOCK_FLOATS;
    panel->rest = panel->spare + BLOCK_FLOATS;
    const i64 part = job->layer->keys * TILE_COLUMNS;
    for (i64 i = 0; i < job->masks; i++) {
        float *values = (float *)(workspace + job->mask_values_at) + i * job->mask_floats;
        panel->masks[i] = (PanelMask){
            .first_query = -1, .addends = values, .replaces = job->mask_floats > part ? values + part : NULL};
    }
}

/* Valid until the next call. */
static Block strided_block(const Panel *panel, void *base, i64 dtype, i64 rows, i64 row_stride, i64 columns,
                           i64 column_stride) {
    even_steps(panel->block_rows, rows, row_stride);
    even_steps(panel->block_columns, columns, column_stride);
    return (Block){base, dtype, panel->block_rows, panel->block_columns, rows, columns};
}

/* `offset` counts from the start of the head. */
static Block head_block(const Panel *panel, int tensor, i64 head, i64 offset, i64 rows, i64 row_stride,
                        i64 columns, i64 column_stride) {
    const i64 *strides = panel->job->layer->strides[tensor], dtype = panel->job->layer->dtypes[tensor];
    offset += panel->sample * strides[0] + head * strides[1];
    return strided_block(panel, element(panel->job->call->tensors[tensor], dtype, offset), dtype, rows,
                         row_stride, columns, column_stride);
}

/* Columns `first` onwards of the panel's queries, as rows. */
static Block query_panel(const Panel *panel, int tensor, i64 first, i64 count) {
    const i64 *strides = panel->job->layer->strides[tensor];
    const i64 offset = panel->first_query * strides[2] + first * strides[3];
    return head_block(panel, tensor, panel->head, offset, count, strides[3], panel->queries, strides[2]);
}

static void read_panel(const Panel *panel, float *to, int tensor, i64 first, i64 count) {
    const Block block = query_panel(panel, tensor, first, count);
    gather(to, panel->columns, &block);
}

static void write_panel(const Panel *panel, int tensor, const float *from, i64 count) {
    const Block block = query_panel(panel, tensor, 0, count);
    scatter(&block, from, panel->columns);
}

/* Copies a head with a row for each key: out, if it is a gradient, and otherwise in. */
static void move_key_head(const Panel *panel, int tensor, i64 head, float *rows) {
    const Attention *layer = panel->job->layer;
    const i64 *strides = layer->strides[tensor], stride = panel->job->stride;
    for (i64 key = 0; key < layer->keys; key += BLOCK_KEYS) {
        const Block block =
            head_block(panel, tensor, head, key * strides[2], lesser(BLOCK_KEYS, layer->keys - key),
                       strides[2], layer->width, strides[3]);
        if (tensor >= KEY_GRADIENT) scatter(&block, rows + key * stride, stride);
        else gather(rows + key * stride, stride, &block);
    }
}

/* Key heads are numbered through the whole batch. */
static void open_key_head(Panel *panel, i64 index) {
    const i64 heads = panel->job->layer->key_heads;
    panel->sample = index / heads;
    move_key_head(panel, KEY, index % heads, panel->keys);
    move_key_head(panel, VALUE, index % heads, panel->values);
    panel->checked_below = 0, panel->checked_from = panel->job->layer->keys, panel->is_finite = true;
}

static i64 panel_origin(const Panel *panel, int tensor) {
    const i64 *strides = panel->job->layer->strides[tensor];
    return panel->sample * strides[0] + panel->head * strides[1] + panel->first_query * strides[2];
}

/* Gives -1 where a flag hides the score, and otherwise 0. */
static void read_flags(const Panel *panel, float *to, i64 key, i64 keys) {
    const Attention *layer = panel->job->layer;
    const i64 *strides = layer->strides[FLAGS], step = strides[3];
    const uint8_t *flags =
        (uint8_t *)panel->job->call->tensors[FLAGS] + panel_origin(panel, FLAGS) + key * step;
    const int shows = !layer->hiding_flag;
    for (i64 q = 0; q < panel->queries; q++) {
        const uint8_t *restrict from = flags + q * strides[2];
        float *restrict row = panel->spare + q * BLOCK_KEYS;
        i64 k = 0;
        /* Compilers vectorise a loop of a fixed length. */
        for (; step == 1 && k + 16 <= keys; k += 16)
            for (int i = 0; i < 16; i++) row[k + i] = (float)-((from[k + i] != 0) ^ shows);
        for (; k < keys; k++) row[k] = (float)-((from[k * step] != 0) ^ shows);
    }
    const Block block = strided_block(panel, panel->spare, FLOAT32, keys, 1, panel->queries, BLOCK_KEYS);
    gather(to, panel->columns, &block);
}

/* Scores are taken to be far smaller than this, so a key with such an addend counts as masked. */
#define MASKING_ADDEND (-1e30f)

static void pack_mask(const Panel *panel, PanelMask *mask) {
    static const float positions[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Attention *layer = panel->job->layer;
    const bool adds = panel->job->call->tensors[MASK], flagged = panel->job->call->tensors[FLAGS];
    const i64 columns = panel->columns;
    const i64 end = layer->causal ? lesser(layer->keys, panel->first_query + panel->queries) : layer->keys;
    mask->plain = mask->end = adds || flagged ? 0 : layer->causal ? lesser(end, panel->first_query) : end;
    mask->first = 0;
    for (i64 key = 0; key < end; key += BLOCK_KEYS) {
        if (adds) read_panel(panel, mask->addends + key * columns, MASK, key, lesser(BLOCK_KEYS, end - key));
        if (flagged) read_flags(panel, mask->replaces + key * columns, key, lesser(BLOCK_KEYS, end - key));
    }
    const Vector zero = broadcast(0), fill = broadcast((float)layer->fill);
    for (i64 key = mask->plain; key < end; key++) {
        unsigned changes = 0, shows = 0;
        for (i64 c = 0, at = key * columns; c < columns; c += LANES, at += LANES) {
            Vector addend = adds ? load(mask->addends + at) : zero;
            Vector replaces = flagged ? load(mask->replaces + at) : zero;
            addend = if_sign_bit(replaces, layer->adds_to_fill ? add(fill, addend) : fill, addend);
            if (layer->causal) {
                const Vector lead =
                    subtract(load(positions), broadcast((float)(key - panel->first_query - c)));
                addend = if_sign_bit(lead, broadcast(-INFINITY), addend);
                replaces = if_sign_bit(lead, lead, replaces);
            }
            store(mask->addends + at, addend);
            if (mask->replaces) store(mask->replaces + at, replaces);
            const unsigned used = (1u << lesser(LANES, panel->queries - c)) - 1;
            const Mask replaced = is_greater(zero, replaces);
            changes |= used & (mask_bits(replaced) | ~mask_bits(is_equal(addend, zero)));
            const Mask filled = both(replaced, is_at_least(fill, addend));
            shows |= used & ~mask_bits(either(filled, is_greater(broadcast(MASKING_ADDEND), addend)));
        }
        if (!changes && mask->plain == key) mask->plain++;
        if (shows && !mask->end) mask->first = key;
        if (shows) mask->end = key + 1;
    }
    mask->ceiling = adds ? MASKING_ADDEND / 2 : -FLT_MAX;
    if (flagged && layer->fill > mask->ceiling) mask->ceiling = (float)layer->fill;
}

/* The keys that a causal mask leaves, or all. */
static i64 reachable_keys(const Panel *panel) {
    const Attention *layer = panel->job->layer;
    return layer->causal ? lesser(layer->keys, panel->first_query + panel->queries) : layer->keys;
}

static bool are_finite(const Panel *panel, i64 first, i64 end) {
    const i64 stride = panel->job->stride, width = panel->job->layer->width;
    Mask nans = is_nan(broadcast(0));
    for (i64 row = first * stride; row < end * stride; row += stride)
        for (i64 at = row; at < row + width; at += LANES) {
            const Vector zeros = multiply(load(panel->keys + at), broadcast(0));
            nans = either(nans, is_nan(multiply(zeros, load(panel->values + at))));
        }
    return !mask_bits(nans);
}

/* An infinity or a NaN spreads through a weight of zero, so its key cannot be skipped. Each is read once. */
static void check_masked_keys(Panel *panel) {
    const i64 first = panel->mask->first, end = panel->mask->end;
    if (first > panel->checked_below) {
        panel->is_finite &= are_finite(panel, panel->checked_below, first);
        panel->checked_below = first;
    }
    if (end < lesser(panel->checked_from, reachable_keys(panel))) {
        panel->is_finite &= are_finite(panel, end, panel->checked_from);
        panel->checked_from = end;
    }
}

/* Panels are numbered through the query heads that share the key head. */
static void open_panel(Panel *panel, i64 key_head, i64 index) {
    const AttentionJob *job = panel->job;
    panel->head = key_head % job->layer->key_heads * job->layer->sharing + index / job->panels;
    panel->first_query = index % job->panels * TILE_COLUMNS;
    panel->queries = lesser(TILE_COLUMNS, job->layer->queries - panel->first_query);
    panel->columns = round_up(panel->queries, LANES);
    read_panel(panel, panel->packed_queries, QUERY, 0, job->layer->width);
    PanelMask *mask = panel->masks + index % job->masks;
    const i64 mask_origin = panel_origin(panel, MASK), flags_origin = panel_origin(panel, FLAGS);
    if (mask->first_query != panel->first_query || mask->mask_origin != mask_origin ||
        mask->flags_origin != flags_origin) {
        mask->first_query = panel->first_query, mask->mask_origin = mask_origin,
        mask->flags_origin = flags_origin;
        pack_mask(panel, mask);
    }
    panel->mask = mask;
    check_masked_keys(panel);
}

/* Tells whether the masked keys get a weight of exactly 0 beside these scores, so that they can be skipped.
 */
static bool outweighs_masked_keys(const Panel *panel, const float *highest) {
    bool outweighs = panel->is_finite;
    for (i64 i = 0; i < panel->queries; i++) outweighs &= highest[i] > panel->mask->ceiling + 100;
    return outweighs;
}

/* to[key, query] = scale * head[key, :] . from[:, query], for a block of keys. */
static void dot_with_keys(const Panel *panel, Target to, const float *head, i64 key, i64 keys,
                          const float *from) {
    const i64 stride = panel->job->stride;
    const Factor left = {head + key * stride, keys, stride, panel->job->layer->width, 1};
    multiply_into(&to, &left, from, panel->columns);
}

/* to[:, query] += the sum over a block of keys of head[key, :] * weights[key, query]. */
static void mix_keys(const Panel *panel, float *to, const float *head, i64 key, i64 keys,
                     const float *weights) {
    const i64 stride = panel->job->stride;
    const Factor left = {head + key * stride, panel->job->layer->width, 1, keys, stride};
    multiply_into(&(Target){to, panel->columns, true}, &left, weights, panel->columns);
}

/* Stock's fused attention adds minus infinity for a flag, which leaves a NaN as it is. */
static const float *replaced_scores(const Panel *panel) {
    return panel->job->layer->spelled_out || panel->job->layer->causal ? panel->mask->replaces : NULL;
}

/* Scores a block of keys, and raises `highest` to match. They are scaled after the product, as in stock, so
 * that either's logsumexp fits the other's scores. */
static void score_keys(const Panel *panel, i64 key, i64 keys, float *highest) {
    const i64 columns = panel->columns, masked = lesser(keys, key + keys - panel->mask->plain);
    const i64 plain = masked <= 0 ? keys : (keys - masked) / TILE_ROWS * TILE_ROWS;
    const float scale = (float)panel->job->layer->scale;
    float *scores = panel->scores;
    dot_with_keys(panel, (Target){scores, columns, false, scale, highest}, panel->keys, key, plain,
                  panel->packed_queries);
    if (plain == keys) return;
    dot_with_keys(panel, (Target){scores + plain * columns, columns, false, scale}, panel->keys, key + plain,
                  keys - plain, panel->packed_queries);
    const i64 dtype = masked_dtype(panel->job->layer);
    const float *addends = panel->mask->addends + key * columns, *replaces = replaced_scores(panel);
    for (i64 c = 0; c < columns; c += LANES) {
        Vector most = load(highest + c);
        i64 at = plain * columns + c;
        for (; at < (keys - masked) * columns; at += columns) most = maximum(most, load(scores + at));
        for (; at < keys * columns; at += columns) {
            Vector score = add_mask(load(scores + at), load(addends + at), dtype);
            if (replaces) score = if_sign_bit(load(replaces + key * columns + at), load(addends + at), score);
            store(scores + at, score);
            most = maximum(most, score);
        }
        store(highest + c, most);
    }
}

static void scale_columns(float *rows, i64 count, i64 stride, Vector scale) {
    for (i64 r = 0; r < count; r++) store(rows + r * stride, multiply(load(rows + r * stride), scale));
}

/* Multiplies a block by dropout's factors, which `panel->spare` holds as zeros and ones. */
static void drop(const Panel *panel, float *block, i64 keys) {
    const Vector scale = broadcast((float)panel->job->layer->kept_scale);
    for (i64 at = 0; at < keys * panel->columns; at += LANES)
        store(block + at, multiply(load(block + at), multiply(load(panel->spare + at), scale)));
}
