// The entry point for linear layers. It chooses a kernel by the format of the weights.
#pragma once
#include "panels.h"

#include "floats.h"
#include "integers.h"
#include "quantized.h"

EXPORT void tandem_linear(const void *arguments, const Batch *batch) {
    const Linear *op = arguments;
    if (op->format == AWQ) multiply_packed(op);
    else if (op->format == INT16 || op->format == INT8) multiply_integers(op);
    else multiply_floats(op);
}
