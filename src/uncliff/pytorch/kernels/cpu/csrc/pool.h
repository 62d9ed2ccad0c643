/* Keeps the pages of freed CPU tensors for the next ones, within a bound on the peak of memory.
 *
 * glibc either hands a large block back, so that its pages fault again, or keeps it in a heap whose holes
 * have no bound. The pool takes the place of `posix_memalign` and `free` in PyTorch's libc10 alone, whose
 * allocator otherwise stays as it is. A block from before the pool is told by its address. */
#pragma once

#ifndef _DEFAULT_SOURCE
#define _DEFAULT_SOURCE /* For madvise. It must precede every system header. */
#endif

#include "platform.h"

#if defined(__GLIBC__) && defined(__LP64__) && (defined(ON_X86) || defined(ON_ARM))
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define SMALLEST_BLOCK ((i64)64 << 10)
#define CHUNK_BYTES ((i64)2 << 20)    /* A huge page. Memory is kept and handed back by the chunk. */
#define KEPT_UNTRIED ((i64)256 << 20) /* Beyond it, idle memory stays only if it has been used twice. */
#define SPARE_DIVISOR 16              /* The process's peak may grow by one part in this many. */
#define SWEEP_SECONDS 10
#define RANGE_FACTOR 8

enum { POOL_OFF, POOL_PAUSED, POOL_ON };

typedef struct {
    i64 start, end;
} Gap;

typedef struct {
    uint8_t blocks, uses;
    bool resident, idle_at_sweep;
} Chunk;

static struct {
    char *base;
    _Atomic i64 mapped_bytes;
    i64 largest_block;
    Gap *gaps; /* In the order of their addresses. */
    i64 gap_count;
    i64 *lengths; /* Of each block, by its offset over SMALLEST_BLOCK. */
    Chunk *chunks;
    i64 live_bytes, peak_bytes, other_bytes, resident_chunks, idle_chunks;
    time_t swept;
    atomic_int state;
} pool;
static pthread_mutex_t pool_mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock_pool(void) { pthread_mutex_lock(&pool_mutex); }
static void unlock_pool(void) { pthread_mutex_unlock(&pool_mutex); }

static bool is_idle(i64 chunk) { return pool.chunks[chunk].resident && !pool.chunks[chunk].blocks; }

static void hand_back(i64 chunk) {
    madvise(pool.base + chunk * CHUNK_BYTES, CHUNK_BYTES, MADV_DONTNEED);
    pool.chunks[chunk].resident = false;
    pool.resident_chunks--, pool.idle_chunks--;
}

/* From the top, since blocks are placed from the bottom. */
static void shrink_to(i64 bytes) {
    i64 chunk = pool.mapped_bytes / CHUNK_BYTES;
    while (pool.idle_chunks && pool.resident_chunks * CHUNK_BYTES > bytes)
        if (is_idle(--chunk)) hand_back(chunk);
}

/* Hands back what has not been used between two sweeps. */
static void sweep_if_due(void) {
    time_t now = time(NULL);
    if (labs(now - pool.swept) < SWEEP_SECONDS) return;
    pool.swept = now;
    for (i64 chunk = 0; chunk < pool.mapped_bytes / CHUNK_BYTES; chunk++) {
        if (is_idle(chunk) && pool.chunks[chunk].idle_at_sweep) hand_back(chunk);
        pool.chunks[chunk].idle_at_sweep = is_idle(chunk);
    }
}

static void remove_gap(i64 place) {
    memmove(pool.gaps + place, pool.gaps + place + 1, (size_t)(--pool.gap_count - place) * sizeof(Gap));
}

/* Fails if another mapping has come to lie there. */
static bool grow_to(i64 bytes) {
    char *wanted = pool.base + pool.mapped_bytes;
    size_t more = (size_t)(bytes - pool.mapped_bytes);
    char *given = mmap(wanted, more, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (given != wanted) {
        if (given != MAP_FAILED) munmap(given, more);
        return false;
    }
    madvise(given, more, MADV_HUGEPAGE);
    pool.mapped_bytes = bytes;
    return true;
}

/* Gives the lowest place that fits, or NULL. */
static void *take_block(i64 length) {
    i64 place = 0;
    while (place < pool.gap_count && pool.gaps[place].end - pool.gaps[place].start < length) place++;
    if (place == pool.gap_count) return NULL;
    i64 start = pool.gaps[place].start, end = start + length, top = round_up(end, CHUNK_BYTES);
    if (top > pool.mapped_bytes && !grow_to(top)) return NULL;
    if ((pool.gaps[place].start = end) == pool.gaps[place].end) remove_gap(place);
    pool.lengths[start / SMALLEST_BLOCK] = length;
    for (Chunk *chunk = pool.chunks + start / CHUNK_BYTES; chunk < pool.chunks + top / CHUNK_BYTES; chunk++) {
        if (chunk->blocks++) continue;
        if (chunk->resident) pool.idle_chunks--;
        else pool.resident_chunks++;
        *chunk = (Chunk){.blocks = 1, .uses = chunk->uses ? 2 : 1, .resident = true};
    }
    pool.live_bytes += length;
    pool.peak_bytes = greater(pool.peak_bytes, pool.live_bytes);
    shrink_to(pool.peak_bytes + (pool.peak_bytes + pool.other_bytes) / SPARE_DIVISOR);
    sweep_if_due();
    return pool.base + start;
}

static void return_block(i64 start) {
    i64 end = start + pool.lengths[start / SMALLEST_BLOCK], next = 0;
    while (next < pool.gap_count && pool.gaps[next].start < start) next++;
    bool joins_previous = next > 0 && pool.gaps[next - 1].end == start;
    bool joins_next = next < pool.gap_count && pool.gaps[next].start == end;
    if (joins_previous) {
        pool.gaps[next - 1].end = joins_next ? pool.gaps[next].end : end;
        if (joins_next) remove_gap(next);
    } else if (joins_next) {
        pool.gaps[next].start = start;
    } else {
        memmove(pool.gaps + next + 1, pool.gaps + next, (size_t)(pool.gap_count++ - next) * sizeof(Gap));
        pool.gaps[next] = (Gap){start, end};
    }
    pool.live_bytes -= end - start;
    for (i64 chunk = start / CHUNK_BYTES; chunk * CHUNK_BYTES < end; chunk++) {
        if (--pool.chunks[chunk].blocks) continue;
        /* Weights on their way to a GPU, say, leave memory that nothing will use again. */
        bool in_doubt = ++pool.idle_chunks * CHUNK_BYTES > KEPT_UNTRIED && pool.chunks[chunk].uses < 2;
        if (in_doubt || pool.state == POOL_OFF) hand_back(chunk);
    }
}

static int pooled_memalign(void **block, size_t alignment, size_t bytes) {
    bool suits = bytes >= (size_t)SMALLEST_BLOCK && bytes <= (size_t)pool.largest_block;
    if (pool.state == POOL_ON && suits && alignment <= CACHE_LINE) {
        lock_pool();
        /* A line more, so that tensors whose size is a power of two do not meet in the cache's sets. */
        *block = take_block(round_up((i64)bytes, CACHE_LINE) + CACHE_LINE);
        unlock_pool();
        if (*block) return 0;
    }
    return posix_memalign(block, alignment, bytes);
}

static void pooled_free(void *block) {
    uintptr_t offset = (uintptr_t)block - (uintptr_t)pool.base;
    if (offset >= (uintptr_t)pool.mapped_bytes) {
        free(block);
        return;
    }
    lock_pool();
    return_block((i64)offset);
    unlock_pool();
}

/* Gives an entry of the library's dynamic section, or 0. */
static uintptr_t dynamic_value(const struct link_map *library, i64 tag) {
    const Elf64_Dyn *entry = library->l_ld;
    while (entry->d_tag != DT_NULL && entry->d_tag != tag) entry++;
    return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

/* The loader has added the library's base to these, unless the section is read-only. */
static const void *dynamic_table(const struct link_map *library, i64 tag) {
    uintptr_t address = dynamic_value(library, tag);
    return (const void *)(address < library->l_addr ? address + library->l_addr : address);
}

/* Points the library's imports of a function at another. False unless it has some, and all were changed. */
static bool redirect_import(const struct link_map *library, const char *name, uintptr_t function) {
    const Elf64_Sym *symbols = dynamic_table(library, DT_SYMTAB);
    const char *names = dynamic_table(library, DT_STRTAB);
    const i64 tables[2][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    uintptr_t page_bytes = (uintptr_t)sysconf(_SC_PAGESIZE);
    bool found = false;
    for (int table = 0; table < 2; table++) {
        const Elf64_Rela *each = dynamic_table(library, tables[table][0]);
        for (size_t left = dynamic_value(library, tables[table][1]) / sizeof *each; left; left--, each++) {
            if (strcmp(names + symbols[ELF64_R_SYM(each->r_info)].st_name, name)) continue;
            uintptr_t slot = library->l_addr + each->r_offset;
            if (mprotect((void *)(slot & -page_bytes), page_bytes, PROT_READ | PROT_WRITE)) return false;
            atomic_store((atomic_uintptr_t *)slot, function);
            found = true;
        }
    }
    return found;
}

static void *mapped(i64 bytes, int protection) {
    void *address = mmap(NULL, (size_t)bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return address == MAP_FAILED ? NULL : address;
}

/* Sets the pool up, once, for the library of this `dlopen` handle. It starts switched off. */
EXPORT bool uncliff_pool_install(const struct link_map *library) {
    i64 bytes = round_up((i64)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), CHUNK_BYTES);
    i64 most_blocks = bytes / SMALLEST_BLOCK + 1;
    /* The pool grows from the bottom of a wide free range, which Linux gives out from the top. To hold on to
     * the range would break a script that later limits its address space. */
    char *space = mapped(RANGE_FACTOR * bytes, PROT_NONE);
    pool.gaps = mapped(most_blocks * (i64)sizeof(Gap), PROT_READ | PROT_WRITE);
    pool.lengths = mapped(most_blocks * (i64)sizeof(i64), PROT_READ | PROT_WRITE);
    pool.chunks = mapped(bytes / CHUNK_BYTES * (i64)sizeof(Chunk), PROT_READ | PROT_WRITE);
    if (!space || munmap(space, (size_t)(RANGE_FACTOR * bytes)) || !pool.gaps || !pool.lengths ||
        !pool.chunks)
        return false;
    pool.base = (char *)round_up((i64)space, CHUNK_BYTES);
    pool.largest_block = bytes / 4;
    pool.gaps[pool.gap_count++] = (Gap){0, bytes};
    /* `free` first: no block may leave the pool before its way back is there. */
    return !pthread_atfork(lock_pool, unlock_pool, unlock_pool) &&
           redirect_import(library, "free", (uintptr_t)pooled_free) &&
           redirect_import(library, "posix_memalign", (uintptr_t)pooled_memalign);
}

/* `resident_bytes` is the size of the whole process. A paused pool keeps its pages, and gives out none. */
EXPORT void uncliff_pool_switch(int state, i64 resident_bytes) {
    lock_pool();
    pool.state = state;
    pool.other_bytes = greater(0, resident_bytes - pool.resident_chunks * CHUNK_BYTES);
    if (state == POOL_OFF) {
        shrink_to(0);
        pool.peak_bytes = 0;
    }
    unlock_pool();
}
#endif
