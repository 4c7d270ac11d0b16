// SIMD helpers. They use GCC vector extensions, so one kernel source serves every instruction set.
// Each build's .c file defines LANES (floats in a vector) and TILE_ROWS (rows in a register tile).
#pragma once
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

// Forced inlining with constant arguments specialises one loop nest for each tile shape.
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define EXPORT __attribute__((visibility("default")))

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }

INLINE vec splat(float value) { return value - (vec){0}; }

INLINE vec load(const void *from) {
    vec value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(void *to, vec value) { memcpy(to, &value, sizeof value); }

// A partial load: the first `count` floats, and zeros in the other lanes.
INLINE vec load_some(const float *from, int count) {
    if (count >= LANES) return load(from);
    vec value = {0};
    for (int lane = 0; lane < count; lane++) value[lane] = from[lane];
    return value;
}

INLINE void store_some(float *to, vec value, int count) {
    if (count >= LANES) store(to, value);
    else for (int lane = 0; lane < count; lane++) to[lane] = value[lane];
}

INLINE vec choose(words mask, vec yes, vec no) {
    return (vec)((mask & (words)yes) | (~mask & (words)no));
}

INLINE float sum_lanes(vec value) {
    float sum = 0;
    UNROLLED for (int lane = 0; lane < LANES; lane++) sum += value[lane];
    return sum;
}

INLINE vec to_floats(words sums) { return __builtin_convertvector((integers)sums, vec); }

// The L2 norm of `count` floats, where `count` is a multiple of 8. It always uses 8 lanes, so every
// build gives the same bits. A value over 1e19 overflows it, and that row's result is not finite.
INLINE float length_of(const float *values, int count) {
    typedef float eight __attribute__((vector_size(32)));
    eight squares = {0}, some;
    for (int i = 0; i < count; i += 8) {
        memcpy(&some, values + i, sizeof some);
        squares += some * some;
    }
    return sqrtf((squares[0] + squares[4]) + (squares[1] + squares[5]) +
                 ((squares[2] + squares[6]) + (squares[3] + squares[7])));
}

// Rounds to nearest, ties to even. NaN is a special case, because the carry could turn it into 0.
INLINE uint16_t to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Rounds to nearest, ties to even. Adding 1.5 * 2^23 leaves the integer in the low mantissa bits.
INLINE int16_t nearest_integer(float value) {
    float shifted = value + 0x1.8p23f;
    uint32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    return (int16_t)bits;
}

// max(abs(values)), by integer comparison. That order matches the floats', and it propagates NaN.
INLINE float largest_magnitude(const float *values, int count) {
    int32_t peak = 0, bits;
    for (int i = 0; i < count; i++) {
        memcpy(&bits, values + i, sizeof bits);
        peak = max(peak, bits & 0x7fffffff);
    }
    float result;
    memcpy(&result, &peak, sizeof result);
    return result;
}

// Turns the run-time value `rows` into a compile-time constant n, and runs CALL(n).
#define ROWS_CASE(n, CALL) case n: if (n <= TILE_ROWS) CALL(min(n, TILE_ROWS)); break;
#define WITH_CONSTANT_ROWS(rows, CALL)                                              \
    switch (rows) {                                                                 \
        ROWS_CASE(1, CALL) ROWS_CASE(2, CALL) ROWS_CASE(3, CALL) ROWS_CASE(4, CALL) \
        ROWS_CASE(5, CALL) ROWS_CASE(6, CALL) ROWS_CASE(7, CALL) ROWS_CASE(8, CALL) \
    }
