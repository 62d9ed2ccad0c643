/* What is the same for every instruction set: which of them this processor runs, and the pool of memory. */
#define _DEFAULT_SOURCE
#include "platform.h"
#include "pool.h"
#include "processor.h"

#ifdef ON_X86
#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

enum { EAX, EBX, ECX, EDX };

static uint32_t cpuid_part(uint32_t leaf, int part, int name) {
    int registers[4];
#ifdef _MSC_VER
    __cpuidex(registers, (int)leaf, part);
#else
    __cpuid_count(leaf, part, registers[EAX], registers[EBX], registers[ECX], registers[EDX]);
#endif
    return (uint32_t)registers[name];
}

static uint32_t cpuid(uint32_t leaf, int name) { return cpuid_part(leaf, 0, name); }

static uint32_t registers_saved_by_system(void) {
#if defined(_MSC_VER) && !defined(__clang__)
    return (uint32_t)_xgetbv(0);
#else
    uint32_t low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
#endif
}

static bool has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

static bool runs_avx2(void) {
    const uint32_t fma = 1u << 12, xsave = 1u << 27, avx = 1u << 28, f16c = 1u << 29, avx2 = 1u << 5;
    return cpuid(0, EAX) >= 7 && has_all(cpuid(1, ECX), fma | xsave | avx | f16c) &&
           has_all(cpuid(7, EBX), avx2) && has_all(registers_saved_by_system(), 0x06);
}

static bool runs_avx512(void) {
    const uint32_t foundation = 1u << 16, dq = 1u << 17, bw = 1u << 30, vl = 1u << 31;
    return runs_avx2() && has_all(cpuid(7, EBX), foundation | dq | bw | vl) &&
           has_all(registers_saved_by_system(), 0xe6);
}

static bool may_use_tiles(void) {
    const uint32_t bfloat16 = 1u << 22, tiles = 1u << 24;
    if (!runs_avx512() || !has_all(cpuid(7, EDX), bfloat16 | tiles)) return false;
    if (!has_all(registers_saved_by_system(), 3u << 17)) return false;
#ifdef __linux__
    const int request_permission = 0x1023, tile_data = 18;
    return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
#else
    return true;
#endif
}
#endif

/* In a virtual machine cpuid takes microseconds, so answers are kept. Threads that race write the same one. */
i64 second_cache_bytes(void) {
    static volatile i64 known;
    if (!known) {
        i64 bytes = 0;
#ifdef ON_X86
        const uint32_t leaf = 0x80000006;
        if (cpuid(0x80000000, EAX) >= leaf) bytes = (i64)(cpuid(leaf, ECX) >> 16) * 1024;
#endif
        known = bytes ? lesser(greater(bytes, 256 << 10), 2 << 20) : 512 << 10;
    }
    return known;
}

#ifdef ON_X86
bool runs_bfloat16_dots(void) {
    static volatile int known;
    if (!known) known = runs_avx512() && cpuid(7, EAX) >= 1 && has_all(cpuid_part(7, 1, EAX), 1u << 5) ? 1 : -1;
    return known > 0;
}

bool runs_bfloat16_tiles(void) {
    static volatile int known;
    if (!known) known = may_use_tiles() ? 1 : -1;
    return known > 0;
}
#endif

static volatile int idle_adders = -1;

bool has_idle_adders(void) {
    if (idle_adders < 0) {
        bool found = false;
#ifdef ON_X86
        const uint32_t start_of_authentic_amd = 0x68747541, version = cpuid(1, EAX), zen_3 = 0x19;
        const uint32_t family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
        found = cpuid(0, EBX) == start_of_authentic_amd && family >= zen_3 && runs_avx2();
#endif
        idle_adders = found;
    }
    return idle_adders > 0;
}

/* Lets tests and benchmarks run both kinds of product on one processor. A negative answer asks it again. */
EXPORT void uncliff_assume_idle_adders(i64 answer) { idle_adders = (int)answer; }

EXPORT i64 uncliff_interface_version(void) { return INTERFACE_VERSION; }

/* The lanes of an instruction set's vectors, or 0 if it does not run here. */
EXPORT i64 uncliff_lanes(const char *instruction_set) {
#ifdef ON_X86
    if (!strcmp(instruction_set, "avx512") && runs_avx512()) return 16;
    if (!strcmp(instruction_set, "avx2") && runs_avx2()) return 8;
#endif
#ifdef ON_ARM
    if (!strcmp(instruction_set, "neon")) return 4;
#endif
    return strcmp(instruction_set, "portable") ? 0 : 4;
}
