/* What the processor has, beyond its vectors. */
#pragma once

#include "interface.h"

/* The bytes of second-level cache that one thread can count on. */
i64 second_cache_bytes(void);
