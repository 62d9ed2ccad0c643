/* Attention's backward pass. A task is one key head, so that no two threads add to the same gradient. */
#pragma once

#include "attention/panels.h"

typedef struct {
    float *of_keys, *of_values; /* Whole heads. */
    float *of_queries, *of_mixed, *of_scores;
    float *query_rows, *mixed_rows; /* With a row for each query, in panels across the width. */
} Gradients;

static void read_query_rows(const Panel *panel, float *to, int tensor) {
    const i64 *strides = panel->job->layer->strides[tensor], width = panel->job->layer->width;
    for (i64 first = 0; first < width; first += TILE_COLUMNS) {
        const i64 columns = lesser(TILE_COLUMNS, width - first);
        const Block block =
            head_block(panel, tensor, panel->head, panel->first_query * strides[2] + first * strides[3],
                       panel->queries, strides[2], columns, strides[3]);
        gather(to + first * panel->queries, round_up(columns, LANES), &block);
    }
}

/* head[key, :] += the sum over queries of weights[key, query] * rows[query, :]. */
static void mix_queries(const Panel *panel, float *head, i64 key, i64 keys, const float *weights,
                        const float *rows) {
    const i64 stride = panel->job->stride, width = panel->job->layer->width;
    const Factor left = {weights, keys, panel->columns, panel->queries, 1};
    for (i64 first = 0; first < width; first += TILE_COLUMNS)
        multiply_into(&(Target){head + key * stride + first, stride, true}, &left,
                      rows + first * panel->queries, round_up(lesser(TILE_COLUMNS, width - first), LANES));
}

INLINE void differentiate_softmax(float *scores, float *of_scores, i64 step, Vector highest, Vector rest,
                                  Vector expected, Vector scale, const int count) {
    Vector weights[4];
    UP_TO_FOUR(i, count, weights[i] = subtract(subtract(load(scores + i * step), highest), rest));
    weights_of(weights, count);
    UP_TO_FOUR(i, count, {
        const Vector excess = subtract(load(of_scores + i * step), expected);
        store(scores + i * step, weights[i]);
        store(of_scores + i * step, multiply(multiply(weights[i], scale), excess));
    });
}

static void differentiate_panel(const Panel *panel, const Gradients *gradients) {
    const Attention *layer = panel->job->layer;
    const i64 width = layer->width, columns = panel->columns;
    const bool drops = panel->job->call->tensors[KEPT];
    const Vector scale = broadcast((float)layer->scale);
    float logsumexp[2 * TILE_COLUMNS] = {0}, expected[TILE_COLUMNS] = {0}, highest[TILE_COLUMNS] = {0};
    float *mixed = gradients->of_queries, *weights = panel->scores, *of_scores = gradients->of_scores;
    read_panel(panel, logsumexp, LOGSUMEXP, 0, 1 + layer->spelled_out);
    read_panel(panel, mixed, MIXED, 0, width);
    read_panel(panel, gradients->of_mixed, MIXED_GRADIENT, 0, width);
    read_query_rows(panel, gradients->query_rows, QUERY);
    read_query_rows(panel, gradients->mixed_rows, MIXED_GRADIENT);
    for (i64 c = 0; c < columns; c += LANES) {
        Vector sum = broadcast(0);
        for (i64 at = c; at < width * columns; at += columns)
            sum = multiply_add(load(mixed + at), load(gradients->of_mixed + at), sum);
        store(expected + c, sum);
    }
    memset(gradients->of_queries, 0, width * columns * sizeof(float));
    const bool skips = outweighs_masked_keys(panel, logsumexp);
    const i64 end = skips ? panel->mask->end : reachable_keys(panel);
    for (i64 key = skips ? panel->mask->first : 0; key < end; key += BLOCK_KEYS) {
        const i64 keys = lesser(BLOCK_KEYS, end - key);
        score_keys(panel, key, keys, highest);
        dot_with_keys(panel, (Target){of_scores, columns, false, 1}, panel->values, key, keys,
                      gradients->of_mixed);
        if (drops) read_panel(panel, panel->spare, KEPT, key, keys), drop(panel, of_scores, keys);
        for (i64 c = 0; c < columns; c += LANES) {
            const Vector first = load(logsumexp + c), rest = load(logsumexp + columns + c),
                         mean = load(expected + c);
            i64 at = c;
            for (; at + 3 * columns < keys * columns; at += 4 * columns)
                differentiate_softmax(weights + at, of_scores + at, columns, first, rest, mean, scale, 4);
            for (; at < keys * columns; at += columns)
                differentiate_softmax(weights + at, of_scores + at, columns, first, rest, mean, scale, 1);
        }
        /* A replaced score has no gradient, even where it has a weight. */
        const float *replaces = skips ? NULL : replaced_scores(panel);
        for (i64 at = greater(panel->mask->plain - key, 0) * columns; replaces && at < keys * columns;
             at += LANES)
            store(of_scores + at,
                  if_sign_bit(load(replaces + key * columns + at), broadcast(0), load(of_scores + at)));
        if (drops) drop(panel, weights, keys);
        mix_queries(panel, gradients->of_values, key, keys, weights, gradients->mixed_rows);
        mix_queries(panel, gradients->of_keys, key, keys, of_scores, gradients->query_rows);
        mix_keys(panel, gradients->of_queries, panel->keys, key, keys, of_scores);
    }
    write_panel(panel, QUERY_GRADIENT, gradients->of_queries, width);
}

static void differentiate_heads(const void *context, i64 first, i64 end, i64 share) {
    const AttentionJob *job = context;
    Panel panel;
    prepare_panel(&panel, job, share);
    const Gradients gradients = {.of_keys = panel.values + head_floats(job),
                                 .of_values = panel.values + 2 * head_floats(job),
                                 .of_queries = panel.rest,
                                 .of_mixed = panel.rest + panel_floats(job),
                                 .query_rows = panel.rest + 2 * panel_floats(job),
                                 .mixed_rows = panel.rest + 3 * panel_floats(job),
                                 .of_scores = panel.rest + 4 * panel_floats(job)};
    for (i64 head = first; head < end; head++) {
        open_key_head(&panel, head);
        memset(gradients.of_keys, 0, 2 * head_floats(job) * sizeof(float));
        for (i64 index = 0; index < job->layer->sharing * job->panels; index++) {
            open_panel(&panel, head, index);
            differentiate_panel(&panel, &gradients);
        }
        move_key_head(&panel, KEY_GRADIENT, head % job->layer->key_heads, gradients.of_keys);
        move_key_head(&panel, VALUE_GRADIENT, head % job->layer->key_heads, gradients.of_values);
    }
}

static i64 attention_backward(const Attention *layer, const Call *call) {
    const AttentionJob job = plan_attention(layer, call, 2, 4, 1);
    const i64 tasks = layer->batch * layer->key_heads, shares = lesser(tasks, attention_threads(layer, call));
    if (shares * job.share_bytes > call->workspace_bytes) return shares * job.share_bytes;
    run_tasks(differentiate_heads, &job, tasks, shares);
    return 0;
}
