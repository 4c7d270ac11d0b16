// The code that all GEMM kernels share: out = activation(x W^T + bias) + residual, split in tasks.
//
// A panel is the weights of 2 * LANES outputs. Weights are packed as [panel][word][output], where a
// 32-bit word holds the weights of one input, or of a few adjacent inputs. A tile is up to
// TILE_ROWS rows of x. Each lane accumulates one output in the order of the inputs, so a row's
// result does not depend on the number of rows.
#pragma once

#define PANEL (2 * LANES)
// The bytes of x in one task. They should stay in L2 while the task loops over its panels.
#define TASK_ROW_BYTES (192 << 10)

enum { IDENTITY, SWIGLU, GELU_TANH };

typedef struct {
    const float *x, *bias, *residual;
    const void *weight;
    const float *scales;  // With integer weights: one scale for each output, in panel order.
    float *out;
    // `padded_inputs` is a multiple of 32. A SWIGLU panel has LANES gate outputs, then LANES up.
    int32_t rows, inputs, padded_inputs, outputs, panels, format, activation;
    int32_t group_size;  // With AWQ and FLOAT8. `padded_inputs` is whole groups.
    int32_t input_bits;  // With INT8: 8 or 16.
} Linear;

// A GEMM has two phases. The first packs ("stages") x into the layout that the kernel reads
// fastest. The second multiplies.
typedef struct {
    const Linear *op;
    uint32_t *staged;
    int row_words, tiles, task_tiles, panel_groups;
} LinearJob;

// Tiles have nearly equal heights: two tiles of 4 rows are faster than one of 6 and one of 2.
INLINE int first_row_of(const LinearJob *job, int tile) {
    return (int)((int64_t)tile * job->op->rows / job->tiles);
}

INLINE void write_outputs(const Linear *op, int row, int column, vec value) {
    size_t at = (size_t)row * op->outputs + column;
    if (op->residual) value += load_some(op->residual + at, op->outputs - column);
    store_some(op->out + at, value, op->outputs - column);
}

// Prefetches the cold memory that finish_panel uses, so that it arrives during the multiplication.
INLINE void prefetch_finish(const Linear *op, int first_row, int rows, int panel) {
    for (int lane = 0; lane < PANEL; lane += 16)
        __builtin_prefetch(op->scales + panel * PANEL + lane);
    int width = op->activation == SWIGLU ? LANES : PANEL;
    for (int row = first_row; row < first_row + rows; row++) {
        size_t at = (size_t)row * op->outputs + panel * width;
        for (size_t end = at + width; at < end; at += 16) {
            __builtin_prefetch(op->out + at, 1, 2);
            if (op->residual) __builtin_prefetch(op->residual + at, 0, 2);
        }
    }
}

// The epilogue: applies the scales, the bias, the activation and the residual, and stores.
static void finish_panel(const Linear *op, int first_row, int rows, int panel, const vec *sums) {
    for (int row = first_row; row < first_row + rows; row++, sums += 2) {
        vec left = sums[0], right = sums[1];
        if (op->scales) {
            left *= load(op->scales + panel * PANEL);
            right *= load(op->scales + panel * PANEL + LANES);
        }
        if (op->bias) {
            left += load(op->bias + panel * PANEL);
            right += load(op->bias + panel * PANEL + LANES);
        }
        if (op->activation == SWIGLU) {
            write_outputs(op, row, panel * LANES, silu(left) * right);
            continue;
        }
        if (op->activation == GELU_TANH) left = gelu_tanh(left), right = gelu_tanh(right);
        write_outputs(op, row, panel * PANEL, left);
        write_outputs(op, row, panel * PANEL + LANES, right);
    }
}

// One task's part of the output.
typedef struct {
    int tile, end_tile, panel, end_panel;
} Block;

INLINE Block block_of(const LinearJob *job, int index) {
    int tile = index / job->panel_groups * job->task_tiles;
    int64_t group = index % job->panel_groups, panels = job->op->panels;
    return (Block){tile, min(job->tiles, tile + job->task_tiles),
                   group * panels / job->panel_groups, (group + 1) * panels / job->panel_groups};
}

// With one row, several panels are multiplied at once, to hide FMA latency and memory latency.
INLINE int panels_at_once(const LinearJob *job, int left) {
    return job->op->rows == 1 ? ceil_div(left, ceil_div(left, TILE_ROWS)) : 1;
}

static void run_linear(const Linear *op, int row_words, Task stage, Task multiply) {
    LinearJob job = {.op = op, .row_words = row_words, .tiles = ceil_div(op->rows, TILE_ROWS)};
    job.staged = scratch(FOR_JOB, (size_t)op->rows * row_words * 4);
    if (!job.staged) return;

    job.task_tiles = max(2, TASK_ROW_BYTES / (4 * row_words * TILE_ROWS));
    int row_groups = ceil_div(job.tiles, job.task_tiles);
    run_tasks(stage, &job, row_groups);

    // Use just enough tasks to balance the threads, because each task starts with cache misses.
    int threads = pool.helpers + 1;
    int each = min(8, ceil_div(op->panels * row_groups, threads * TILE_ROWS));
    job.panel_groups = min(op->panels, ceil_div(each * threads, row_groups));
    run_tasks(multiply, &job, row_groups * job.panel_groups);
}
