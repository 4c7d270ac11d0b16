// The build for any CPU. Compilers map its 128-bit vectors to SSE2, NEON or plain loops.
#define LANES 4
#define TILE_ROWS 4
#include "vector.h"

INLINE vec multiply_add(vec a, vec b, vec c) { return a * b + c; }

INLINE vec larger(vec a, vec b) { return choose((words)(a > b), a, b); }

INLINE vec load_bf16(const uint16_t *from) {
    return (vec)((words){from[0], from[1], from[2], from[3]} << 16);
}

INLINE vec load_int8(const int8_t *from) { return (vec){from[0], from[1], from[2], from[3]}; }

// Converts 2 * LANES e4m3 codes to floats / 256. It forms no denormal float, as those can be slow.
INLINE void load_float8(const uint8_t *from, vec out[2]) {
    UNROLLED for (int half = 0; half < 2; half++, from += LANES) {
        words codes = {from[0], from[1], from[2], from[3]}, magnitudes = codes & 0x7f;
        vec normal = (vec)((magnitudes << 20) + ((127 - 15) << 23));
        vec values = choose((words)(magnitudes < 8), to_floats(magnitudes) * 0x1p-17f, normal);
        out[half] = (vec)((words)values | (codes & 0x80) << 24);
    }
}

// Like pmaddwd: each word holds two int16 values, and the result is their dot product.
INLINE words pair_products(words a, words b) {
    integers low = ((integers)(a << 16) >> 16) * ((integers)(b << 16) >> 16);
    return (words)low + (words)(((integers)a >> 16) * ((integers)b >> 16));
}

INLINE void add_pair_products(words inputs, words left, words right, words sums[2]) {
    sums[0] += pair_products(inputs, left), sums[1] += pair_products(inputs, right);
}

// Like pshufb: each index chooses one of 16 bytes.
INLINE words look_up_bytes(words table, words indices) {
    typedef uint8_t bytes __attribute__((vector_size(sizeof(words))));
    bytes found;
    for (int i = 0; i < 16; i++) found[i] = ((bytes)table)[((bytes)indices)[i]];
    return (words)found;
}

// Like pmaddubsw: each int16 of the result is the dot product of two pairs of bytes.
INLINE words byte_pair_products(words unsigned_bytes, words signed_bytes) {
    typedef int16_t halves __attribute__((vector_size(sizeof(words))));
    halves a = (halves)unsigned_bytes, b = (halves)signed_bytes;
    return (words)((a & 255) * ((halves)(signed_bytes << 8) >> 8) + (a >> 8 & 255) * (b >> 8));
}

#include "kernels.h"
