// The entry point for linear layers. It chooses a kernel by the format of the weights.
#pragma once
#include "panels.h"

#include "floats.h"

#include "float8.h"
#include "integers.h"
#include "quantized.h"

EXPORT void tandem_linear(const void *arguments, const Batch *batch) {
    const Linear *op = arguments;
    if (op->format == AWQ) multiply_packed(op);
    else if (op->format == FLOAT8) multiply_float8(op);
    else if (op->format == FLOAT32 || op->format == BF16) multiply_floats(op);
    else multiply_integers(op);
}
