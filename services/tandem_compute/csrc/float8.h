// GEMM for FP8 (e4m3) weights. They stay in 8 bits in memory, and are converted in registers.
//
// Each weight becomes the float32 code * scale, and is then summed as floats.h sums it. So the
// result has the same bits as with the dequantized weights. For each group of inputs, a panel holds
// one float32 scale for each output, and then the codes as [input][output] bytes.
//
// `load_float8` shifts the codes into float16 values, which makes them 256 times too small. The
// scales make up for that.
#pragma once

#define FLOAT8_PREFETCH_BYTES 2048

INLINE size_t float8_panel_bytes(const Linear *op) {
    return (size_t)op->padded_inputs / op->group_size * (op->group_size + sizeof(float)) * PANEL;
}

// The weights of one input, for all outputs of a panel.
INLINE void dequantize(const uint8_t *codes, const uint8_t *scales, vec weights[2]) {
    load_float8(codes, weights);
    weights[0] *= load(scales), weights[1] *= load(scales + sizeof(vec));
}

INLINE void multiply_float8_tile(int rows, int panels, const LinearJob *job, int first_row,
                                 int first_panel) {
    const Linear *op = job->op;
    size_t panel_bytes = float8_panel_bytes(op);
    const uint8_t *codes = (const uint8_t *)op->weight + first_panel * panel_bytes;
    const uint32_t *x = job->staged + (size_t)first_row * job->row_words;

    vec sums[2 * TILE_ROWS];
    UNROLLED for (int i = 0; i < 2 * rows * panels; i++) sums[i] = (vec){0};
    for (int groups = op->padded_inputs / op->group_size; groups; groups--) {
        const uint8_t *scales = codes;
        codes += PANEL * sizeof(float);
        for (int lines = op->group_size / LINE_WORDS; lines; lines--, x += rows * LINE_WORDS) {
            _Pragma("GCC unroll 1")
            for (int word = 0; word < LINE_WORDS; word++, codes += PANEL) {
                UNROLLED for (int panel = 0; panel < panels; panel++) {
                    vec weights[2];
                    __builtin_prefetch(codes + panel * panel_bytes + FLOAT8_PREFETCH_BYTES);
                    dequantize(codes + panel * panel_bytes, scales + panel * panel_bytes, weights);
                    add_products(rows, 1, false, false, x + word, (const uint32_t *)weights, 0,
                                 sums + 2 * rows * panel);
                }
            }
        }
    }
    finish_tile(rows, panels, op, first_row, first_panel, sums);
}

static void widen_float8(const Linear *op, const uint8_t *codes, vec *out) {
    for (int groups = op->padded_inputs / op->group_size; groups; groups--) {
        const uint8_t *scales = codes;
        codes += PANEL * sizeof(float);
        for (int input = 0; input < op->group_size; input++, codes += PANEL, out += 2)
            dequantize(codes, scales, out);
    }
}

static void float8_task(const void *data, int index) {
    const LinearJob *job = data;
    const Linear *op = job->op;
    Block block = block_of(job, index);
#define MULTIPLY_LONE_FLOAT8(panels) multiply_float8_tile(1, panels, job, 0, block.panel)
    for (int panels; op->rows == 1 && block.panel < block.end_panel; block.panel += panels) {
        panels = panels_at_once(job, block.end_panel - block.panel);
        WITH_CONSTANT_ROWS(panels, MULTIPLY_LONE_FLOAT8)
    }

    size_t panel_bytes = float8_panel_bytes(op), wide_bytes = 4 * panel_words_of(op, false);
    void *wide = op->rows >= WIDEN_FROM_ROWS ? scratch(FOR_TASK, wide_bytes) : NULL;
    for (int panel = block.panel; panel < block.end_panel; panel++) {
        if (wide) {
            const uint8_t *codes = (const uint8_t *)op->weight + panel * panel_bytes;
            widen_float8(op, codes, wide);
            const uint8_t *upcoming = codes + panel_bytes;
            multiply_panel(false, job, block.tile, block.end_tile, panel, wide, upcoming);
            continue;
        }
        for (int tile = block.tile; tile < block.end_tile; tile++) {
            int first_row = first_row_of(job, tile);
#define MULTIPLY_FLOAT8(rows) multiply_float8_tile(rows, 1, job, first_row, panel)
            WITH_CONSTANT_ROWS(first_row_of(job, tile + 1) - first_row, MULTIPLY_FLOAT8)
        }
    }
}

static void multiply_float8(const Linear *op) {
    run_linear(op, op->padded_inputs, stage_floats_task, float8_task);
}
