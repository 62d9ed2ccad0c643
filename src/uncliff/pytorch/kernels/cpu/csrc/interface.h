/* How Python calls a kernel.
 *
 * Sizes and strides count elements. The library never allocates: a kernel returns 0 once it has run,
 * or, having done nothing, the bytes of workspace that it needs. */
#pragma once

#include <stdint.h>

/* Raise it, here and in `library.py`, when a constant or a field that Python uses changes its meaning. */
#define INTERFACE_VERSION 8

/* A kernel gives up with this on data that it cannot serve, such as a NaN that it would spread too far. */
#define GAVE_UP (-1)

typedef int64_t i64;

enum { FLOAT32, FLOAT16, BFLOAT16 };

typedef struct {
    char *workspace; /* Aligned to 64 bytes. */
    i64 workspace_bytes;
    i64 threads;
    void *tensors[]; /* NULL stands for an absent one. */
} Call;

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#define ONE_COPY __declspec(selectany)
#else
#define EXPORT __attribute__((visibility("default")))
#define ONE_COPY __attribute__((weak))
#endif

/* Declares a structure and exports its text, from which `library.structure` makes the same one in Python.
 * A field is an i64, a double, a uint32_t, another shared structure, or an array of these. */
#define SHARED(Name, ...)                                                                                    \
    typedef struct __VA_ARGS__ Name;                                                                         \
    EXPORT ONE_COPY const char uncliff_fields_of_##Name[] = AS_TEXT(__VA_ARGS__)
#define AS_TEXT(...) #__VA_ARGS__

/* Starts the definition of a kernel, which Python finds by its name. */
#define KERNEL(name) EXPORT i64 FOR_THIS_SET(uncliff_##name)
