// Scalar versions of the AVX-512 intrinsics in the kernels, so that any CPU can test those builds.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef float __m512 __attribute__((vector_size(64)));
typedef uint32_t __m512i __attribute__((vector_size(64)));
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

EMULATED __m512i _mm512_cvtepi8_epi16(__m256i narrow) {
    int16_t halves[32];
    for (int i = 0; i < 32; i++) halves[i] = ((int8_t *)&narrow)[i];
    __m512i wide;
    memcpy(&wide, halves, sizeof wide);
    return wide;
}

EMULATED __m256i _mm512_extracti64x4_epi64(__m512i both, int half) {
    return _mm256_loadu_si256((const char *)&both + 32 * half);
}

#define _mm512_castsi512_si256(both) _mm512_extracti64x4_epi64(both, 0)

// For finite values only.
EMULATED __m512 _mm512_cvtph_ps(__m256i halves) {
    __m512 wide;
    EACH_LANE {
        int exponent = halves[lane] >> 10 & 31, mantissa = halves[lane] & 1023;
        float size = exponent ? ldexpf(1024 + mantissa, exponent - 25) : ldexpf(mantissa, -24);
        wide[lane] = halves[lane] >> 15 ? -size : size;
    }
    return wide;
}

EMULATED __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
    EACH_LANE a[lane] = (int16_t)a[lane] * (int16_t)b[lane] +
                        (int16_t)(a[lane] >> 16) * (int16_t)(b[lane] >> 16);
    return a;
}

EMULATED __m512i _mm512_dpwssd_epi32(__m512i sums, __m512i a, __m512i b) {
    return sums + _mm512_madd_epi16(a, b);
}

// The bytes of `a` are unsigned, and those of `b` signed.
EMULATED __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
    for (int shift = 0; shift < 32; shift += 8)
        EACH_LANE sums[lane] += (uint8_t)(a[lane] >> shift) * (int8_t)(b[lane] >> shift);
    return sums;
}

EMULATED __m512i _mm512_shuffle_epi8(__m512i table, __m512i indices) {
    uint8_t *index = (uint8_t *)&indices;
    for (int i = 0; i < 64; i++) index[i] = ((uint8_t *)&table)[i / 16 * 16 + index[i]];
    return indices;
}

EMULATED __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
    int16_t sums[32] = {0};
    for (int i = 0; i < 64; i++) sums[i / 2] += ((uint8_t *)&a)[i] * ((int8_t *)&b)[i];
    memcpy(&a, sums, sizeof a);
    return a;
}
