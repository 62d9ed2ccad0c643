/* Depthwise convolution works on tiles: a box of positions with one channel in each vector lane.
 * Layout and dtype matter only while a tile is copied in or out. */

enum { DEPTH, HEIGHT, WIDTH };

/* A window of this many taps by this many positions fits in sixteen registers. */
#define SPAN 7
#define TILE_BYTES (192 * 1024)

typedef struct {
    i64 first[3], size[3];
} Box;

/* The input or the output. */
typedef struct {
    void *base;
    i64 dtype, channels, multiplier;
    const i64 *size, *strides;
} Side;

/* The target side is cut into tiles, and each reads a box of the source side. */
typedef struct {
    const Depthwise *layer;
    Side source, target;
    i64 tile_size[3], tile_counts[3], tiles, channel_blocks, taps, threads;
    i64 source_vectors, target_vectors, widest_row;
} Tiling;

static i64 volume(const i64 size[3]) { return size[DEPTH] * size[HEIGHT] * size[WIDTH]; }

static i64 source_extent(const Depthwise *layer, int axis, i64 target_extent) {
    i64 reach = (layer->kernel[axis] - 1) * layer->dilation[axis];
    if (layer->direction == INPUT_GRADIENT) return (target_extent - 1 + reach) / layer->stride[axis] + 1;
    return (target_extent - 1) * layer->stride[axis] + reach + 1;
}

/* Rows of padding are skipped, so only the width is padded with zeros. */
static Box source_box(const Tiling *tiling, const Box *target) {
    const Depthwise *layer = tiling->layer;
    Box box;
    for (int axis = 0; axis < 3; axis++) {
        i64 first = target->first[axis], stride = layer->stride[axis], padding = layer->padding[axis];
        i64 reach = (layer->kernel[axis] - 1) * layer->dilation[axis];
        if (layer->direction == INPUT_GRADIENT) first = ceil_divide(first + padding - reach, stride);
        else first = first * stride - padding;
        i64 end = first + source_extent(layer, axis, target->size[axis]);
        if (axis != WIDTH) first = greater(first, 0), end = lesser(end, tiling->source.size[axis]);
        box.first[axis] = first;
        box.size[axis] = greater(end - first, 0);
    }
    return box;
}

static Box target_box(const Tiling *tiling, i64 tile) {
    Box box;
    for (int axis = WIDTH; axis >= DEPTH; tile /= tiling->tile_counts[axis--]) {
        box.first[axis] = tile % tiling->tile_counts[axis] * tiling->tile_size[axis];
        box.size[axis] = lesser(tiling->tile_size[axis], tiling->target.size[axis] - box.first[axis]);
    }
    return box;
}

static void measure_tiles(Tiling *tiling) {
    i64 extent[3];
    for (int axis = 0; axis < 3; axis++) {
        tiling->tile_counts[axis] = ceil_divide(tiling->target.size[axis], tiling->tile_size[axis]);
        extent[axis] = source_extent(tiling->layer, axis, tiling->tile_size[axis]);
        if (axis != WIDTH) extent[axis] = lesser(extent[axis], tiling->source.size[axis]);
    }
    tiling->tiles = volume(tiling->tile_counts);
    tiling->source_vectors = volume(extent);
    tiling->target_vectors = volume(tiling->tile_size);
    tiling->widest_row = greater(extent[WIDTH], tiling->tile_size[WIDTH]);
}

/* Halves the tiles until one fits the second-level cache and every thread has some. */
static Tiling plan_tiles(const Depthwise *layer, const Call *call) {
    Side input = {call->tensors[INPUT], layer->dtype, layer->channels, 1, layer->in_size, layer->input_strides};
    Side output = {call->tensors[OUTPUT], layer->dtype,    layer->channels,
                   layer->multiplier,     layer->out_size, layer->output_strides};
    Tiling tiling = {.layer = layer, .source = input, .target = output, .taps = volume(layer->kernel)};
    if (layer->direction == INPUT_GRADIENT) tiling.source = output, tiling.target = input;
    tiling.channel_blocks = ceil_divide(layer->channels, LANES);
    i64 planes = layer->batch * tiling.channel_blocks, *size = tiling.tile_size;
    tiling.threads = threads_for((double)planes * LANES * volume(layer->out_size) * (tiling.taps + 16), call);
    memcpy(size, tiling.target.size, sizeof tiling.tile_size);
    for (;;) {
        measure_tiles(&tiling);
        bool fits = (tiling.source_vectors + tiling.target_vectors) * VECTOR_BYTES <= TILE_BYTES;
        if (tiling.target_vectors <= 256 || (fits && planes * tiling.tiles >= 2 * tiling.threads)) return tiling;
        int axis = size[DEPTH] >= size[HEIGHT] ? DEPTH : HEIGHT;
        if (size[WIDTH] > 16 * size[axis] && size[WIDTH] > 4 * SPAN) size[WIDTH] = round_up(size[WIDTH] / 2, 2 * SPAN);
        else size[axis] = ceil_divide(size[axis], 2);
    }
}

/* One box of one sample, in one block of channels; `copy` counts up to the channel multiplier. */
typedef struct {
    i64 sample, channel_block, copy;
    Box box;
} Place;

/* Where the part of a box's first row that lies inside the tensor is. */
typedef struct {
    Block block;
    i64 skipped;
    Step lanes[LANES];
} Row;

static void locate_first_row(Row *row, const Side *side, const Place *place, Step *positions) {
    const Box *box = &place->box;
    const i64 *strides = side->strides, channel = place->channel_block * LANES;
    i64 first = greater(box->first[WIDTH], 0);
    i64 count = greater(lesser(box->first[WIDTH] + box->size[WIDTH], side->size[WIDTH]) - first, 0);
    i64 offset = place->sample * strides[0] + (channel * side->multiplier + place->copy) * strides[1] +
                 box->first[DEPTH] * strides[2] + box->first[HEIGHT] * strides[3] + first * strides[4];
    even_steps(positions, count, strides[4]);
    even_steps(row->lanes, LANES, strides[1] * side->multiplier);
    row->skipped = count ? first - box->first[WIDTH] : 0;
    row->block = (Block){element(side->base, side->dtype, offset), side->dtype, positions, row->lanes, count,
                         lesser(LANES, side->channels - channel)};
}

INLINE Block row_at(const Row *first, const Side *side, i64 depth, i64 height) {
    Block block = first->block;
    block.base = element(block.base, side->dtype, depth * side->strides[2] + height * side->strides[3]);
    return block;
}

/* Whether each position of the row is one whole vector in memory, as with channels-last. */
static bool holds_vectors(const Row *row) { return row->lanes[0].run == LANES && row->block.column_count == LANES; }

INLINE void read_vectors(float *to, const char *from, i64 count, i64 stride, const i64 dtype) {
    for (i64 i = 0; i < count; i++) store(to + i * LANES, load_as(element(from, dtype, i * stride), dtype));
}

INLINE void write_vectors(char *to, const float *from, i64 count, i64 stride, const i64 dtype) {
    for (i64 i = 0; i < count; i++) store_as(element(to, dtype, i * stride), dtype, load(from + i * LANES));
}

static void read_tile(float *tile, const Side *side, const Place *place, Step *positions) {
    const i64 *size = place->box.size;
    Row row;
    locate_first_row(&row, side, place, positions);
    for (i64 depth = 0; depth < size[DEPTH]; depth++) {
        for (i64 height = 0; height < size[HEIGHT]; height++, tile += size[WIDTH] * LANES) {
            Block block = row_at(&row, side, depth, height);
            for (i64 i = 0; i < row.skipped; i++) store(tile + i * LANES, broadcast(0));
            float *to = tile + row.skipped * LANES;
            if (!holds_vectors(&row)) gather(to, LANES, &block);
            else if (side->dtype == FLOAT32) read_vectors(to, block.base, block.row_count, side->strides[4], FLOAT32);
            else read_vectors(to, block.base, block.row_count, side->strides[4], side->dtype);
            for (i64 i = row.skipped + block.row_count; i < size[WIDTH]; i++) store(tile + i * LANES, broadcast(0));
        }
    }
}

static void write_tile(const Side *side, const Place *place, const float *tile, Step *positions) {
    const i64 *size = place->box.size;
    Row row;
    locate_first_row(&row, side, place, positions);
    for (i64 depth = 0; depth < size[DEPTH]; depth++) {
        for (i64 height = 0; height < size[HEIGHT]; height++, tile += size[WIDTH] * LANES) {
            Block block = row_at(&row, side, depth, height);
            if (!holds_vectors(&row)) scatter(&block, tile, LANES);
            else write_vectors(block.base, tile, block.row_count, side->strides[4], side->dtype);
        }
    }
}

/* Channels-last tiles are a cache line here and there, which no hardware prefetcher follows. So the
 * next block of channels is requested, a few lines at a time, while this one is being computed. */
typedef struct {
    const char *address;
    i64 step_bytes, lines;
} Lookahead;

static Lookahead next_channels(const Side *side, const Place *place) {
    const i64 *strides = side->strides, *first = place->box.first, *size = place->box.size;
    const i64 channel = (place->channel_block + 1) * LANES * side->multiplier;
    const i64 left = greater(first[WIDTH], 0), width = lesser(first[WIDTH] + size[WIDTH], side->size[WIDTH]) - left;
    const bool whole_rows = width == side->size[WIDTH];
    if (strides[1] != 1 || channel * item_bytes(side->dtype) % CACHE_LINE) return (Lookahead){0};
    i64 offset = place->sample * strides[0] + channel + first[DEPTH] * strides[2] + first[HEIGHT] * strides[3] + left * strides[4];
    return (Lookahead){element(side->base, side->dtype, offset), strides[4] * item_bytes(side->dtype),
                       whole_rows ? width * size[HEIGHT] : width};
}

INLINE void look_ahead(Lookahead *ahead, const int lines) {
    if (ahead->lines <= 0) return;
    UNROLL for (int i = 0; i < lines; i++) PREFETCH_FAR(ahead->address + i * ahead->step_bytes);
    ahead->address += lines * ahead->step_bytes;
    ahead->lines -= lines;
}

/* A filter is the weights of one block of channels: a vector for each tap, then one for the bias. */
static i64 filter_floats(const Tiling *tiling) { return (tiling->taps + 1) * LANES; }

static void locate_taps(const Tiling *tiling, Step *taps) {
    nested_steps(taps, 0, tiling->taps, 3, tiling->layer->kernel, tiling->layer->weight_strides + 2);
}

/* Writes the filter out if it is a gradient, and otherwise reads it in. */
static void move_filter(const Tiling *tiling, const Call *call, i64 index, float *filter, const Step *taps) {
    const Depthwise *layer = tiling->layer;
    i64 channel = index / layer->multiplier * LANES, count = lesser(LANES, layer->channels - channel);
    i64 first = channel * layer->multiplier + index % layer->multiplier;
    Step lanes[LANES];
    for (int part = 0; part < 2; part++) {
        void *base = call->tensors[part ? BIAS : WEIGHT];
        i64 stride = part ? layer->bias_stride : layer->weight_strides[0];
        if (!base) continue;
        even_steps(lanes, count, stride * layer->multiplier);
        Block block = {element(base, layer->dtype, first * stride), layer->dtype, part ? &ORIGIN : taps, lanes,
                       part ? 1 : tiling->taps, count};
        if (layer->direction == WEIGHT_GRADIENT) scatter(&block, filter + part * tiling->taps * LANES, LANES);
        else gather(filter + part * tiling->taps * LANES, LANES, &block);
    }
}

/* The taps, `step` apart from `start`, that fall inside a box of this size. */
typedef struct {
    i64 first, end;
} Range;

static Range inside(i64 start, i64 step, i64 count, i64 size) {
    return (Range){greater(ceil_divide(-start, step), 0), lesser(ceil_divide(size - start, step), count)};
}
