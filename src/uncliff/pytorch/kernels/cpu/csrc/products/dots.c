/* Dot products in float32 arithmetic. */
#include "products/dots.h"

void stream_dots(const Work *work, i64 thread, char *workspace) { dot_share(work, thread, workspace); }
