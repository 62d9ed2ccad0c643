/* A few rows times a large matrix whose rows are contiguous. It is read from memory once, in place.
 *
 * Rows of the matrix are scaled and added several at a time. A core reads memory about twice as fast from
 * several distant places as from one, so those rows are taken from bands that lie far apart. */
#include "products/contraction.h"

#define PASS_ROWS 4 /* More rows make several passes over each part of the matrix, while it is cached. */
#define ROW_VECTORS (REGISTERS == 16 ? 3 : 4)
#define FETCH_BYTES 384 /* How far a single pass looks ahead. */
/* One or two rows wait for memory alone. More rows need longer runs of arithmetic between their stores. */
#define BANDS_FOR_FEW 8
#define BANDS 2
#define ROWS_AT_ONCE 24
#define LEAST_BANDED_BYTES 1024 /* Shorter rows are read well enough in their own order. */
#define CHUNK_SUMS 16384

typedef struct {
    const float *left; /* In the order of `right_rows`. */
    const char *right;
    const Step *right_rows; /* In the order that they are read. Goes on for BANDS past the depth. */
    float *sums;
    i64 rows, columns, depth, left_stride, sums_stride, at_once;
    i64 passes, tops[MAX_STREAMED_ROWS / PASS_ROWS + 1];
} Chunk;

INLINE void scaled_tile(const Chunk *chunk, i64 pass, i64 at, i64 count, i64 column, const int rows,
                        const int vectors, const i64 dtype) {
    const i64 top = chunk->tops[pass], left_stride = chunk->left_stride;
    const i64 lanes = lesser(LANES, chunk->columns - column);
    const float *left = chunk->left + top * left_stride + at;
    float *to = chunk->sums + top * chunk->sums_stride + column;
    const char *base = element(chunk->right, dtype, column);
    const Step *steps = chunk->right_rows + at;
    Vector sums[PASS_ROWS][ROW_VECTORS], right[ROW_VECTORS];
    UNROLL
    for (int i = 0; i < rows * vectors; i++) sums[i / vectors][i % vectors] = broadcast(0);
    for (i64 i = 0; i < count; i++) {
        const char *from = element(base, dtype, steps[i].offset);
        UNROLL
        for (int byte = 0; byte < (rows <= 2) * vectors * LANES * item_bytes(dtype); byte += CACHE_LINE)
            PREFETCH_NEAR(from + FETCH_BYTES + byte);
        UNROLL
        for (int v = 0; v < vectors; v++)
            right[v] = vectors > 1 || lanes == LANES ? load_as(element(from, dtype, v * LANES), dtype)
                                                     : load_first(from, dtype, lanes);
        UNROLL
        for (int r = 0; r < rows; r++) {
            Vector scale = broadcast(left[r * left_stride + i]);
            UNROLL
            for (int v = 0; v < vectors; v++) sums[r][v] = accumulate(sums[r][v], scale, right[v]);
        }
    }
    UNROLL
    for (int r = 0; r < rows; r++, to += chunk->sums_stride) {
        UNROLL
        for (int v = 0; v < vectors; v++) store(to + v * LANES, add(load(to + v * LANES), sums[r][v]));
    }
}

/* Follows each band through the rows that come next. */
typedef struct {
    const Step *rows;
    i64 byte, lines_each_time;
} Lookahead;

INLINE void look_ahead(const Chunk *chunk, Lookahead *next, const i64 dtype) {
    for (i64 line = 0; line < next->lines_each_time; line++) {
        UNROLL
        for (int band = 0; band < BANDS; band++)
            PREFETCH_FAR(element(chunk->right, dtype, next->rows[band].offset) + next->byte);
        next->byte += CACHE_LINE;
        if (next->byte >= chunk->columns * item_bytes(dtype)) {
            next->byte = 0, next->rows += BANDS;
            if (next->rows >= chunk->right_rows + chunk->depth) next->lines_each_time = 0;
        }
    }
}

INLINE void scaled_tiles(const Chunk *chunk, i64 at, i64 column, Lookahead *next, const int vectors,
                         const i64 dtype) {
    const i64 count = lesser(chunk->at_once, chunk->depth - at);
    for (i64 pass = 0; pass < chunk->passes; pass++) {
        look_ahead(chunk, next, dtype);
        switch (chunk->tops[pass + 1] - chunk->tops[pass]) {
        case 1: scaled_tile(chunk, pass, at, count, column, 1, vectors, dtype); break;
        case 2: scaled_tile(chunk, pass, at, count, column, 2, vectors, dtype); break;
        case 3: scaled_tile(chunk, pass, at, count, column, 3, vectors, dtype); break;
        default: scaled_tile(chunk, pass, at, count, column, PASS_ROWS, vectors, dtype);
        }
    }
}

INLINE void add_rows_as(const Chunk *chunk, const i64 dtype) {
    const i64 tile_bytes = chunk->at_once * ROW_VECTORS * LANES * item_bytes(dtype);
    const i64 lines =
        chunk->at_once == ROWS_AT_ONCE ? ceil_divide(tile_bytes, CACHE_LINE * BANDS * chunk->passes) : 0;
    for (i64 at = 0; at < chunk->depth; at += chunk->at_once) {
        Lookahead next = {chunk->right_rows + at + chunk->at_once, 0,
                          at + chunk->at_once < chunk->depth ? lines : 0};
        i64 column = 0;
        for (; column + ROW_VECTORS * LANES <= chunk->columns; column += ROW_VECTORS * LANES)
            scaled_tiles(chunk, at, column, &next, ROW_VECTORS, dtype);
        for (; column < chunk->columns; column += LANES) scaled_tiles(chunk, at, column, &next, 1, dtype);
    }
}

OUTLINE void add_rows(const Chunk *chunk, i64 dtype) {
    if (dtype == FLOAT32) add_rows_as(chunk, FLOAT32);
    else if (dtype == FLOAT16) add_rows_as(chunk, FLOAT16);
    else add_rows_as(chunk, BFLOAT16);
}

/* Lists the depth's steps in the order of reading: the first of each band, then the second, and so on. */
static void interleave_bands(Step *to, Step *spare, const Index *depth, int tensor, i64 bands) {
    const i64 count = index_size(depth), length = count / bands;
    index_steps(bands > 1 ? spare : to, depth, tensor, 0, count);
    for (i64 i = 0; i < BANDS; i++) to[count + i] = ORIGIN;
    if (bands == 1) return;
    for (i64 band = 0; band < bands; band++)
        for (i64 i = 0; i < length; i++) to[i * bands + band] = spare[band * length + i];
    for (i64 i = bands * length; i < count; i++) to[i] = spare[i];
    mark_runs(to, count);
}

void stream_rows(const Work *work, i64 thread, char *workspace) {
    const Contraction *problem = work->problem;
    const ColumnShares shares = column_shares(work);
    Chunk chunk = {.rows = index_size(&problem->rows), .depth = index_size(&problem->depth)};
    /* Passes of nearly equal height, since a low one cannot keep the arithmetic units busy. */
    chunk.passes = ceil_divide(chunk.rows, PASS_ROWS);
    for (i64 pass = 0; pass <= chunk.passes; pass++) chunk.tops[pass] = chunk.rows * pass / chunk.passes;
    const i64 chunks = ceil_divide(shares.columns, CHUNK_SUMS / greater(chunk.rows, PASS_ROWS));
    const i64 widest = round_up(ceil_divide(shares.columns, chunks), ROW_VECTORS * LANES);
    const bool banded = widest * item_bytes(problem->dtypes[RIGHT]) >= LEAST_BANDED_BYTES;
    const i64 bands = !banded ? 1 : chunk.rows > 2 ? BANDS : BANDS_FOR_FEW;
    chunk.at_once = bands == BANDS_FOR_FEW ? bands : ROWS_AT_ONCE;
    chunk.left_stride = staggered(chunk.depth);
    chunk.sums_stride = staggered(widest);

    i64 bytes = 0;
    Step *steps = (Step *)(workspace + reserve(&bytes, greater(chunk.depth, widest) * sizeof(Step)));
    Step *left_steps = (Step *)(workspace + reserve(&bytes, (chunk.depth + BANDS) * sizeof(Step)));
    Step *right_rows = (Step *)(workspace + reserve(&bytes, (chunk.depth + BANDS) * sizeof(Step)));
    float *left = (float *)(workspace + reserve(&bytes, chunk.rows * chunk.left_stride * sizeof(float)));
    chunk.left = left, chunk.right_rows = right_rows, chunk.sums = (float *)(workspace + bytes);
    interleave_bands(left_steps, steps, &problem->depth, LEFT, bands);
    interleave_bands(right_rows, steps, &problem->depth, RIGHT, bands);

    Step rows[MAX_STREAMED_ROWS];
    const void *gathered = NULL;
    const i64 end = shares.tasks * (thread + 1) / work->threads;
    for (i64 task = shares.tasks * thread / work->threads; task < end; task++) {
        const i64 batch = task / shares.ways, first = task % shares.ways * shares.columns;
        const i64 stop = lesser(first + shares.columns, problem->columns.sizes[0]);
        Block whole = block_of(matrix(work, LEFT, batch), rows, chunk.rows, left_steps, chunk.depth);
        index_steps(rows, &problem->rows, LEFT, 0, chunk.rows);
        if (whole.base != gathered) gather(left, chunk.left_stride, &whole);
        gathered = whole.base;
        for (i64 column = first; column < stop; column += widest) {
            chunk.columns = lesser(widest, stop - column);
            Block blocks[4];
            for (int tensor = RIGHT; tensor <= ADDEND; tensor++) {
                Block block = matrix(work, tensor, batch);
                if (block.base)
                    block.base =
                        element(block.base, block.dtype, column * problem->columns.strides[tensor][0]);
                blocks[tensor] = block_of(block, rows, chunk.rows, steps, chunk.columns);
            }
            if (blocks[ADDEND].base) {
                index_steps(rows, &problem->rows, ADDEND, 0, chunk.rows);
                even_steps(steps, chunk.columns, problem->columns.strides[ADDEND][0]);
                gather(chunk.sums, chunk.sums_stride, &blocks[ADDEND]);
            } else {
                memset(chunk.sums, 0, chunk.rows * chunk.sums_stride * sizeof(float));
            }
            chunk.right = blocks[RIGHT].base;
            add_rows(&chunk, blocks[RIGHT].dtype);
            index_steps(rows, &problem->rows, RESULT, 0, chunk.rows);
            even_steps(steps, chunk.columns, problem->columns.strides[RESULT][0]);
            finish_block(&work->ending, &blocks[RESULT], chunk.sums, chunk.sums_stride);
        }
    }
}
