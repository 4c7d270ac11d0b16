// The kernels for AVX-512 with bf16 dot products. With bf16 weights, a linear layer rounds its
// input to bf16 and does two products a lane at once. Sums stay in float32.
#include "avx512.h"

#define HAS_BF16_DOT
INLINE vec dot_pairs(words a, words b, vec sums) {
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

#include "kernels.h"
