/* A few rows times a large matrix, which is read once, in place, in the order that it is stored.
 *
 * The rows, the columns and the depth each have one axis here. */

#define MAX_STREAMED_ROWS 16
#define DOT_ROWS 4
#define DOT_COLUMNS (REGISTERS / 8)
#define DOT_CHUNK_COLUMNS 128
#define ROWS_AT_ONCE 8
#define CHUNK_SUMS 8192

typedef struct {
    const float *left;
    const char *right;
    float *sums;
    i64 rows, columns, depth, left_stride, right_stride, sums_stride;
} Chunk;

INLINE void dot_step(Vector sums[DOT_ROWS][DOT_COLUMNS], const float *left, i64 left_stride,
                     const Vector right[DOT_COLUMNS], const int rows) {
    UNROLL
    for (int r = 0; r < rows; r++) {
        Vector values = load(left + r * left_stride);
        UNROLL
        for (int c = 0; c < DOT_COLUMNS; c++) sums[r][c] = multiply_add(values, right[c], sums[r][c]);
    }
}

INLINE void dot_tile(const Chunk *chunk, i64 top, i64 column, const int rows, const i64 dtype) {
    const i64 depth = chunk->depth, left_stride = chunk->left_stride,
              passes = ceil_divide(chunk->rows, DOT_ROWS);
    const float *left = chunk->left + top * left_stride;
    const char *columns[DOT_COLUMNS], *ahead[DOT_COLUMNS];
    Vector sums[DOT_ROWS][DOT_COLUMNS], right[DOT_COLUMNS];
    UNROLL
    for (int c = 0; c < DOT_COLUMNS; c++) {
        columns[c] =
            element(chunk->right, dtype, lesser(column + c, chunk->columns - 1) * chunk->right_stride);
        /* The passes over these columns share the fetching of the next ones, so memory never idles. */
        bool fetches = c * passes / DOT_COLUMNS == top / DOT_ROWS;
        ahead[c] = element(columns[c], dtype, fetches ? DOT_COLUMNS * chunk->right_stride : 0);
        UNROLL
        for (int r = 0; r < rows; r++) sums[r][c] = broadcast(0);
    }
    i64 at = 0;
    for (; at + LANES <= depth; at += LANES) {
        UNROLL
        for (int c = 0; c < DOT_COLUMNS; c++) {
            PREFETCH_FAR(element(ahead[c], dtype, at));
            right[c] = load_as(element(columns[c], dtype, at), dtype);
        }
        dot_step(sums, left + at, left_stride, right, rows);
    }
    if (at < depth) {
        UNROLL
        for (int c = 0; c < DOT_COLUMNS; c++)
            right[c] = load_first(element(columns[c], dtype, at), dtype, depth - at);
        dot_step(sums, left + at, left_stride, right, rows);
    }
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int c = 0; c < DOT_COLUMNS; c++)
            chunk->sums[(top + r) * chunk->sums_stride + column + c] += sum_lanes(sums[r][c]);
    }
}

/* For a right factor whose columns are contiguous, such as the weight of a linear layer. */
INLINE void stream_dots(const Chunk *chunk, const i64 dtype) {
    for (i64 column = 0; column < chunk->columns; column += DOT_COLUMNS) {
        for (i64 top = 0; top < chunk->rows; top += DOT_ROWS) {
            switch (chunk->rows - top) {
            case 1: dot_tile(chunk, top, column, 1, dtype); break;
            case 2: dot_tile(chunk, top, column, 2, dtype); break;
            case 3: dot_tile(chunk, top, column, 3, dtype); break;
            default: dot_tile(chunk, top, column, DOT_ROWS, dtype);
            }
        }
    }
}

INLINE void add_scaled_vectors(Chunk chunk, i64 at, i64 column, i64 lanes, const int count, const i64 dtype) {
    Vector right[ROWS_AT_ONCE];
    UNROLL
    for (int i = 0; i < count; i++) {
        const char *from = element(chunk.right, dtype, (at + i) * chunk.right_stride + column);
        PREFETCH_FAR(element(from, dtype, count * chunk.right_stride));
        right[i] = lanes == LANES ? load_as(from, dtype) : load_first(from, dtype, lanes);
    }
    for (i64 r = 0; r < chunk.rows; r++) {
        const float *scales = chunk.left + r * chunk.left_stride + at;
        float *sums = chunk.sums + r * chunk.sums_stride + column;
        Vector sum = broadcast(0);
        UNROLL
        for (int i = 0; i < count; i++) sum = multiply_add(broadcast(scales[i]), right[i], sum);
        store(sums, add(load(sums), sum));
    }
}

INLINE void add_scaled_rows(Chunk chunk, i64 at, const int count, const i64 dtype) {
    i64 column = 0;
    for (; column + LANES <= chunk.columns; column += LANES)
        add_scaled_vectors(chunk, at, column, LANES, count, dtype);
    if (column < chunk.columns) add_scaled_vectors(chunk, at, column, chunk.columns - column, count, dtype);
}

/* For a right factor whose rows are contiguous. */
INLINE void stream_rows(const Chunk *chunk, const i64 dtype) {
    i64 at = 0;
    for (; at + ROWS_AT_ONCE <= chunk->depth; at += ROWS_AT_ONCE)
        add_scaled_rows(*chunk, at, ROWS_AT_ONCE, dtype);
    for (; at < chunk->depth; at++) add_scaled_rows(*chunk, at, 1, dtype);
}

INLINE void stream_as(const Chunk *chunk, i64 method, const i64 dtype) {
    if (method == STREAMED_DOTS) stream_dots(chunk, dtype);
    else stream_rows(chunk, dtype);
}

OUTLINE void stream(const Chunk *chunk, i64 method, i64 dtype) {
    if (dtype == FLOAT32) stream_as(chunk, method, FLOAT32);
    else if (dtype == FLOAT16) stream_as(chunk, method, FLOAT16);
    else stream_as(chunk, method, BFLOAT16);
}

typedef struct {
    const Contraction *problem;
    const Call *call;
    Chunk shape;
    i64 chunks, share_bytes, steps_at, left_at, sums_at;
} StreamedJob;

static void stream_chunks(const void *context, i64 first, i64 end, i64 share) {
    const StreamedJob *job = context;
    const Contraction *problem = job->problem;
    char *workspace = job->call->workspace + share * job->share_bytes;
    Step rows[MAX_STREAMED_ROWS], *steps = (Step *)(workspace + job->steps_at);
    float *left = (float *)(workspace + job->left_at);
    Chunk chunk = job->shape;
    chunk.left = left;
    chunk.sums = (float *)(workspace + job->sums_at);
    for (i64 task = first; task < end; task++) {
        const i64 batch = task / job->chunks, column = task % job->chunks * job->shape.columns;
        chunk.columns = lesser(job->shape.columns, problem->columns.sizes[0] - column);
        Block blocks[4];
        for (int tensor = LEFT; tensor <= ADDEND; tensor++) {
            Block block = matrix(problem, job->call, tensor, batch);
            if (block.base)
                block.base = element(block.base, block.dtype, column * problem->columns.strides[tensor][0]);
            blocks[tensor] =
                block_of(block, rows, chunk.rows, steps, tensor == LEFT ? chunk.depth : chunk.columns);
        }
        if (task == first || column == 0) {
            even_steps(rows, chunk.rows, problem->rows.strides[LEFT][0]);
            even_steps(steps, chunk.depth, problem->depth.strides[LEFT][0]);
            gather(left, chunk.left_stride, &blocks[LEFT]);
        }
        if (blocks[ADDEND].base) {
            even_steps(rows, chunk.rows, problem->rows.strides[ADDEND][0]);
            even_steps(steps, chunk.columns, problem->columns.strides[ADDEND][0]);
            gather(chunk.sums, chunk.sums_stride, &blocks[ADDEND]);
        } else {
            memset(chunk.sums, 0, chunk.rows * chunk.sums_stride * sizeof(float));
        }
        chunk.right = blocks[RIGHT].base;
        stream(&chunk, problem->method, blocks[RIGHT].dtype);
        even_steps(rows, chunk.rows, problem->rows.strides[RESULT][0]);
        even_steps(steps, chunk.columns, problem->columns.strides[RESULT][0]);
        scatter(&blocks[RESULT], chunk.sums, chunk.sums_stride);
    }
}

static i64 contract_streamed(const Contraction *problem, const Call *call, i64 threads) {
    const bool dots = problem->method == STREAMED_DOTS;
    const i64 batch = index_size(&problem->batch), columns = problem->columns.sizes[0];
    Chunk shape = {.rows = problem->rows.sizes[0], .depth = problem->depth.sizes[0]};
    i64 chunks = ceil_divide(columns, dots ? DOT_CHUNK_COLUMNS : CHUNK_SUMS / shape.rows);
    if (batch < 4 * threads) chunks = round_up(chunks, threads / common_divisor(batch, threads));
    shape.columns = round_up(ceil_divide(columns, chunks), LANES);
    shape.right_stride = (dots ? &problem->columns : &problem->depth)->strides[RIGHT][0];
    shape.left_stride = staggered(shape.depth);
    shape.sums_stride = staggered(shape.columns);

    StreamedJob job = {
        .problem = problem, .call = call, .shape = shape, .chunks = ceil_divide(columns, shape.columns)};
    job.steps_at = reserve(&job.share_bytes, greater(shape.depth, shape.columns) * sizeof(Step));
    job.left_at = reserve(&job.share_bytes, shape.rows * shape.left_stride * sizeof(float));
    job.sums_at = reserve(&job.share_bytes, shape.rows * shape.sums_stride * sizeof(float));
    if (threads * job.share_bytes > call->workspace_bytes) return threads * job.share_bytes;
    run_tasks(stream_chunks, &job, batch * job.chunks, threads);
    return 0;
}
