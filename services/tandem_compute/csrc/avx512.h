// The helpers that both AVX-512 builds share.
#pragma once
#define LANES 16
#define TILE_ROWS 8
#include <immintrin.h>

#include "vector.h"

INLINE vec multiply_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }

INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }

INLINE vec load_bf16(const uint16_t *from) {
    return (vec)((words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from)) << 16);
}

INLINE vec load_int8(const int8_t *from) {
    integers wide = (integers)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from));
    return __builtin_convertvector(wide, vec);
}

// Converts 2 * LANES e4m3 codes to floats / 256. The mask clears the shifted copy of the sign.
INLINE void load_float8(const uint8_t *from, vec out[2]) {
    typedef uint16_t halves __attribute__((vector_size(sizeof(words))));
    halves codes = (halves)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)from));
    __m512i both = (__m512i)(codes << 7 & 0xbfff);
    out[0] = _mm512_cvtph_ps(_mm512_castsi512_si256(both));
    out[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(both, 1));
}

INLINE words look_up_bytes(words table, words indices) {
    return (words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

INLINE words byte_pair_products(words unsigned_bytes, words signed_bytes) {
    return (words)_mm512_maddubs_epi16((__m512i)unsigned_bytes, (__m512i)signed_bytes);
}
