// out = activation(x W^T + bias) + residual, with float32 sums.
//
// Weights are packed in panels of 2 * LANES outputs: [panel][input][output] in float32, and
// [panel][input / 2][output][2] in bf16. Each lane owns one output and adds its products in the
// order of the inputs, so no row's result depends on how many rows there are.
#pragma once

#define PANEL (2 * LANES)
// Rows are copied to [tile][line][row][LINE_WORDS], which a tile reads as one stream.
#define LINE_WORDS 16
// A task's rows should stay in L2 while its panels pass over them.
#define TASK_ROW_BYTES (192 << 10)
// A lone row has too few sums to hide the adder's latency, so it takes several panels at once.
#define LONE_ROW_PANELS 4
// From this many rows on, widening a bf16 panel once beats widening it in each tile.
#define WIDEN_FROM_ROWS 9

enum { IDENTITY, SWIGLU, GELU_TANH };

typedef struct {
    const float *x, *bias, *residual;
    const void *weight;
    float *out;
    // `padded_inputs` is a multiple of 32. With SWIGLU a panel holds LANES gates, then their ups.
    int32_t rows, inputs, padded_inputs, outputs, panels, is_bf16, activation;
    int32_t group_size;  // Of quantised weights. Otherwise 0.
} Linear;

typedef struct {
    const Linear *op;
    uint32_t *staged;
    int row_words, tiles, task_tiles, task_panels, panel_groups;
} LinearJob;

INLINE bool uses_bf16_dot(bool is_bf16) {
#ifdef HAS_BF16_DOT
    return is_bf16;
#else
    return false;
#endif
}

// Rows are spread evenly: two tiles of four are quicker than six and two.
INLINE int first_row_of(const LinearJob *job, int tile) {
    return (int)((int64_t)tile * job->op->rows / job->tiles);
}

static void stage_task(const void *data, int index) {
    const LinearJob *job = data;
    const Linear *op = job->op;
    bool rounds = uses_bf16_dot(op->is_bf16);
    int line_inputs = rounds ? 2 * LINE_WORDS : LINE_WORDS;
    int end_tile = min(job->tiles, (index + 1) * job->task_tiles);
    for (int tile = index * job->task_tiles; tile < end_tile; tile++) {
        int first_row = first_row_of(job, tile), end_row = first_row_of(job, tile + 1);
        uint32_t *line = job->staged + (size_t)first_row * job->row_words;
        for (int input = 0; input < op->padded_inputs; input += line_inputs)
            for (int row = first_row; row < end_row; row++, line += LINE_WORDS) {
                const float *x = op->x + (size_t)row * op->inputs + input;
                float padded[2 * LINE_WORDS];
                if (input + line_inputs > op->inputs) {
                    for (int i = 0; i < line_inputs; i++)
                        padded[i] = input + i < op->inputs ? x[i] : 0;
                    x = padded;
                }
                uint16_t rounded[2 * LINE_WORDS];
                for (int i = 0; rounds && i < 2 * LINE_WORDS; i++) rounded[i] = to_bf16(x[i]);
                memcpy(line, rounds ? (const void *)rounded : x, 4 * LINE_WORDS);
            }
    }
}

INLINE void write_outputs(const Linear *op, int row, int column, vec value) {
    size_t at = (size_t)row * op->outputs + column;
    if (op->residual) value += load_some(op->residual + at, op->outputs - column);
    store_some(op->out + at, value, op->outputs - column);
}

static void finish_panel(const Linear *op, int first_row, int rows, int panel, const vec *sums) {
    for (int row = first_row; row < first_row + rows; row++, sums += 2) {
        vec left = sums[0], right = sums[1];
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

// Adds one word of each staged row, times one line of each panel's weights, to the sums.
INLINE void add_products(int rows, int panels, bool is_bf16, bool odd_input, const uint32_t *x,
                         const uint32_t *weights, size_t panel_words, vec *sums) {
    UNROLLED for (int panel = 0; panel < panels; panel++) {
        words left = (words)load(weights + panel * panel_words);
        words right = (words)load(weights + panel * panel_words + LANES);
        if (is_bf16 && !uses_bf16_dot(is_bf16)) {
            left = odd_input ? left & 0xffff0000 : left << 16;
            right = odd_input ? right & 0xffff0000 : right << 16;
        }
        UNROLLED for (int row = 0; row < rows; row++) {
            vec *pair = sums + 2 * (panel * rows + row);
            words input = x[row * LINE_WORDS] + (words){0};
#ifdef HAS_BF16_DOT
            if (is_bf16) {
                pair[0] = dot_pairs(input, left, pair[0]);
                pair[1] = dot_pairs(input, right, pair[1]);
                continue;
            }
#endif
            pair[0] = multiply_add((vec)input, (vec)left, pair[0]);
            pair[1] = multiply_add((vec)input, (vec)right, pair[1]);
        }
    }
}

INLINE size_t panel_words_of(const Linear *op, bool is_bf16) {
    return (size_t)op->padded_inputs * PANEL / (is_bf16 ? 2 : 1);
}

// `upcoming` is the panel to fetch meanwhile: with several rows, the arithmetic hides the wait.
INLINE void multiply_tile(int rows, int panels, bool is_bf16, const LinearJob *job, int first_row,
                          int first_panel, const uint32_t *weights, const char *upcoming) {
    const Linear *op = job->op;
    size_t panel_words = panel_words_of(op, is_bf16);
    const uint32_t *x = job->staged + (size_t)first_row * job->row_words;
    int words_per_step = is_bf16 && !uses_bf16_dot(is_bf16) ? 2 : 1;
    size_t upcoming_step = is_bf16 || !op->is_bf16 ? 4 * PANEL : 2 * PANEL;

    vec sums[2 * TILE_ROWS];
    UNROLLED for (int i = 0; i < 2 * rows * panels; i++) sums[i] = (vec){0};
    for (int lines = job->row_words / LINE_WORDS; lines; lines--, x += rows * LINE_WORDS) {
        _Pragma("GCC unroll 1")
        for (int word = 0; word < LINE_WORDS; word += words_per_step, weights += PANEL) {
            for (int at = 0; rows > 1 && at < 4 * PANEL; at += 64)
                __builtin_prefetch(upcoming + at, 0, 2);
            upcoming += upcoming_step;
            add_products(rows, panels, is_bf16, false, x + word, weights, panel_words, sums);
            if (words_per_step == 2)
                add_products(rows, panels, is_bf16, true, x + word + 1, weights, panel_words, sums);
        }
    }
    // A copy, because sums whose address escaped would be kept in memory throughout.
    vec finished[2 * TILE_ROWS];
    UNROLLED for (int i = 0; i < 2 * rows * panels; i++) finished[i] = sums[i];
    for (int panel = 0; panel < panels; panel++)
        finish_panel(op, first_row, rows, first_panel + panel, finished + 2 * rows * panel);
}

INLINE void multiply_panel(bool is_bf16, const LinearJob *job, int tile, int end_tile, int panel,
                           const uint32_t *weights, const void *upcoming) {
    for (; tile < end_tile; tile++) {
        int first_row = first_row_of(job, tile);
#define MULTIPLY(rows) multiply_tile(rows, 1, is_bf16, job, first_row, panel, weights, upcoming)
        WITH_CONSTANT_ROWS(first_row_of(job, tile + 1) - first_row, MULTIPLY)
    }
}

// Exact, so a widened panel gives the same bits as one that is widened in registers.
static void widen(const uint32_t *pairs, size_t count, uint32_t *out) {
    for (size_t line = 0; line < count; line += PANEL)
        for (int half = 0; half < PANEL; half += LANES) {
            words both = (words)load(pairs + line + half);
            store(out + 2 * line + half, (vec)(both << 16));
            store(out + 2 * line + PANEL + half, (vec)(both & 0xffff0000));
        }
}

// One task's part of the output.
typedef struct {
    int tile, end_tile, panel, end_panel;
} Block;

INLINE Block block_of(const LinearJob *job, int index) {
    int tile = index / job->panel_groups * job->task_tiles;
    int panel = index % job->panel_groups * job->task_panels;
    return (Block){tile, min(job->tiles, tile + job->task_tiles), panel,
                   min(job->op->panels, panel + job->task_panels)};
}

INLINE void multiply_block(bool is_bf16, const LinearJob *job, int index) {
    const Linear *op = job->op;
    Block block = block_of(job, index);
    int tile = block.tile, end_tile = block.end_tile;
    int panel = block.panel, end_panel = block.end_panel;
    size_t panel_words = panel_words_of(op, is_bf16);
    const uint32_t *weights = (const uint32_t *)op->weight + panel * panel_words;

    for (; op->rows == 1 && panel + LONE_ROW_PANELS <= end_panel; panel += LONE_ROW_PANELS) {
        multiply_tile(1, LONE_ROW_PANELS, is_bf16, job, 0, panel, weights, (const char *)weights);
        weights += LONE_ROW_PANELS * panel_words;
    }
    bool widens = is_bf16 && !uses_bf16_dot(is_bf16) && op->rows >= WIDEN_FROM_ROWS;
    uint32_t *wide = widens ? scratch(FOR_TASK, 2 * panel_words * sizeof *wide) : NULL;
    for (; panel < end_panel; panel++, weights += panel_words) {
        if (wide) {
            widen(weights, panel_words, wide);
            multiply_panel(false, job, tile, end_tile, panel, wide, weights + panel_words);
        } else {
            multiply_panel(is_bf16, job, tile, end_tile, panel, weights, weights + panel_words);
        }
    }
}

static void bf16_task(const void *job, int index) { multiply_block(true, job, index); }
static void float32_task(const void *job, int index) { multiply_block(false, job, index); }

static void run_linear(const Linear *op, int row_words, Task stage, Task multiply) {
    LinearJob job = {.op = op, .row_words = row_words, .tiles = ceil_div(op->rows, TILE_ROWS)};
    job.staged = scratch(FOR_JOB, (size_t)op->rows * row_words * 4);
    if (!job.staged) return;

    job.task_tiles = max(2, TASK_ROW_BYTES / (4 * row_words * TILE_ROWS));
    int row_groups = ceil_div(job.tiles, job.task_tiles);
    run_tasks(stage, &job, row_groups);

    // Enough tasks to even out the threads, and no more: each one starts on a cold panel.
    int wanted_groups = ceil_div(8 * (pool.helpers + 1), row_groups);
    job.task_panels = ceil_div(op->panels, wanted_groups * LONE_ROW_PANELS) * LONE_ROW_PANELS;
    job.panel_groups = ceil_div(op->panels, job.task_panels);
    run_tasks(multiply, &job, row_groups * job.panel_groups);
}

EXPORT void tandem_linear(const void *arguments, const Batch *batch) {
    const Linear *op = arguments;
    int row_words = op->padded_inputs / (uses_bf16_dot(op->is_bf16) ? 2 : 1);
    run_linear(op, row_words, stage_task, op->is_bf16 ? bf16_task : float32_task);
}
