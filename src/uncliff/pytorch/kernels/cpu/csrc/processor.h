/* What the processor has, beyond its vectors. */
#pragma once

#include "platform.h"

/* The bytes of second-level cache that one thread can count on. */
i64 second_cache_bytes(void);

/* AVX512-BF16, and AMX with its bfloat16 product. The second asks Linux for the use of the tiles. */
bool runs_bfloat16_dots(void);
bool runs_bfloat16_tiles(void);

/* Whether vectors are added on other units than those that multiply, as on AMD's Zen 3 and later. */
bool has_idle_adders(void);
