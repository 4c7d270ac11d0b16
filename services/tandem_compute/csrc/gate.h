// x * sigmoid(logits) + residual. A row has a logit for each column, or one for all.
#pragma once

#define GATE_TASK_ROWS 16

typedef struct {
    const float *x, *logits, *residual;
    float *out;
    int32_t rows, width, logit_width, logit_stride;
} Gate;

static void gate_task(const void *job, int index) {
    const Gate *op = job;
    int end = min(op->rows, (index + 1) * GATE_TASK_ROWS);
    for (int row = index * GATE_TASK_ROWS; row < end; row++) {
        const float *logits = op->logits + (size_t)row * op->logit_stride;
        for (int i = 0; i < op->width; i += LANES) {
            size_t at = (size_t)row * op->width + i;
            int left = op->width - i;
            vec logit = op->logit_width == 1 ? splat(*logits) : load_some(logits + i, left);
            vec result = load_some(op->x + at, left) * sigmoid(logit);
            if (op->residual) result += load_some(op->residual + at, left);
            store_some(op->out + at, result, left);
        }
    }
}

EXPORT void tandem_gate(const void *arguments, const Batch *batch) {
    const Gate *op = arguments;
    run_tasks(gate_task, op, ceil_div(op->rows, GATE_TASK_ROWS));
}
