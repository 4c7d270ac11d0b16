// Reads a buffer with almost no arithmetic. rates.py compiles it for this CPU.
#include <stddef.h>
#include <stdint.h>

#define LINE_BYTES 64
typedef uint64_t Half __attribute__((vector_size(LINE_BYTES / 2)));

// Several streams, or prefetching `ahead` bytes, keep more reads in flight on some CPUs.
uint64_t read_memory(const char *start, size_t bytes, size_t streams, size_t ahead) {
    size_t stride = bytes / streams / LINE_BYTES * LINE_BYTES;
    Half sum = {0};
    for (size_t at = 0; at < stride; at += LINE_BYTES) {
        for (size_t stream = 0; stream < streams; stream++) {
            const char *line = start + stream * stride + at;
            if (ahead) __builtin_prefetch(line + ahead);
            sum ^= ((const Half *)line)[0] ^ ((const Half *)line)[1];
        }
    }
    return sum[0] ^ sum[1] ^ sum[2] ^ sum[3];
}
