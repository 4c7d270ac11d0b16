// GEMM for float32 or bf16 weights, with float32 accumulators.
#pragma once

// x is packed as [tile][cache line][row][LINE_WORDS], so a tile reads it sequentially.
#define LINE_WORDS 16
// From this many rows, it is faster to convert a panel to float32 once than in every tile.
#define WIDEN_FROM_ROWS 9

static void stage_floats_task(const void *data, int index) {
    const LinearJob *job = data;
    const Linear *op = job->op;
    int end_tile = min(job->tiles, (index + 1) * job->task_tiles);
    for (int tile = index * job->task_tiles; tile < end_tile; tile++) {
        int first_row = first_row_of(job, tile), end_row = first_row_of(job, tile + 1);
        uint32_t *line = job->staged + (size_t)first_row * job->row_words;
        for (int input = 0; input < op->padded_inputs; input += LINE_WORDS)
            for (int row = first_row; row < end_row; row++, line += LINE_WORDS) {
                const float *x = op->x + (size_t)row * op->inputs + input;
                for (int i = 0; i < LINE_WORDS; i += LANES)
                    store(line + i, load_some(x + i, op->inputs - input - i));
            }
    }
}

// The inner step: sums += (one input of each row) * (that input's weights in each panel).
INLINE void add_products(int rows, int panels, bool is_bf16, bool odd_input, const uint32_t *x,
                         const uint32_t *weights, size_t panel_words, vec *sums) {
    UNROLLED for (int panel = 0; panel < panels; panel++) {
        words left = (words)load(weights + panel * panel_words);
        words right = (words)load(weights + panel * panel_words + LANES);
        if (is_bf16) {
            left = odd_input ? left & 0xffff0000 : left << 16;
            right = odd_input ? right & 0xffff0000 : right << 16;
        }
        UNROLLED for (int row = 0; row < rows; row++) {
            vec *pair = sums + 2 * (panel * rows + row);
            words input = x[row * LINE_WORDS] + (words){0};
            pair[0] = multiply_add((vec)input, (vec)left, pair[0]);
            pair[1] = multiply_add((vec)input, (vec)right, pair[1]);
        }
    }
}

INLINE size_t panel_words_of(const Linear *op, bool is_bf16) {
    return (size_t)op->padded_inputs * PANEL / (is_bf16 ? 2 : 1);
}

INLINE void finish_tile(int rows, int panels, const Linear *op, int first_row, int first_panel,
                        const vec *sums) {
    // Pass a copy. If the address of `sums` escaped, the compiler would not keep them in registers.
    vec finished[2 * TILE_ROWS];
    UNROLLED for (int i = 0; i < 2 * rows * panels; i++) finished[i] = sums[i];
    for (int panel = 0; panel < panels; panel++)
        finish_panel(op, first_row, rows, first_panel + panel, finished + 2 * rows * panel);
}

// The microkernel. With several rows it is compute-bound, so it prefetches the panel `upcoming`.
INLINE void multiply_tile(int rows, int panels, bool is_bf16, const LinearJob *job, int first_row,
                          int first_panel, const uint32_t *weights, const char *upcoming) {
    const Linear *op = job->op;
    size_t panel_words = panel_words_of(op, is_bf16);
    const uint32_t *x = job->staged + (size_t)first_row * job->row_words;
    int words_per_step = is_bf16 ? 2 : 1;
    size_t upcoming_step = is_bf16 || op->format == FLOAT32 ? 4 * PANEL : 2 * PANEL;

    vec sums[2 * TILE_ROWS];
    UNROLLED for (int i = 0; i < 2 * rows * panels; i++) sums[i] = (vec){0};
    for (int lines = job->row_words / LINE_WORDS; lines; lines--, x += rows * LINE_WORDS) {
        _Pragma("GCC unroll 1")
        for (int word = 0; word < LINE_WORDS; word += words_per_step, weights += PANEL) {
            for (int at = 0; rows > 1 && at < 4 * PANEL; at += 64)
                __builtin_prefetch(upcoming + at, 0, 2);
            if (rows > 1) upcoming += upcoming_step;
            add_products(rows, panels, is_bf16, false, x + word, weights, panel_words, sums);
            if (words_per_step == 2)
                add_products(rows, panels, is_bf16, true, x + word + 1, weights, panel_words, sums);
        }
    }
    finish_tile(rows, panels, op, first_row, first_panel, sums);
}

INLINE void multiply_panel(bool is_bf16, const LinearJob *job, int tile, int end_tile, int panel,
                           const uint32_t *weights, const void *upcoming) {
    for (; tile < end_tile; tile++) {
        int first_row = first_row_of(job, tile);
#define MULTIPLY(rows) multiply_tile(rows, 1, is_bf16, job, first_row, panel, weights, upcoming)
        WITH_CONSTANT_ROWS(first_row_of(job, tile + 1) - first_row, MULTIPLY)
    }
}

// Converts a bf16 panel to float32. This is exact, so results match the conversion in registers.
static void widen(const uint32_t *pairs, size_t count, uint32_t *out) {
    for (size_t line = 0; line < count; line += PANEL)
        for (int half = 0; half < PANEL; half += LANES) {
            words both = (words)load(pairs + line + half);
            store(out + 2 * line + half, (vec)(both << 16));
            store(out + 2 * line + PANEL + half, (vec)(both & 0xffff0000));
        }
}

INLINE void multiply_block(bool is_bf16, const LinearJob *job, int index) {
    const Linear *op = job->op;
    Block block = block_of(job, index);
    size_t panel_words = panel_words_of(op, is_bf16);
    const uint32_t *all = op->weight;
#define MULTIPLY_LONE(panels) \
    multiply_tile(1, panels, is_bf16, job, 0, block.panel, all + block.panel * panel_words, NULL)
    for (int panels; op->rows == 1 && block.panel < block.end_panel; block.panel += panels) {
        panels = panels_at_once(job, block.end_panel - block.panel);
        WITH_CONSTANT_ROWS(panels, MULTIPLY_LONE)
    }

    int tile = block.tile, end_tile = block.end_tile;
    bool widens = is_bf16 && op->rows >= WIDEN_FROM_ROWS;
    uint32_t *wide = widens ? scratch(FOR_TASK, 2 * panel_words * sizeof *wide) : NULL;
    for (int panel = block.panel; panel < block.end_panel; panel++) {
        const uint32_t *weights = all + panel * panel_words;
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

static void multiply_floats(const Linear *op) {
    Task multiply = op->format == BF16 ? bf16_task : float32_task;
    run_linear(op, op->padded_inputs, stage_floats_task, multiply);
}
