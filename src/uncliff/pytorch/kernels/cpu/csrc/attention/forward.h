/* Attention's forward pass, with a running softmax over blocks of keys. */
#pragma once

#include "attention/panels.h"

typedef struct {
    float highest[TILE_COLUMNS], totals[TILE_COLUMNS];
    bool started;
} Softmax;

/* Turns the scores into weights, and rescales what was mixed so far to match them. */
static void weigh_scores(const Panel *panel, Softmax *softmax, const float *raised, i64 keys) {
    const i64 columns = panel->columns;
    for (i64 c = 0; c < columns; c += LANES) {
        float *scores = panel->scores + c, *const end = scores + keys * columns;
        const Vector before = load(softmax->highest + c), highest = load(raised + c);
        Vector total = broadcast(0);
        /* Four at a time, since each is one long chain of dependent steps. */
        for (; scores + 3 * columns < end; scores += 4 * columns) {
            Vector weights[4];
            UP_TO_FOUR(i, 4, weights[i] = subtract(load(scores + i * columns), highest));
            weights_of(weights, 4);
            UP_TO_FOUR(i, 4, store(scores + i * columns, weights[i]));
            total = add(total, add(add(weights[0], weights[1]), add(weights[2], weights[3])));
        }
        for (; scores < end; scores += columns) {
            store(scores, weight_of(subtract(load(scores), highest)));
            total = add(total, load(scores));
        }
        if (softmax->started) {
            const Vector fading = weight_of(subtract(before, highest));
            total = multiply_add(load(softmax->totals + c), fading, total);
            scale_columns(panel->rest + c, panel->job->layer->width, columns, fading);
        }
        store(softmax->highest + c, highest);
        store(softmax->totals + c, total);
    }
    softmax->started = true;
}

static void attend_keys(const Panel *panel, Softmax *softmax, i64 first, i64 end) {
    for (i64 key = first; key < end; key += BLOCK_KEYS) {
        const i64 keys = lesser(BLOCK_KEYS, end - key);
        float raised[TILE_COLUMNS];
        memcpy(raised, softmax->highest, sizeof raised);
        score_keys(panel, key, keys, raised);
        weigh_scores(panel, softmax, raised, keys);
        if (panel->job->call->tensors[KEPT]) {
            read_panel(panel, panel->spare, KEPT, key, keys);
            drop(panel, panel->scores, keys);
        }
        mix_keys(panel, panel->rest, panel->values, key, keys, panel->scores);
    }
}

static void attend_panel(const Panel *panel) {
    const Attention *layer = panel->job->layer;
    const i64 columns = panel->columns;
    float *mixed = panel->rest, logsumexp[2 * TILE_COLUMNS];
    Softmax softmax = {0};
    /* A finite start keeps a block of masked keys from giving infinity less infinity. */
    for (int i = 0; i < TILE_COLUMNS; i++) softmax.highest[i] = -FLT_MAX;
    memset(mixed, 0, layer->width * columns * sizeof(float));
    attend_keys(panel, &softmax, panel->mask->first, panel->mask->end);
    if (!outweighs_masked_keys(panel, softmax.highest)) {
        attend_keys(panel, &softmax, 0, panel->mask->first);
        attend_keys(panel, &softmax, panel->mask->end, reachable_keys(panel));
    }
    for (i64 i = 0; i < columns; i++)
        softmax.totals[i] = finish_softmax(layer, softmax.highest[i], softmax.totals[i], logsumexp + i,
                                           logsumexp + columns + i);
    for (i64 c = 0; c < columns; c += LANES)
        scale_columns(mixed + c, layer->width, columns, load(softmax.totals + c));
    write_panel(panel, MIXED, mixed, layer->width);
    write_panel(panel, LOGSUMEXP, logsumexp, 1 + layer->spelled_out);
}

/* Under a causal mask, how far an infinity or a NaN spreads on stock depends on its blocks, so this gives up. */
static void attend_panels(const void *context, i64 first, i64 end, i64 share) {
    const AttentionJob *job = context;
    const i64 panels = job->layer->sharing * job->panels;
    Panel panel;
    prepare_panel(&panel, job, share);
    char *gave_up = job->call->workspace + share * job->share_bytes + job->gave_up_at;
    for (i64 task = first; task < end; task++) {
        if (task == first || task % panels == 0) {
            open_key_head(&panel, task / panels);
            if (job->layer->causal && !are_finite(&panel, 0, job->layer->keys)) *gave_up = 1;
        }
        open_panel(&panel, task / panels, task % panels);
        attend_panel(&panel);
    }
}

static i64 attention_forward(const Attention *layer, const Call *call) {
    const AttentionJob job = plan_attention(layer, call, 0, 1, 0);
    const i64 tasks = layer->batch * layer->key_heads * layer->sharing * job.panels;
    const i64 shares = lesser(tasks, attention_threads(layer, call));
    if (shares * job.share_bytes > call->workspace_bytes) return shares * job.share_bytes;
    char *gave_up = call->workspace + job.gave_up_at;
    for (i64 share = 0; share < shares; share++) gave_up[share * job.share_bytes] = 0;
    run_tasks(attend_panels, &job, tasks, shares);
    for (i64 share = 0; share < shares; share++)
        if (gave_up[share * job.share_bytes]) return GAVE_UP;
    return 0;
}
