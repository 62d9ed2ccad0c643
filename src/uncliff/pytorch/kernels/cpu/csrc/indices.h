/* Where the elements of a contraction's tensors lie. */

static i64 index_size(const Index *index) {
    i64 size = 1;
    for (i64 axis = 0; axis < index->rank; axis++) size *= index->sizes[axis];
    return size;
}

static bool varies(const Index *index, int tensor) {
    for (i64 axis = 0; axis < index->rank; axis++)
        if (index->strides[tensor][axis]) return true;
    return false;
}

static const Step *index_steps(Step *steps, const Index *index, int tensor, i64 first, i64 count) {
    nested_steps(steps, first, count, index->rank, index->sizes, index->strides[tensor]);
    return steps;
}

/* One matrix of the batch, as a block that still lacks its rows and columns. */
static Block matrix(const Contraction *problem, const Call *call, int tensor, i64 batch) {
    Step step;
    index_steps(&step, &problem->batch, tensor, batch, 1);
    i64 dtype = problem->dtypes[tensor], offset = problem->origins[tensor] + step.offset;
    return (Block){.base = call->tensors[tensor] ? element(call->tensors[tensor], dtype, offset) : NULL,
                   .dtype = dtype};
}

static Block block_of(Block matrix, const Step *rows, i64 row_count, const Step *columns, i64 column_count) {
    return (Block){matrix.base, matrix.dtype, rows, columns, row_count, column_count};
}
