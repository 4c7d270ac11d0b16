// GEMM for AWQ's 4-bit weights. They stay packed in memory, and are unpacked in registers.
//
// Each group of x is quantized to int16, which is more precise than the float16 that AWQ models
// usually run in. A group's dot product is then exact, and takes half the instructions of float32.
// For each group, a panel holds the 4-bit codes as [input / 8][output] words. One word for each
// output follows: a float32 scale, with the zero point in its four lowest bits.
#pragma once

#define PACKED_PREFETCH_BYTES 2048

// Packs each group of x as int16 values, then their sum (for the zero point), then their scale.
static void stage_groups_task(const void *data, int index) {
    const LinearJob *job = data;
    const Linear *op = job->op;
    int size = op->group_size, first_row = first_row_of(job, index * job->task_tiles);
    int end_row = first_row_of(job, min(job->tiles, (index + 1) * job->task_tiles));
    uint32_t *staged = job->staged + (size_t)first_row * job->row_words;
    const float *x = op->x + (size_t)first_row * op->inputs;
    for (; x < op->x + (size_t)end_row * op->inputs; x += size) {
        // The clamp keeps 1 / scale finite. NaN and infinity reach the result through the scale.
        float peak = largest_magnitude(x, size), scale = (peak < 1e-30f ? 1e-30f : peak) / 32767;
        float inverse = 1 / scale;
        int16_t rounded[size];
        int32_t sum = 0;
        for (int i = 0; i < size; i++) sum += rounded[i] = nearest_integer(x[i] * inverse);
        memcpy(staged, rounded, sizeof rounded);
        staged += size / 2;
        memcpy(staged, &sum, sizeof sum), memcpy(staged + 1, &scale, sizeof scale);
        staged += GROUP_TRAILER_WORDS;
    }
}

INLINE size_t packed_panel_words(const Linear *op) {
    return (size_t)(op->inputs / 8 + op->inputs / op->group_size) * PANEL;
}

INLINE void multiply_packed_tile(int rows, const LinearJob *job, int first_row, int panel) {
    const Linear *op = job->op;
    size_t row_words = job->row_words;
    const uint32_t *weights = (const uint32_t *)op->weight + panel * packed_panel_words(op);
    const uint32_t *x = job->staged + first_row * row_words, *end = x + row_words;
    vec totals[2 * TILE_ROWS];
    for (int i = 0; i < 2 * rows; i++) totals[i] = (vec){0};
    for (; x < end; x += GROUP_TRAILER_WORDS, weights += PANEL) {
        words sums[2 * TILE_ROWS];
        UNROLLED for (int i = 0; i < 2 * rows; i++) sums[i] = (words){0};
        for (int lines = op->group_size / 8; lines; lines--, x += 4, weights += PANEL) {
            for (int at = 0; at < 4 * PANEL; at += 64)
                __builtin_prefetch((const char *)weights + PACKED_PREFETCH_BYTES + at);
            // Each shift and mask extracts the codes of two adjacent inputs, as a pair of int16.
            UNROLLED for (int pair = 0; pair < 4; pair++) {
                words left = (words)load(weights) >> 4 * pair & 0x000f000f;
                words right = (words)load(weights + LANES) >> 4 * pair & 0x000f000f;
                UNROLLED for (int row = 0; row < rows; row++) {
                    words inputs = x[row * row_words + pair] + (words){0};
                    add_pair_products(inputs, left, right, sums + 2 * row);
                }
            }
        }
        UNROLLED for (int i = 0; i < 2 * rows; i++) {
            const uint32_t *trailer = x + i / 2 * row_words;
            words both = (words)load(weights + i % 2 * LANES);
            vec exact = to_floats(sums[i] - (both & 15) * trailer[0]);
            vec scale = (vec)(both & ~15u) * (vec)(trailer[1] + (words){0});
            totals[i] = multiply_add(exact, scale, totals[i]);
        }
    }
    finish_panel(op, first_row, rows, panel, totals);
}

static void packed_task(const void *data, int index) {
    const LinearJob *job = data;
    Block block = block_of(job, index);
    for (int panel = block.panel; panel < block.end_panel; panel++)
        for (int tile = block.tile; tile < block.end_tile; tile++) {
            int first_row = first_row_of(job, tile);
#define MULTIPLY_PACKED(rows) multiply_packed_tile(rows, job, first_row, panel)
            WITH_CONSTANT_ROWS(first_row_of(job, tile + 1) - first_row, MULTIPLY_PACKED)
        }
}

static void multiply_packed(const Linear *op) {
    int row_words = op->inputs / 2 + op->inputs / op->group_size * GROUP_TRAILER_WORDS;
    run_linear(op, row_words, stage_groups_task, packed_task);
}
