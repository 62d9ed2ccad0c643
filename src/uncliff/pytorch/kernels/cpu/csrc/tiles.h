/* A tile is a box of positions with one channel in each vector lane. A kernel that works on tiles
 * meets layouts and dtypes only while one is copied in or out. */

enum { DEPTH, HEIGHT, WIDTH };

typedef struct {
    i64 first[3], size[3];
} Box;

/* The input or the output. */
typedef struct {
    void *base;
    i64 dtype, channels, multiplier;
    const i64 *size, *strides;
} Side;

static Side input_side(const Layer *layer, const Call *call) {
    return (Side){call->tensors[INPUT], layer->dtype,        layer->in_channels, 1,
                  layer->in_size,       layer->input_strides};
}

static Side output_side(const Layer *layer, const Call *call) {
    const i64 channels = layer->out_channels / layer->multiplier;
    return (Side){call->tensors[OUTPUT], layer->dtype,    channels,
                  layer->multiplier,     layer->out_size, layer->output_strides};
}

static i64 volume(const i64 size[3]) { return size[DEPTH] * size[HEIGHT] * size[WIDTH]; }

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
static bool holds_vectors(const Row *row) {
    return row->lanes[0].run == LANES && row->block.column_count == LANES;
}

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
            else if (side->dtype == FLOAT32)
                read_vectors(to, block.base, block.row_count, side->strides[4], FLOAT32);
            else read_vectors(to, block.base, block.row_count, side->strides[4], side->dtype);
            for (i64 i = row.skipped + block.row_count; i < size[WIDTH]; i++)
                store(tile + i * LANES, broadcast(0));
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
    const i64 left = greater(first[WIDTH], 0),
              width = lesser(first[WIDTH] + size[WIDTH], side->size[WIDTH]) - left;
    const bool whole_rows = width == side->size[WIDTH];
    if (strides[1] != 1 || channel * item_bytes(side->dtype) % CACHE_LINE) return (Lookahead){0};
    i64 offset = place->sample * strides[0] + channel + first[DEPTH] * strides[2] +
                 first[HEIGHT] * strides[3] + left * strides[4];
    return (Lookahead){element(side->base, side->dtype, offset), strides[4] * item_bytes(side->dtype),
                       whole_rows ? width * size[HEIGHT] : width};
}

INLINE void look_ahead(Lookahead *ahead, const int lines) {
    if (ahead->lines <= 0) return;
    UNROLL
    for (int i = 0; i < lines; i++) PREFETCH_FAR(ahead->address + i * ahead->step_bytes);
    ahead->address += lines * ahead->step_bytes;
    ahead->lines -= lines;
}
