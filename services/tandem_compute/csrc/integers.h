// GEMM for int16 or int8 weights. One instruction does two or four multiplications in each lane.
//
// x is quantized on the fly, in groups of GROUP_INPUTS values. Each group is scaled to an L2 norm
// of at most 32767, and native/integers.py scales each group of weights to a norm of at most 65000.
// So by Cauchy-Schwarz a group's dot product fits in int32, and is exact. The groups are summed in
// float32. int8 weights are stored with 128 added, because VNNI needs them unsigned. With int8
// weights, the inputs may be int16 or int8.
//
// On CPUs with separate vector units for addition, Winograd's inner product halves the number of
// multiplications. For inputs a, b and weights u, v: a u + b v = (a + v)(b + u) - a b - u v. The
// term a b is computed once for each row, and u v once for each tile. The identity is exact in
// integers, so the result has the same bits as the plain sum.
#pragma once

#define GROUP_INPUTS 128
// int16 weights are at most 12287, so Winograd's sum of an input and a weight fits in int16.
#define LARGEST_INPUT 20479
// With fewer rows, computing u v costs more than Winograd's identity saves.
#define LEAST_WINOGRAD_ROWS 4
// Each packed group ends with two words: the accumulator's initial value, and the float scale.
#define GROUP_TRAILER_WORDS 2
// The smallest scale. It keeps 1 / scale finite, and makes underflow in the L2 norm harmless.
#define LEAST_SCALE 1e-20f

// The kinds of inner product, which parameters named `products` select. PAIR_BY_PAIR and WINOGRAD
// are int16 x int16, with one layout. BYTES_BY_PAIRS is uint8 x int16, and BYTES_BY_BYTES is uint8
// x int8 (weights x inputs).
enum { PAIR_BY_PAIR, WINOGRAD, BYTES_BY_PAIRS, BYTES_BY_BYTES };

INLINE bool has_byte_weights(int products) { return products >= BYTES_BY_PAIRS; }

// Every third row uses the plain sum. That balances the load between the adders and multipliers.
INLINE int products_in_row(int products, int row) {
    return products == WINOGRAD && row % 3 == 1 ? PAIR_BY_PAIR : products;
}

INLINE int products_of(const Linear *op) {
#ifdef HAS_VNNI
    if (op->format == INT8 && op->input_bits == 8) return BYTES_BY_BYTES;
    if (op->format == INT16 && op->rows >= LEAST_WINOGRAD_ROWS && has_spare_adders())
        return WINOGRAD;
#endif
    return op->format == INT8 ? BYTES_BY_PAIRS : PAIR_BY_PAIR;
}

// x is packed as [tile][group][row][word]. This returns the size of the last dimension.
INLINE int staged_group_words(int products) {
    return GROUP_INPUTS / (products == BYTES_BY_BYTES ? 4 : 2) + GROUP_TRAILER_WORDS;
}

// Quantizes `count` floats (a multiple of 8) to int16 values of at most `largest`. Returns the
// scale, which is not finite if any input is not.
INLINE float to_integers(const float *x, int count, int largest, void *restrict out) {
    int16_t __attribute__((may_alias)) *rounded = out;
    // Skip a limit that cannot bind: int8 values never exceed the norm limit, and a group within
    // the norm limit has no value over 32767.
    float by_length = largest > 127 ? length_of(x, count) / 32767 : 0;
    float by_peak = largest < 32767 ? largest_magnitude(x, count) / largest : 0;
    float scale = by_length > by_peak || isnan(by_length) ? by_length : by_peak;
    scale = scale < LEAST_SCALE ? LEAST_SCALE : scale;
    float inverse = 1 / scale;
    for (int i = 0; i < count; i++) rounded[i] = nearest_integer(x[i] * inverse);
    return scale;
}

// The extra term in a group's dot product that depends only on the inputs: 128 * sum(x) for uint8
// weights, or sum(a b) for Winograd. The accumulator starts at minus this value.
INLINE uint32_t surplus_of(int products, const int16_t *rounded) {
    uint32_t surplus = 0;
    if (has_byte_weights(products))
        for (int i = 0; i < GROUP_INPUTS; i++) surplus += 128 * rounded[i];
    if (products == WINOGRAD) {
        typedef uint64_t word_pairs __attribute__((vector_size(sizeof(words))));
        words sums[2] = {{0}};
        for (int i = 0; i < GROUP_INPUTS; i += 2 * LANES) {
            words some = (words)load(rounded + i);
            add_pair_products(some, (words)((word_pairs)some >> 32), (words){0}, sums);
        }
        for (int lane = 0; lane < LANES; lane++) surplus += sums[0][lane];
    }
    return surplus;
}

INLINE void stage_group(int products, const float *x, int bits, uint32_t *staged) {
    int16_t rounded[GROUP_INPUTS];
    float scale = to_integers(x, GROUP_INPUTS, bits == 8 ? 127 : LARGEST_INPUT, rounded);
    uint32_t start = -surplus_of(products, rounded);
    if (products == BYTES_BY_BYTES) {
        for (int i = 0; i < GROUP_INPUTS; i++) ((int8_t *)staged)[i] = rounded[i];
    } else {
        // Reorder as 0, 2, 1, 3: the kernel takes a weight word's even bytes, then its odd bytes.
        for (int i = 0; products == BYTES_BY_PAIRS && i < GROUP_INPUTS; i += 4) {
            int16_t second = rounded[i + 1];
            rounded[i + 1] = rounded[i + 2], rounded[i + 2] = second;
        }
        memcpy(staged, rounded, sizeof rounded);
    }
    uint32_t *trailer = staged + staged_group_words(products) - GROUP_TRAILER_WORDS;
    trailer[0] = start, memcpy(trailer + 1, &scale, sizeof scale);
}

static void stage_integers_task(const void *data, int index) {
    const LinearJob *job = data;
    const Linear *op = job->op;
    int products = products_of(op), stride = staged_group_words(products);
    int end_tile = min(job->tiles, (index + 1) * job->task_tiles);
    for (int tile = index * job->task_tiles; tile < end_tile; tile++) {
        int first_row = first_row_of(job, tile), rows = first_row_of(job, tile + 1) - first_row;
        for (int row = 0; row < rows; row++) {
            uint32_t *staged = job->staged + (size_t)first_row * job->row_words + row * stride;
            const float *x = op->x + (size_t)(first_row + row) * op->inputs;
            for (int left = op->inputs; left > 0; left -= GROUP_INPUTS, x += GROUP_INPUTS) {
                float padded[GROUP_INPUTS];
                for (int i = 0; left < GROUP_INPUTS && i < GROUP_INPUTS; i += LANES)
                    store(padded + i, load_some(x + i, left - i));
                stage_group(products_in_row(products, row), left < GROUP_INPUTS ? padded : x,
                            op->input_bits, staged);
                staged += rows * stride;
            }
        }
    }
}

// The inner step: sums += (each row's next inputs) * (one word of each output's weights).
INLINE void add_integer_products(int rows, int products, const uint32_t *x, size_t stride,
                                 const uint32_t *weights, words *sums) {
    words left = (words)load(weights), right = (words)load(weights + LANES);
    UNROLLED for (int odd = 0; odd <= (products == BYTES_BY_PAIRS); odd++) {
        if (products == BYTES_BY_PAIRS) {
            left = (words)load(weights) >> 8 * odd & 0x00ff00ff;
            right = (words)load(weights + LANES) >> 8 * odd & 0x00ff00ff;
        }
        UNROLLED for (int row = 0; row < rows; row++) {
            words inputs = x[row * stride + odd] + (words){0};
#ifdef HAS_VNNI
            if (products == BYTES_BY_BYTES) {
                add_byte_products(inputs, left, right, sums + 2 * row);
                continue;
            }
#endif
            add_pair_products(inputs, left, right, sums + 2 * row);
        }
    }
}

// The inner step with Winograd's identity, for two words. It accumulates u v in `surplus`, which
// the caller subtracts from the sums.
INLINE void add_winograd_products(int rows, const uint32_t *x, size_t stride,
                                  const uint32_t *weights, words *sums, words surplus[2]) {
#ifdef HAS_VNNI
    words u[2], v[2];
    UNROLLED for (int half = 0; half < 2; half++) {
        u[half] = (words)load(weights + half * LANES);
        v[half] = (words)load(weights + PANEL + half * LANES);
        surplus[half] = plus_pair_products(surplus[half], u[half], v[half]);
    }
    UNROLLED for (int i = 0; i < 2 * rows; i++) {
        words a = x[i / 2 * stride] + (words){0}, b = x[i / 2 * stride + 1] + (words){0};
        if (products_in_row(WINOGRAD, i / 2) == WINOGRAD)
            sums[i] = plus_pair_products(sums[i], add_pairs(a, v[i % 2]), add_pairs(b, u[i % 2]));
        else sums[i] = plus_pair_products(plus_pair_products(sums[i], a, u[i % 2]), b, v[i % 2]);
    }
#endif
}

INLINE size_t integer_panel_words(int products, const Linear *op) {
    return (size_t)op->padded_inputs / (has_byte_weights(products) ? 4 : 2) * PANEL;
}

// A tile's prefetch address, and the bytes by which it advances for each word of weights.
typedef struct {
    const char *next;
    size_t step;
} Ahead;

// While the tiles of two panels run, they prefetch the next two panels, each tile an equal part. A
// core reads two memory streams faster than one.
INLINE Ahead ahead_of(const LinearJob *job, int products, int panel, int tile, int tiles) {
    size_t bytes = 4 * integer_panel_words(products, job->op);
    const char *next_two = (const char *)job->op->weight + (panel / 2 + 1) * 2 * bytes;
    return (Ahead){next_two + (panel % 2 * tiles + tile) * bytes / (2 * tiles),
                   ceil_div(4 * PANEL, 2 * tiles)};
}

INLINE void multiply_integer_tile(int rows, int panels, int products, const LinearJob *job,
                                  int first_row, int first_panel, Ahead ahead) {
    const Linear *op = job->op;
    int stride = staged_group_words(products), word_inputs = has_byte_weights(products) ? 4 : 2;
    int words_at_once = products == BYTES_BY_PAIRS ? 1 : 2;  // Weight words for two words of x.
    size_t panel_words = integer_panel_words(products, op);
    const uint32_t *weights = (const uint32_t *)op->weight + first_panel * panel_words;
    const uint32_t *group = job->staged + (size_t)first_row * job->row_words;
    for (int panel = 0; panel < panels; panel++)
        prefetch_finish(op, first_row, rows, first_panel + panel);
    vec totals[2 * TILE_ROWS];
    UNROLLED for (int i = 0; i < 2 * rows * panels; i++) totals[i] = (vec){0};
    for (int left = op->padded_inputs; left > 0; left -= GROUP_INPUTS, group += rows * stride) {
        const uint32_t *x = group, *trailers = group + stride - GROUP_TRAILER_WORDS;
        words sums[2 * TILE_ROWS], surplus[2] = {{0}};
        UNROLLED for (int i = 0; i < 2 * rows * panels; i++)
            sums[i] = (products == PAIR_BY_PAIR ? 0 : trailers[i / 2 % rows * stride]) + (words){0};
        const uint32_t *end = weights + min(left, GROUP_INPUTS) / word_inputs * PANEL;
        _Pragma("GCC unroll 1")
        for (; weights < end; x += 2)
            UNROLLED for (int word = 0; word < words_at_once; word++, weights += PANEL) {
                if (rows > 1) {
                    __builtin_prefetch(ahead.next, 0, 2);
                    __builtin_prefetch(ahead.next + 4 * panel_words, 0, 2);
                    ahead.next += ahead.step;
                }
                if (products == WINOGRAD && !word)
                    add_winograd_products(rows, x, stride, weights, sums, surplus);
                UNROLLED for (int panel = 0; products != WINOGRAD && panel < panels; panel++)
                    add_integer_products(rows, products, x + word, stride,
                                         weights + panel * panel_words, sums + 2 * rows * panel);
            }
        UNROLLED for (int i = 0; i < 2 * rows * panels; i++) {
            vec scale = (vec)(trailers[i / 2 % rows * stride + 1] + (words){0});
            if (products_in_row(products, i / 2) == WINOGRAD) sums[i] -= surplus[i % 2];
            totals[i] = multiply_add(to_floats(sums[i]), scale, totals[i]);
        }
    }
    for (int panel = 0; panel < panels; panel++)
        finish_panel(op, first_row, rows, first_panel + panel, totals + 2 * rows * panel);
}

// Each tile shape gets its own function. If all are inlined in one, GCC spills accumulators.
typedef void (*IntegerTile)(const LinearJob *job, int first_row, int first_panel, Ahead ahead);
#define INTEGER_TILE(products, rows, panels)                                                      \
    static void tile_##products##_##rows##_##panels(const LinearJob *job, int first_row,          \
                                                    int first_panel, Ahead ahead) {               \
        if (rows * panels <= TILE_ROWS)                                                           \
            multiply_integer_tile(rows, panels, products, job, first_row, first_panel, ahead);    \
    }
#define NAME_OF_TILE(products, rows, panels) \
    [products][rows][panels] = tile_##products##_##rows##_##panels,
#define EACH_TALL_SHAPE(DO, products) \
    DO(products, 4, 1) DO(products, 5, 1) DO(products, 6, 1) DO(products, 7, 1) DO(products, 8, 1)
#define EACH_SHAPE(DO, products)                                                                  \
    DO(products, 1, 1) DO(products, 2, 1) DO(products, 3, 1) EACH_TALL_SHAPE(DO, products)        \
    DO(products, 1, 2) DO(products, 1, 3) DO(products, 1, 4) DO(products, 1, 5)                   \
    DO(products, 1, 6) DO(products, 1, 7) DO(products, 1, 8)
#ifdef HAS_VNNI
_Static_assert(LEAST_WINOGRAD_ROWS == 4 && TILE_ROWS == 8, "Evenly cut tiles must all be tall.");
#define EACH_TILE(DO)                                                                             \
    EACH_SHAPE(DO, PAIR_BY_PAIR) EACH_SHAPE(DO, BYTES_BY_PAIRS) EACH_SHAPE(DO, BYTES_BY_BYTES)    \
    EACH_TALL_SHAPE(DO, WINOGRAD)
#else
#define EACH_TILE(DO) EACH_SHAPE(DO, PAIR_BY_PAIR) EACH_SHAPE(DO, BYTES_BY_PAIRS)
#endif

EACH_TILE(INTEGER_TILE)
static const IntegerTile integer_tiles[][9][9] = {EACH_TILE(NAME_OF_TILE)};

static void integers_task(const void *data, int index) {
    const LinearJob *job = data;
    Block block = block_of(job, index);
    int products = products_of(job->op), tiles = block.end_tile - block.tile;
    for (int panel = block.panel, panels; panel < block.end_panel; panel += panels) {
        panels = panels_at_once(job, block.end_panel - panel);
#ifdef HAS_VNNI
        if (prefers_one_stream()) panels = 1;
#endif
        for (int tile = block.tile; tile < block.end_tile; tile++) {
            int first_row = first_row_of(job, tile), rows = first_row_of(job, tile + 1) - first_row;
            Ahead ahead = ahead_of(job, products, panel, tile - block.tile, tiles);
            integer_tiles[products][rows][panels](job, first_row, panel, ahead);
        }
    }
}

static void multiply_integers(const Linear *op) {
    int row_words = ceil_div(op->inputs, GROUP_INPUTS) * staged_group_words(products_of(op));
    run_linear(op, row_words, stage_integers_task, integers_task);
}
