// RMSNorm, or LayerNorm if there is a bias.
#pragma once

#define NORM_TASK_ROWS 32

typedef struct {
    const float *x, *weight, *bias, *residual;
    float *out;
    int32_t rows, width;
    float epsilon;
} Norm;

INLINE void normalise(const float *x, const float *weight, int width, float epsilon, float *out) {
    vec squares = {0};
    for (int i = 0; i < width; i += LANES) {
        vec value = load_some(x + i, width - i);
        squares = multiply_add(value, value, squares);
    }
    float scale = 1 / sqrtf(sum_lanes(squares) / width + epsilon);
    for (int i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}

INLINE void centre(const float *x, int width, float *out) {
    vec sums = {0};
    for (int i = 0; i < width; i += LANES) sums += load_some(x + i, width - i);
    float mean = sum_lanes(sums) / width;
    for (int i = 0; i < width; i++) out[i] = x[i] - mean;
}

static void norm_task(const void *job, int index) {
    const Norm *op = job;
    int width = op->width, end = min(op->rows, (index + 1) * NORM_TASK_ROWS);
    for (int row = index * NORM_TASK_ROWS; row < end; row++) {
        size_t at = (size_t)row * width;
        if (op->bias) centre(op->x + at, width, op->out + at);
        normalise((op->bias ? op->out : op->x) + at, op->weight, width, op->epsilon, op->out + at);
        if (op->bias)
            for (int i = 0; i < width; i++) op->out[at + i] += op->bias[i];
        if (op->residual)
            for (int i = 0; i < width; i++) op->out[at + i] += op->residual[at + i];
    }
}

EXPORT void tandem_norm(const void *arguments, const Batch *batch) {
    const Norm *op = arguments;
    run_tasks(norm_task, op, ceil_div(op->rows, NORM_TASK_ROWS));
}
