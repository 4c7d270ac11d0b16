// The build for AVX-512 with VNNI, which multiplies integers and accumulates in one instruction.
#include "avx512.h"

#define HAS_VNNI

// AMD cores have four vector units, and two of them cannot multiply. On Intel, both units multiply.
INLINE bool has_spare_adders(void) { return __builtin_cpu_is("amd"); }

// Zen 4 reads one memory stream 20% faster than eight. Zen 3 (no VNNI) is faster with several.
INLINE bool prefers_one_stream(void) { return __builtin_cpu_is("amd"); }

INLINE words add_pairs(words a, words b) {
    typedef uint16_t halves __attribute__((vector_size(sizeof(words))));
    return (words)((halves)a + (halves)b);
}

INLINE words plus_pair_products(words sums, words a, words b) {
    return (words)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}

INLINE void add_pair_products(words inputs, words left, words right, words sums[2]) {
    sums[0] = plus_pair_products(sums[0], left, inputs);
    sums[1] = plus_pair_products(sums[1], right, inputs);
}

// In each lane: the dot product of four int8 inputs and four uint8 weights.
INLINE void add_byte_products(words inputs, words left, words right, words sums[2]) {
    sums[0] = (words)_mm512_dpbusd_epi32((__m512i)sums[0], (__m512i)left, (__m512i)inputs);
    sums[1] = (words)_mm512_dpbusd_epi32((__m512i)sums[1], (__m512i)right, (__m512i)inputs);
}

#include "kernels.h"
