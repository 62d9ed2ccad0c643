/* The few instructions that multiply bfloat16 as it is, and sum in float32: AVX512-BF16's and AMX's.
 *
 * They are written in assembly, since gcc's intrinsics for AMX do not say what memory they touch. The
 * portable build imitates them in plain C, so that the code around them is tested on any processor. */
#pragma once

#include "vectors/pairs.h"

#define TILE_ROWS 16
#define TILE_PAIRS 16 /* In a row. */
#define TILE_WORDS (TILE_ROWS * TILE_PAIRS)

#if defined(FOR_AVX512) && !defined(_MSC_VER) && !defined(__APPLE__) &&                                      \
    (__GNUC__ >= 11 || __clang_major__ >= 12)
#define HAS_BFLOAT16_INSTRUCTIONS

INLINE Vector dot_pairs(Vector sums, Vector a, Vector b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} Tiles;

INLINE void open_tiles(Tiles *tiles) {
    *tiles = (Tiles){.palette = 1};
    for (int i = 0; i < 8; i++) tiles->row_bytes[i] = 4 * TILE_PAIRS, tiles->rows[i] = TILE_ROWS;
    __asm__ volatile("ldtilecfg %0" : : "m"(*tiles) : "memory");
}

#define ON_TILES(instruction, ...) __asm__ volatile(instruction : : __VA_ARGS__ : "memory")
#define CLOSE_TILES(tiles) ON_TILES("tilerelease", )
#define ZERO_TILE(tiles, tile) ON_TILES("tilezero %%tmm" #tile, )
#define LOAD_TILE(tiles, tile, from)                                                                         \
    ON_TILES("tileloadd (%0,%1,1), %%tmm" #tile, "r"(from), "r"((i64)4 * TILE_PAIRS))
#define STORE_TILE(tiles, tile, to, stride)                                                                  \
    ON_TILES("tilestored %%tmm" #tile ", (%0,%1,1)", "r"(to), "r"((i64)4 * (stride)))
#define MULTIPLY_TILES(tiles, sums, a, b) ON_TILES("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #sums, )

#elif defined(FOR_PORTABLE)
#define HAS_BFLOAT16_INSTRUCTIONS
#define IMITATES_BFLOAT16_INSTRUCTIONS

INLINE Vector dot_pairs(Vector sums, Vector a, Vector b) {
    return multiply_add(load_evens(&a), load_evens(&b), multiply_add(load_odds(&a), load_odds(&b), sums));
}

typedef struct {
    float words[8][TILE_ROWS][TILE_PAIRS];
} Tiles;

INLINE void open_tiles(Tiles *tiles) { (void)tiles; }

static void store_tile(const Tiles *tiles, int tile, float *to, i64 stride) {
    for (int row = 0; row < TILE_ROWS; row++)
        memcpy(to + row * stride, tiles->words[tile][row], 4 * TILE_PAIRS);
}

static void multiply_tiles(Tiles *tiles, int sums, int a, int b) {
    for (int row = 0; row < TILE_ROWS; row++) {
        for (int pair = 0; pair < TILE_PAIRS; pair++) {
            int32_t bits;
            memcpy(&bits, &tiles->words[a][row][pair], sizeof bits);
            float *to = tiles->words[sums][row];
            for (int at = 0; at < TILE_PAIRS; at += LANES)
                store(to + at, dot_pairs(load(to + at), from_bits(bits), load(tiles->words[b][pair] + at)));
        }
    }
}

#define CLOSE_TILES(tiles) (void)0
#define ZERO_TILE(tiles, tile) memset((tiles)->words[tile], 0, 4 * TILE_WORDS)
#define LOAD_TILE(tiles, tile, from) memcpy((tiles)->words[tile], from, 4 * TILE_WORDS)
#define STORE_TILE store_tile
#define MULTIPLY_TILES multiply_tiles
#endif
