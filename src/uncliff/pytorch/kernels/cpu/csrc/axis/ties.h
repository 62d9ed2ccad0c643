/* Stock's top-k and unstable sort leave equal values wherever the C++ library's heap or quicksort puts them.
 * These make the same exchanges as GCC's library, a vector of comparisons at a time. The caller checks that
 * stock agrees before it asks for them. */
#pragma once

#include "axis/sorting.h"

/* Puts an item in a heap whose root is the greatest key. The hole sinks to a leaf, and the item rises from
 * there. */
static void put_in_heap(Items heap, i64 size, i64 top, int32_t key, int32_t position) {
    i64 hole = top;
    for (i64 child; (child = 2 * hole + 1) < size; hole = child) {
        child += child + 1 < size && heap.keys[child + 1] >= heap.keys[child];
        heap.keys[hole] = heap.keys[child], heap.positions[hole] = heap.positions[child];
    }
    for (i64 parent; hole > top && heap.keys[parent = (hole - 1) / 2] < key; hole = parent)
        heap.keys[hole] = heap.keys[parent], heap.positions[hole] = heap.positions[parent];
    heap.keys[hole] = key, heap.positions[hole] = position;
}

static void select_by_heap(Items heap, const float *line, i64 length, i64 count, bool descending) {
    make_items(heap, line, count, descending);
    for (i64 at = count / 2 - 1; at >= 0; at--)
        put_in_heap(heap, count, at, heap.keys[at], heap.positions[at]);
    Vector root = broadcast(line[heap.positions[0]]);
    for (i64 at = count; at < length; at += LANES) {
        const Vector v = load_some(line + at, FLOAT32, length - at);
        const unsigned beaten = mask_bits(descending ? is_at_least(root, v) : is_at_least(v, root));
        if (beaten == ALL_LANES) continue;
        int32_t keys[LANES];
        store((float *)keys, keys_of(v, descending));
        for (uint32_t open = ~beaten & ((1u << lesser(LANES, length - at)) - 1); open; open &= open - 1) {
            const int lane = lowest_bit(open);
            if (keys[lane] < heap.keys[0]) put_in_heap(heap, count, 0, keys[lane], (int32_t)at + lane);
        }
        root = broadcast(line[heap.positions[0]]);
    }
    for (i64 last = count - 1; last > 0; last--) {
        const int32_t key = heap.keys[last], position = heap.positions[last];
        heap.keys[last] = heap.keys[0], heap.positions[last] = heap.positions[0];
        put_in_heap(heap, last, 0, key, position);
    }
}

INLINE void exchange(Items items, i64 a, i64 b) {
    const int32_t key = items.keys[a], position = items.positions[a];
    items.keys[a] = items.keys[b], items.positions[a] = items.positions[b];
    items.keys[b] = key, items.positions[b] = position;
}

/* Gives a bit for each of 32 keys that is at least the pivot, or at most. */
INLINE uint32_t stops(const int32_t *keys, Vector pivot, const bool at_least) {
    uint32_t passed = 0;
    UNROLL
    for (int i = 0; i < 32; i += LANES) {
        const Vector v = load((const float *)keys + i);
        passed |= mask_bits(at_least ? is_greater_integer(pivot, v) : is_greater_integer(v, pivot)) << i;
    }
    return ~passed;
}

/* Hoare's partition about the median of three keys. Gives the start of the upper part. */
static i64 partition(Items items, i64 first, i64 end) {
    const i64 a = first + 1, b = first + (end - first) / 2, c = end - 1;
    const int32_t *keys = items.keys;
    const i64 median = keys[a] < keys[b] ? (keys[b] < keys[c]   ? b
                                            : keys[a] < keys[c] ? c
                                                                : a)
                                         : (keys[a] < keys[c]   ? a
                                            : keys[b] < keys[c] ? c
                                                                : b);
    exchange(items, first, median);
    const Vector pivot = from_bits(keys[first]);
    i64 low = a - 32, high = end, last_exchanged = end;
    for (uint32_t rising = 0, falling = 0;;) {
        while (!rising) {
            if ((low += 32) >= last_exchanged) return last_exchanged;
            rising = stops(keys + low, pivot, true);
        }
        while (!falling) falling = stops(keys + (high -= 32), pivot, false);
        do {
            const int top = highest_bit(falling);
            const i64 left = low + lowest_bit(rising), right = high + top;
            if (left >= right) return lesser(left, last_exchanged);
            exchange(items, left, last_exchanged = right);
            rising &= rising - 1, falling ^= 1u << top;
        } while (rising && falling);
    }
}

/* Sorts a short range stably, unless it has equal keys and `ties` is false. Gives whether it did. */
static bool sort_range(const Memory *memory, i64 first, i64 end, bool ties) {
    const Items range = {memory->items.keys + first, memory->items.positions + first}, sorted = memory->spare;
    if (sort_by_counting(range, sorted, memory->counts, end - first) && !ties) return false;
    memcpy(range.keys, sorted.keys, (size_t)(end - first) * sizeof(int32_t));
    memcpy(range.positions, sorted.positions, (size_t)(end - first) * sizeof(int32_t));
    return true;
}

static int depth_limit(i64 count) { return 2 * highest_bit((uint32_t)count | 1); }

/* Gives false where the library would turn to a heap, after too many uneven partitions. */
static bool quicksort(const Memory *memory, i64 first, i64 end, int depth, bool tried) {
    while (end - first > 16) {
        /* Without equal keys there is only one order. */
        if (!tried && end - first <= 8 * LANES && (tried = true) && sort_range(memory, first, end, false))
            return true;
        if (!depth--) return false;
        const i64 cut = partition(memory->items, first, end);
        if (!quicksort(memory, cut, end, depth, tried)) return false;
        end = cut;
    }
    return sort_range(memory, first, end, true);
}

/* Puts the item of this rank in its place, and the lesser ones before it. Gives false as `quicksort` does. */
static bool quickselect(const Memory *memory, i64 count, i64 rank) {
    i64 first = 0, end = count;
    for (int depth = depth_limit(count); end - first > 3; depth--) {
        if (!depth) return false;
        const i64 cut = partition(memory->items, first, end);
        if (cut <= rank) first = cut;
        else end = cut;
    }
    return sort_range(memory, first, end, true);
}
