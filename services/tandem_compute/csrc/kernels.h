// Includes all CPU kernels, and defines tandem_run, which runs a list of kernel calls.
//
// The kernels are batch-invariant: each output is summed in one fixed order, whatever the batch,
// the chunking or the number of threads. So every FMA is written explicitly, and the build passes
// -ffp-contract=off. native/library.py mirrors the structs here and in the included files.
#pragma once

#define BLOCK_TOKENS 16

// The storage format of weights or a KV cache. AWQ stands for all 4-bit formats.
enum { FLOAT32, BF16, INT8, INT16, AWQ, INT12, FLOAT8 };

#define NO_STATE -1

// A sequence's rows [first, end), and the slots of its gated-delta state before and after them.
typedef struct {
    int32_t first, end, source, own;
} StateRows;

// Attention metadata for one step. The first three arrays have one entry for each row (token).
typedef struct {
    const int32_t *slots;         // KV cache slot: block * BLOCK_TOKENS + offset.
    const int32_t *visible;       // The row's context length, including itself.
    const int32_t *table_starts;  // The index in `tables` of its sequence's first block.
    const int32_t *tables;
    const float *cos, *sin;       // [rows, rotary_pairs]
    int32_t rotary_pairs, sequences;
    const StateRows *states;  // [sequences]
    const int32_t *saves;     // [rows] The slot that also gets the state after the row, if any.
} Batch;

#include "activations.h"
#include "threads.h"

#include "attention.h"
#include "linear.h"
#include "norm.h"
#include "rotary.h"

#include "experts.h"
#include "gate.h"
#include "gated_delta.h"
#include "windows.h"

typedef struct {
    void (*kernel)(const void *arguments, const Batch *batch);
    const void *arguments;
} Call;

EXPORT int tandem_lanes(void) { return LANES; }

// Returns false if memory ran out.
EXPORT bool tandem_run(const Call *calls, int count, const Batch *batch) {
    for (int index = 0; index < count && !out_of_memory; index++)
        calls[index].kernel(calls[index].arguments, batch);
    return !atomic_exchange(&out_of_memory, false);
}
