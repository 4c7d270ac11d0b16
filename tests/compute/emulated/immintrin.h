// The AVX-512 intrinsics that the kernels use, lane by lane, so that any CPU can test those builds.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef float __m512 __attribute__((vector_size(64)));
typedef uint32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef int8_t __m128i __attribute__((vector_size(16)));

#define EACH_LANE for (int lane = 0; lane < 16; lane++)
#define EMULATED static __attribute__((noinline))

EMULATED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
    EACH_LANE c[lane] = fmaf(a[lane], b[lane], c[lane]);
    return c;
}

EMULATED __m512 _mm512_max_ps(__m512 a, __m512 b) {
    EACH_LANE b[lane] = a[lane] > b[lane] ? a[lane] : b[lane];
    return b;
}

EMULATED __m256i _mm256_loadu_si256(const void *from) {
    __m256i value;
    memcpy(&value, from, sizeof value);
    return value;
}

EMULATED __m512i _mm512_cvtepu16_epi32(__m256i narrow) {
    __m512i wide;
    EACH_LANE wide[lane] = narrow[lane];
    return wide;
}

EMULATED __m128i _mm_loadu_si128(const void *from) {
    __m128i value;
    memcpy(&value, from, sizeof value);
    return value;
}

EMULATED __m512i _mm512_cvtepi8_epi32(__m128i narrow) {
    __m512i wide;
    EACH_LANE wide[lane] = narrow[lane];
    return wide;
}

EMULATED __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
    EACH_LANE a[lane] = (int16_t)a[lane] * (int16_t)b[lane] +
                        (int16_t)(a[lane] >> 16) * (int16_t)(b[lane] >> 16);
    return a;
}

// Each lane adds the product of its odd pair, then that of its even pair.
EMULATED __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
    __m512i x = (__m512i)a, y = (__m512i)b;
    sums = _mm512_fmadd_ps((__m512)(x & 0xffff0000), (__m512)(y & 0xffff0000), sums);
    return _mm512_fmadd_ps((__m512)(x << 16), (__m512)(y << 16), sums);
}
