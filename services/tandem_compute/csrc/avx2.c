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
