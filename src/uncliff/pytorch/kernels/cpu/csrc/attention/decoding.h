/* Attention's forward pass for a few queries. Lanes run along a head's width, and keys and values are read in
 * place. The queries of all heads that share a key head take each block of it in turn, from the cache. */
#pragma once

#include "attention/attention.h"

#define MOST_DECODED_QUERIES (LANES / 2)
#define DECODED_KEYS 64

typedef struct {
    const Attention *layer;
    const Call *call;
    i64 key_room, width_room, share_floats;
} DecodingJob;

/* The queries of some heads that share a key head, each with its rows of floats. */
typedef struct {
    const DecodingJob *job;
    i64 sample, first_head, rows, keys;
    float *queries, *mixed, *scores;
} Decoded;

static bool suits_decoding(const Attention *layer, const Call *call) {
    return layer->queries <= MOST_DECODED_QUERIES && !call->tensors[KEPT] && !layer->causal &&
           layer->strides[QUERY][3] == 1 && layer->strides[KEY][3] == 1 && layer->strides[VALUE][3] == 1 &&
           layer->strides[MIXED][3] == 1 && layer->dtypes[KEY] == layer->dtypes[VALUE];
}

static i64 row_origin(const Decoded *decoded, int tensor, i64 row) {
    const Attention *layer = decoded->job->layer;
    const i64 *strides = layer->strides[tensor], head = quotient(row, layer->queries);
    return decoded->sample * strides[0] + (decoded->first_head + head) * strides[1] +
           (row - head * layer->queries) * strides[2];
}

static const char *key_head_of(const Decoded *decoded, int tensor) {
    const Attention *layer = decoded->job->layer;
    const i64 *strides = layer->strides[tensor], head = quotient(decoded->first_head, layer->sharing);
    return element(decoded->job->call->tensors[tensor], layer->dtypes[tensor],
                   decoded->sample * strides[0] + head * strides[1]);
}

/* Gives the products of one query with a vector's worth of keys, of which the last stands in for any absent.
 */
INLINE Vector dot_with_lanes(const float *query, const char *keys, i64 count, i64 stride, i64 width,
                             const i64 dtype) {
    Vector sums[LANES];
    const char *rows[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++)
        sums[i] = broadcast(0), rows[i] = element(keys, dtype, lesser(i, count - 1) * stride);
    i64 at = 0;
    for (; at + LANES <= width; at += LANES) {
        UNROLL
        for (int i = 0; i < LANES; i++)
            sums[i] = multiply_add(load_as(element(rows[i], dtype, at), dtype), load(query + at), sums[i]);
    }
    if (at < width) {
        UNROLL
        for (int i = 0; i < LANES; i++)
            sums[i] = multiply_add(load_first(element(rows[i], dtype, at), dtype, width - at),
                                   load(query + at), sums[i]);
    }
    transpose(sums);
    UNROLL
    for (int i = 1; i < LANES; i++) sums[0] = add(sums[0], sums[i]);
    return sums[0];
}

INLINE void mix_vectors(float *mixed, const float *weights, const char *values, i64 keys, i64 stride,
                        i64 lanes, const int vectors, const i64 dtype) {
    Vector sums[8];
    for (int v = 0; v < 8; v++) sums[v] = broadcast(0);
    for (i64 key = 0; key < keys; key++, values = element(values, dtype, stride)) {
        UNROLL
        for (int v = 0; v < 8; v++)
            if (v < vectors)
                sums[v] = multiply_add(load_some(element(values, dtype, v * LANES), dtype, lanes),
                                       broadcast(weights[key]), sums[v]);
    }
    UNROLL
    for (int v = 0; v < 8; v++)
        if (v < vectors) store(mixed + v * LANES, add(sums[v], load(mixed + v * LANES)));
}

static void fill_row(const Decoded *decoded, i64 row, float *scores) {
    const Attention *layer = decoded->job->layer;
    const uint8_t *flags = decoded->job->call->tensors[FLAGS];
    const i64 origin = row_origin(decoded, FLAGS, row), step = layer->strides[FLAGS][3];
    for (i64 key = 0; flags && key < decoded->keys; key++)
        if ((flags[origin + key * step] != 0) == layer->hiding_flag)
            scores[key] = (float)layer->fill + (layer->spelled_out ? 0 : scores[key]);
}

static void mask_row(const Decoded *decoded, i64 row, float *scores) {
    const Attention *layer = decoded->job->layer;
    void *const *tensors = decoded->job->call->tensors;
    const i64 keys = decoded->keys, dtype = layer->dtypes[MASK], step = layer->strides[MASK][3];
    if (layer->adds_to_fill) fill_row(decoded, row, scores);
    if (tensors[MASK]) {
        const char *mask = element(tensors[MASK], dtype, row_origin(decoded, MASK, row));
        for (i64 key = 0; key < keys; key += LANES) {
            float addends[LANES] = {0};
            if (step == 1) store(addends, load_some(element(mask, dtype, key), dtype, keys - key));
            for (i64 i = 0; step != 1 && i < lesser(LANES, keys - key); i++)
                addends[i] = read_scalar(mask, dtype, (key + i) * step);
            store(scores + key, add_mask(load(scores + key), load(addends), masked_dtype(layer)));
        }
    }
    if (!layer->adds_to_fill) fill_row(decoded, row, scores);
    for (i64 key = keys; key < round_up(keys, LANES); key++) scores[key] = -INFINITY;
}

/* Turns a row's scores into weights, and writes its LOGSUMEXP. */
static void weigh_row(const Decoded *decoded, i64 row) {
    const Attention *layer = decoded->job->layer;
    const i64 keys = decoded->keys;
    float *scores = decoded->scores + row * decoded->job->key_room, lanes[LANES], highest = -FLT_MAX,
          saved[2];
    mask_row(decoded, row, scores);
    Vector most = broadcast(highest), total = broadcast(0);
    for (i64 key = 0; key < keys; key += LANES) most = maximum(most, load(scores + key));
    store(lanes, most);
    for (int i = 0; i < LANES; i++) highest = lanes[i] > highest ? lanes[i] : highest;
    for (i64 key = 0; key < keys; key += LANES) {
        store(scores + key, weight_of(subtract(load(scores + key), broadcast(highest))));
        total = add(total, load(scores + key));
    }
    const Vector factor = broadcast(finish_softmax(layer, highest, sum_lanes(total), saved, saved + 1));
    for (i64 key = 0; key < keys; key += LANES) store(scores + key, multiply(load(scores + key), factor));
    float *logsumexp = (float *)decoded->job->call->tensors[LOGSUMEXP] + row_origin(decoded, LOGSUMEXP, row);
    for (i64 i = 0; i <= layer->spelled_out; i++) logsumexp[i * layer->strides[LOGSUMEXP][3]] = saved[i];
}

INLINE void decode_rows(const Decoded *decoded, const i64 dtype) {
    const Attention *layer = decoded->job->layer;
    const i64 width = layer->width, key_room = decoded->job->key_room, room = decoded->job->width_room;
    const i64 key_stride = layer->strides[KEY][2], value_stride = layer->strides[VALUE][2],
              keys = decoded->keys;
    const char *key_head = key_head_of(decoded, KEY), *value_head = key_head_of(decoded, VALUE);
    const Vector scale = broadcast((float)layer->scale);
    for (i64 key = 0; key < keys; key += LANES)
        for (i64 row = 0; row < decoded->rows; row++) {
            const Vector sums =
                dot_with_lanes(decoded->queries + row * room, element(key_head, dtype, key * key_stride),
                               keys - key, key_stride, width, dtype);
            store(decoded->scores + row * key_room + key, multiply(sums, scale));
        }
    for (i64 row = 0; row < decoded->rows; row++) weigh_row(decoded, row);
    for (i64 key = 0; key < keys; key += DECODED_KEYS)
        for (i64 row = 0; row < decoded->rows; row++) {
            const float *weights = decoded->scores + row * key_room + key;
            const char *values = element(value_head, dtype, key * value_stride);
            const i64 count = lesser(DECODED_KEYS, keys - key);
            float *mixed = decoded->mixed + row * room;
            i64 at = 0;
            for (; at + 8 * LANES <= width; at += 8 * LANES)
                mix_vectors(mixed + at, weights, element(values, dtype, at), count, value_stride, LANES, 8,
                            dtype);
            for (; at + 4 * LANES <= width; at += 4 * LANES)
                mix_vectors(mixed + at, weights, element(values, dtype, at), count, value_stride, LANES, 4,
                            dtype);
            for (; at < width; at += LANES)
                mix_vectors(mixed + at, weights, element(values, dtype, at), count, value_stride, width - at,
                            1, dtype);
        }
}

/* A task is one query head. */
static void decode_heads(const void *context, i64 first, i64 end, i64 share) {
    const DecodingJob *job = context;
    const Attention *layer = job->layer;
    const i64 heads = layer->key_heads * layer->sharing, room = job->width_room, width = layer->width;
    float *floats = (float *)job->call->workspace + share * job->share_floats;
    for (i64 count; first < end; first += count) {
        count = lesser(end - first, layer->sharing - first % layer->sharing);
        const i64 rows = count * layer->queries, keys = layer->keys;
        const Decoded decoded = {job,  first / heads, first % heads,        rows,
                                 keys, floats,        floats + rows * room, floats + 2 * rows * room};
        for (i64 row = 0, dtype = layer->dtypes[QUERY]; row < rows; row++) {
            const char *query = element(job->call->tensors[QUERY], dtype, row_origin(&decoded, QUERY, row));
            for (i64 at = 0; at < width; at += LANES) {
                store(decoded.queries + row * room + at,
                      load_some(element(query, dtype, at), dtype, width - at));
                store(decoded.mixed + row * room + at, broadcast(0));
            }
        }
        if (layer->dtypes[KEY] == FLOAT32) decode_rows(&decoded, FLOAT32);
        else if (layer->dtypes[KEY] == FLOAT16) decode_rows(&decoded, FLOAT16);
        else decode_rows(&decoded, BFLOAT16);
        for (i64 row = 0, dtype = layer->dtypes[MIXED]; row < rows; row++) {
            char *mixed = element(job->call->tensors[MIXED], dtype, row_origin(&decoded, MIXED, row));
            for (i64 at = 0; at < width; at += LANES)
                store_some(element(mixed, dtype, at), dtype, width - at,
                           load(decoded.mixed + row * room + at));
        }
    }
}

static i64 attention_decoding(const Attention *layer, const Call *call) {
    DecodingJob job = {layer, call, round_up(layer->keys, LINE_FLOATS), round_up(layer->width, LINE_FLOATS)};
    job.share_floats = layer->sharing * layer->queries * (2 * job.width_room + job.key_room);
    const i64 tasks = layer->batch * layer->key_heads * layer->sharing;
    const double work = 2.0 * (double)tasks * (double)(layer->queries * layer->keys * layer->width);
    const i64 shares = lesser(tasks, threads_for(work, call)),
              bytes = shares * job.share_floats * (i64)sizeof(float);
    if (bytes > call->workspace_bytes) return bytes;
    run_tasks(decode_heads, &job, tasks, shares);
    return 0;
}
