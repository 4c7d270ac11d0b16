// The build for AVX2 with FMA. A tile uses 12 of the 16 registers for sums, and 4 for operands.
#define LANES 8
#define TILE_ROWS 6
#include <immintrin.h>

#include "vector.h"

// Assembly, because with the intrinsic GCC picks FMA forms that overwrite a factor, and spills.
INLINE vec multiply_add(vec a, vec b, vec c) {
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
}

INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }

INLINE vec load_bf16(const uint16_t *from) {
    return (vec)((words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from)) << 16);
}

INLINE vec load_int8(const int8_t *from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from)));
}

// Converts 2 * LANES e4m3 codes to floats / 256. The mask clears the shifted copy of the sign.
INLINE void load_float8(const uint8_t *from, vec out[2]) {
    typedef uint16_t halves __attribute__((vector_size(sizeof(words))));
    halves codes = (halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
    __m256i both = (__m256i)(codes << 7 & 0xbfff);
    out[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(both));
    out[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(both, 1));
}

// Assembly, because GCC would reorder the additions, and spill sums to hold the partial results.
INLINE void add_pair_products(words inputs, words left, words right, words sums[2]) {
    words first = sums[0], second = sums[1], products;
    __asm__("vpmaddwd %4, %2, %3; vpmaddwd %5, %2, %2; vpaddd %3, %0, %0; vpaddd %2, %1, %1"
            : "+x"(first), "+x"(second), "+x"(inputs), "=&x"(products)
            : "x"(left), "x"(right));
    sums[0] = first, sums[1] = second;
}

INLINE words look_up_bytes(words table, words indices) {
    return (words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

INLINE words byte_pair_products(words unsigned_bytes, words signed_bytes) {
    return (words)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
}

#include "kernels.h"
