// RMS normalisation of rows.
#pragma once

#define NORM_TASK_ROWS 32

typedef struct {
    const float *x, *weight;
    float *out;
    int32_t rows, width;
    float epsilon;
} Norm;

static void norm_task(const void *job, int index) {
    const Norm *op = job;
    int width = op->width, end = min(op->rows, (index + 1) * NORM_TASK_ROWS);
    for (int row = index * NORM_TASK_ROWS; row < end; row++) {
        const float *x = op->x + (size_t)row * width;
        vec squares = {0};
        for (int i = 0; i < width; i += LANES) {
            vec value = load_some(x + i, width - i);
            squares = multiply_add(value, value, squares);
        }
        float scale = 1 / sqrtf(sum_lanes(squares) / width + op->epsilon);
        float *out = op->out + (size_t)row * width;
        for (int i = 0; i < width; i++) out[i] = x[i] * scale * op->weight[i];
    }
}

EXPORT void tandem_rms_norm(const void *arguments, const Batch *batch) {
    const Norm *op = arguments;
    run_tasks(norm_task, op, ceil_div(op->rows, NORM_TASK_ROWS));
}
