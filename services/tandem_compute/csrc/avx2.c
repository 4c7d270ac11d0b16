// The kernels for AVX2 with FMA. Six rows of two sums leave four of its 16 registers for operands.
#define LANES 8
#define TILE_ROWS 6
#include <immintrin.h>

#include "vector.h"

// Given the intrinsic, GCC picks forms that overwrite a factor, and then spills sums.
INLINE vec multiply_add(vec a, vec b, vec c) {
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
}

INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }

INLINE vec load_bf16(const uint16_t *from) {
    return (vec)((words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from)) << 16);
}

#include "kernels.h"
