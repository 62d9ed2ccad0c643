/* The routes by which a block is copied. */
#include "vectors/blocks.h"

#define MIN_VECTOR_RUN 3
#define COLUMNS_AHEAD 32
#define MOST_FETCHED_BYTES 256

INLINE i64 vector_run(const Step *steps, i64 at, i64 count) {
    return lesser(lesser(steps[at].run, count - at), LANES);
}

/* A block may begin in the middle of a run, so the second one counts too. */
INLINE i64 typical_run(const Step *steps, i64 count) {
    i64 first = vector_run(steps, 0, count);
    return first < count ? greater(first, vector_run(steps, first, count)) : first;
}

/* The tail of a long run is moved as a whole vector that overlaps the one before: this far back. */
INLINE i64 overlap(const Step *steps, i64 at, i64 run) {
    const i64 back = LANES - run;
    return back && at >= back && steps[at - back].run >= LANES ? back : 0;
}

enum { BY_ROWS, BY_TRANSPOSING, BY_ELEMENTS };

INLINE int route(Block block) {
    i64 across = typical_run(block.columns, block.column_count);
    if (across >= LANES / 2 || across == block.column_count) return BY_ROWS;
    i64 down = typical_run(block.rows, block.row_count);
    if (down >= MIN_VECTOR_RUN && down > 2 * across) return BY_TRANSPOSING;
    return across >= MIN_VECTOR_RUN ? BY_ROWS : BY_ELEMENTS;
}

INLINE void gather_vectors(float *to, i64 stride, Block block, const int vectors, const i64 dtype) {
    const char *base = element(block.base, dtype, block.columns[0].offset);
    for (i64 r = 0; r < block.row_count; r++, to += stride) {
        const char *row = element(base, dtype, block.rows[r].offset);
        UNROLL
        for (int c = 0; c < vectors * LANES; c += LANES)
            store(to + c, load_as(element(row, dtype, c), dtype));
    }
}

INLINE void gather_contiguous(float *to, i64 stride, Block block, const i64 dtype) {
    const char *base = element(block.base, dtype, block.columns[0].offset);
    for (i64 r = 0, count = block.column_count; r < block.row_count; r++, to += stride) {
        const char *row = element(base, dtype, block.rows[r].offset);
        const char *ahead =
            element(base, dtype, block.rows[lesser(r + ROWS_AHEAD, block.row_count - 1)].offset);
        i64 c = 0;
        for (; c + LANES <= count; c += LANES) {
            PREFETCH_FAR(element(ahead, dtype, c));
            store(to + c, load_as(element(row, dtype, c), dtype));
        }
        if (c < count) store(to + c, load_first(element(row, dtype, c), dtype, count - c));
    }
}

/* Run by run, in order: each stores whole vectors, over the zeros that followed the last one. */
INLINE void gather_runs(float *to, i64 stride, Block block, const i64 dtype) {
    for (i64 c = 0, run; c < block.column_count; c += run) {
        const char *base = element(block.base, dtype, block.columns[c].offset);
        const i64 room = lesser(LANES, round_up(block.column_count, LANES) - c);
        run = vector_run(block.columns, c, block.column_count);
        for (i64 r = 0; r < block.row_count; r++)
            store_first(to + r * stride + c, FLOAT32, room,
                        load_first(element(base, dtype, block.rows[r].offset), dtype, run));
    }
}

INLINE void gather_rows(float *to, i64 stride, Block block, const i64 dtype) {
    if (block.columns[0].run < block.column_count) gather_runs(to, stride, block, dtype);
    else if (block.column_count == 4 * LANES) gather_vectors(to, stride, block, 4, dtype);
    else if (block.column_count == 3 * LANES) gather_vectors(to, stride, block, 3, dtype);
    else if (block.column_count == 2 * LANES) gather_vectors(to, stride, block, 2, dtype);
    else gather_contiguous(to, stride, block, dtype);
}

/* A transposition touches a few lines of many distant columns, which no processor foresees. */
INLINE void fetch_columns(Block block, i64 first, const i64 dtype) {
    const i64 bytes =
        lesser(lesser(block.rows->run, block.row_count) * item_bytes(dtype), MOST_FETCHED_BYTES);
    for (i64 c = first; bytes >= CACHE_LINE / 2 && c < lesser(first + LANES, block.column_count); c++) {
        const char *start = element(block.base, dtype, block.rows->offset + block.columns[c].offset);
        for (i64 byte = 0; byte < bytes; byte += CACHE_LINE) PREFETCH_NEAR(start + byte);
        PREFETCH_NEAR(start + bytes - 1);
    }
}

INLINE void gather_transposing(float *to, i64 stride, Block block, const i64 dtype) {
    for (i64 c = 0; c < block.column_count; c += LANES) {
        fetch_columns(block, c + COLUMNS_AHEAD, dtype);
        const i64 columns = block.column_count - c;
        for (i64 r = 0, run; r < block.row_count; r += run) {
            Vector v[LANES];
            run = vector_run(block.rows, r, block.row_count);
            if (overlap(block.rows, r, run)) r -= LANES - run, run = LANES;
            const char *row = element(block.base, dtype, block.rows[r].offset);
            if (run == LANES && columns >= LANES) {
                UNROLL
                for (int i = 0; i < LANES; i++)
                    v[i] = load_as(element(row, dtype, block.columns[c + i].offset), dtype);
                transpose(v);
                UNROLL
                for (int i = 0; i < LANES; i++) store(to + (r + i) * stride + c, v[i]);
                continue;
            }
            UNROLL
            for (int i = 0; i < LANES; i++) {
                if (i < columns)
                    v[i] = load_first(element(row, dtype, block.columns[c + i].offset), dtype, run);
                else v[i] = broadcast(0);
            }
            transpose(v);
            UNROLL
            for (int i = 0; i < LANES; i++)
                if (i < run) store(to + (r + i) * stride + c, v[i]);
        }
    }
}

/* A whole vector of columns, whose offsets stay in registers. A stride of two takes two loads. */
INLINE void gather_lanes(float *to, i64 stride, Block block, const Step *columns, const i64 dtype) {
    i64 offsets[LANES];
    bool alternates = true;
    UNROLL
    for (int i = 0; i < LANES; i++) alternates &= (offsets[i] = columns[i].offset) == columns->offset + 2 * i;
    for (i64 r = 0; alternates && r < block.row_count; r++) {
        const char *row = element(block.base, dtype, block.rows[r].offset + offsets[0]);
        Vector v[2] = {load_as(row, dtype), load_first(element(row, dtype, LANES), dtype, LANES - 1)};
        deinterleave(v);
        store(to + r * stride, v[0]);
    }
    if (alternates) return;
    for (i64 r = 0; r < block.row_count; r++) {
        const char *row = element(block.base, dtype, block.rows[r].offset);
        UNROLL
        for (int i = 0; i < LANES; i++)
            memcpy(element(to + r * stride, dtype, i), element(row, dtype, offsets[i]), item_bytes(dtype));
    }
    for (i64 r = 0; dtype != FLOAT32 && r < block.row_count; r++)
        store(to + r * stride, load_as(to + r * stride, dtype));
}

INLINE void gather_elements(float *to, i64 stride, Block block, const i64 dtype) {
    for (i64 c = 0; c < block.column_count; c += LANES) {
        const i64 count = lesser(LANES, block.column_count - c);
        const Step *columns = block.columns + c;
        if (count == LANES) {
            gather_lanes(to + c, stride, block, columns, dtype);
            continue;
        }
        for (i64 r = 0; r < block.row_count; r++) {
            const char *row = element(block.base, dtype, block.rows[r].offset);
            float *values = to + r * stride + c;
            store(values, broadcast(0));
            for (i64 i = 0; i < count; i++)
                memcpy(element(values, dtype, i), element(row, dtype, columns[i].offset), item_bytes(dtype));
        }
        /* Widened in a pass of their own: a vector load would stall on the small stores just made. */
        for (i64 r = 0; dtype != FLOAT32 && r < block.row_count; r++)
            store(to + r * stride + c, load_as(to + r * stride + c, dtype));
    }
}

INLINE void gather_as(float *to, i64 stride, Block block, const i64 dtype) {
    switch (route(block)) {
    case BY_ROWS: gather_rows(to, stride, block, dtype); break;
    case BY_TRANSPOSING: gather_transposing(to, stride, block, dtype); break;
    default: gather_elements(to, stride, block, dtype);
    }
}

void gather(float *to, i64 stride, const Block *block) {
    if (block->row_count <= 0 || block->column_count <= 0) return;
    if (block->dtype == FLOAT32) gather_as(to, stride, *block, FLOAT32);
    else if (block->dtype == FLOAT16) gather_as(to, stride, *block, FLOAT16);
    else gather_as(to, stride, *block, BFLOAT16);
}

INLINE void scatter_rows(Block block, const float *from, i64 stride, const i64 dtype) {
    const i64 count = block.column_count;
    const bool contiguous = block.columns[0].run >= count;
    for (i64 r = 0; r < block.row_count; r++, from += stride) {
        char *row = element(block.base, dtype, block.rows[r].offset);
        i64 c = 0;
        for (char *start = element(row, dtype, block.columns[0].offset); contiguous && c + LANES <= count;
             c += LANES)
            store_as(element(start, dtype, c), dtype, load(from + c));
        for (i64 run; c < count; c += run) {
            run = vector_run(block.columns, c, count);
            Vector v = c + LANES <= count ? load(from + c) : load_first(from + c, FLOAT32, run);
            store_first(element(row, dtype, block.columns[c].offset), dtype, run, v);
        }
    }
}

INLINE void scatter_transposing(Block block, const float *from, i64 stride, const i64 dtype) {
    for (i64 c = 0; c < block.column_count; c += LANES) {
        fetch_columns(block, c + COLUMNS_AHEAD, dtype);
        const i64 columns = block.column_count - c;
        for (i64 r = 0, run; r < block.row_count; r += run) {
            Vector v[LANES];
            run = vector_run(block.rows, r, block.row_count);
            if (overlap(block.rows, r, run)) r -= LANES - run, run = LANES;
            char *row = element(block.base, dtype, block.rows[r].offset);
            if (run == LANES && columns >= LANES) {
                UNROLL
                for (int i = 0; i < LANES; i++) v[i] = load(from + (r + i) * stride + c);
                transpose(v);
                UNROLL
                for (int i = 0; i < LANES; i++)
                    store_as(element(row, dtype, block.columns[c + i].offset), dtype, v[i]);
                continue;
            }
            UNROLL
            for (int i = 0; i < LANES; i++) v[i] = i < run ? load(from + (r + i) * stride + c) : broadcast(0);
            transpose(v);
            UNROLL
            for (int i = 0; i < LANES; i++)
                if (i < columns)
                    store_first(element(row, dtype, block.columns[c + i].offset), dtype, run, v[i]);
        }
    }
}

/* Column by column, since neighbouring rows tend to share a cache line here. */
INLINE void scatter_elements(Block block, const float *from, i64 stride, const i64 dtype) {
    for (i64 c = 0; c < block.column_count; c += LANES) {
        for (i64 r = 0; r < block.row_count; r += LANES) {
            const i64 rows = lesser(LANES, block.row_count - r);
            float tile[LANES][LANES];
            for (i64 i = 0; i < rows; i++) store_as(tile[i], dtype, load(from + (r + i) * stride + c));
            for (i64 lane = 0; lane < lesser(LANES, block.column_count - c); lane++) {
                char *column = element(block.base, dtype, block.columns[c + lane].offset);
                for (i64 i = 0; i < rows; i++)
                    memcpy(element(column, dtype, block.rows[r + i].offset), element(tile[i], dtype, lane),
                           item_bytes(dtype));
            }
        }
    }
}

INLINE void scatter_as(Block block, const float *from, i64 stride, const i64 dtype) {
    switch (route(block)) {
    case BY_ROWS: scatter_rows(block, from, stride, dtype); break;
    case BY_TRANSPOSING: scatter_transposing(block, from, stride, dtype); break;
    default: scatter_elements(block, from, stride, dtype);
    }
}

void scatter(const Block *block, const float *from, i64 stride) {
    if (block->row_count <= 0 || block->column_count <= 0) return;
    if (block->dtype == FLOAT32) scatter_as(*block, from, stride, FLOAT32);
    else if (block->dtype == FLOAT16) scatter_as(*block, from, stride, FLOAT16);
    else scatter_as(*block, from, stride, BFLOAT16);
}
