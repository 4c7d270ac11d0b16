// The build for AVX-512 F and BW.
#include "avx512.h"

INLINE void add_pair_products(words inputs, words left, words right, words sums[2]) {
    sums[0] += (words)_mm512_madd_epi16((__m512i)inputs, (__m512i)left);
    sums[1] += (words)_mm512_madd_epi16((__m512i)inputs, (__m512i)right);
}

#include "kernels.h"
