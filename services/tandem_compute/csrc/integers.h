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
//
// INT12 holds the same weights as INT16 in a quarter less memory, which a decode step reads in a
// quarter less time. A weight that was bf16 has 8 significant bits, so it is a byte times a signed
// power of two, which has a code of 4 bits. Eight weights take three words: a word of codes, and
// two of bytes. A panel's first tile unpacks the weights, and keeps them for the other tiles.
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
// With one row, each panel is a memory stream, and is prefetched this far ahead.
#define ONE_ROW_WORDS_AHEAD 256

// The kinds of inner product, which parameters named `products` select. PAIR_BY_PAIR and WINOGRAD
// are int16 x int16, with one layout. BYTES_BY_PAIRS is uint8 x int16, and BYTES_BY_BYTES is uint8
// x int8 (weights x inputs). UNPACKING is PAIR_BY_PAIR with INT12 weights.
enum { PAIR_BY_PAIR, WINOGRAD, UNPACKING, BYTES_BY_PAIRS, BYTES_BY_BYTES };

INLINE bool has_byte_weights(int products) { return products >= BYTES_BY_PAIRS; }

// Every third row uses the plain sum. That balances the load between the adders and multipliers.
INLINE int products_in_row(int products, int row) {
    return products == WINOGRAD && row % 3 == 1 ? PAIR_BY_PAIR : products;
}

INLINE int products_of(const Linear *op) {
#ifdef HAS_VNNI
    if (op->format == INT8 && op->input_bits == 8) return BYTES_BY_BYTES;
    if (op->format != INT8 && op->rows >= LEAST_WINOGRAD_ROWS && has_spare_adders())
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

// Unpacks word `word` of four, for LANES outputs.
INLINE words unpack(const uint32_t *packed, int word) {
    static const int8_t powers[16] = {1, 2, 4, 8, 16, 32, 64, 0, -1, -2, -4, -8, -16, -32, -64};
    words table;
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        uint32_t four;
        memcpy(&four, powers + lane % 4 * 4, sizeof four);
        table[lane] = four;
    }
    words codes = (words)load(packed) >> word / 2 * 4 & 0x0f0f0f0f;
    words bytes = (words)load(packed + (1 + word / 2) * PANEL) & 0x00ff00ffu << word % 2 * 8;
    return byte_pair_products(bytes, look_up_bytes(table, codes));
}

// The inner step for INT12, for four words. With several rows, it also writes them to `unpacked`.
INLINE void add_unpacked_products(int rows, const uint32_t *x, size_t stride,
                                  const uint32_t *restrict packed, uint32_t *restrict unpacked,
                                  words *sums) {
    UNROLLED for (int word = 0; word < 4; word++) {
        words left = unpack(packed, word), right = unpack(packed + LANES, word);
        if (rows > 1) {
            store(unpacked + word * PANEL, (vec)left);
            store(unpacked + word * PANEL + LANES, (vec)right);
        }
        UNROLLED for (int row = 0; row < rows; row++)
            add_pair_products(x[row * stride + word] + (words){0}, left, right, sums + 2 * row);
    }
}

// The words of a panel's weights for `inputs` inputs, which is a multiple of 8.
INLINE size_t weight_words(int format, unsigned inputs) {
    return (size_t)inputs / 8 * (format == INT8 ? 2 : format == INT12 ? 3 : 4) * PANEL;
}

// The inputs that one inner step takes.
INLINE int inputs_in_step(int products) {
    return products == UNPACKING || products == BYTES_BY_BYTES ? 8 : 4;
}

// A core reads several memory streams faster than one. An unpacking tile is often the only tile,
// and then memory limits it.
INLINE int streams_in_panel(int products) { return products == UNPACKING ? 3 : 1; }

// A tile's prefetch address, and distances in bytes: to the next step, stream and panel.
typedef struct {
    const char *next;
    size_t step, stream, panel;
} Ahead;

// While the tiles of two panels run, they prefetch the next two panels, each tile an equal part.
INLINE Ahead ahead_of(const Linear *op, int products, int panel, int tile, int tiles) {
    size_t bytes = 4 * weight_words(op->format, op->padded_inputs);
    const char *next_two = (const char *)op->weight + (panel / 2 + 1) * 2 * bytes;
    int parts = 2 * tiles * streams_in_panel(products);
    int step_bytes = 4 * weight_words(op->format, 8) * inputs_in_step(products) / 8;
    return (Ahead){next_two + (panel % 2 * tiles + tile) * bytes / (2 * tiles),
                   ceil_div(step_bytes, parts), bytes / parts, bytes};
}

// Where a tile reads its weights, and what it prefetches meanwhile.
typedef struct {
    const uint32_t *weights;
    uint32_t *unpacked;  // For UNPACKING. It advances by `unpacked_step` in each inner step.
    size_t unpacked_step;
    Ahead ahead;
} Source;

INLINE void multiply_integer_tile(int rows, int panels, int products, const LinearJob *job,
                                  int first_row, int first_panel, Source source) {
    const Linear *op = job->op;
    int stride = staged_group_words(products);
    int format = products == UNPACKING ? INT12 : has_byte_weights(products) ? INT8 : INT16;
    int words_at_once = weight_words(format, 8) / PANEL * inputs_in_step(products) / 8;
    int streams = rows > 1 ? streams_in_panel(products) : 0;
    size_t panel_words = weight_words(format, op->padded_inputs);
    const uint32_t *weights = source.weights;
    const uint32_t *group = job->staged + (size_t)first_row * job->row_words;
    for (int panel = 0; panel < panels; panel++)
        prefetch_finish(op, first_row, rows, first_panel + panel);
    vec totals[2 * TILE_ROWS];
    UNROLLED for (int i = 0; i < 2 * rows * panels; i++) totals[i] = (vec){0};
    for (int left = op->padded_inputs; left > 0; left -= GROUP_INPUTS, group += rows * stride) {
        const uint32_t *x = group, *trailers = group + stride - GROUP_TRAILER_WORDS;
        bool has_surplus = products != PAIR_BY_PAIR && products != UNPACKING;
        words sums[2 * TILE_ROWS], surplus[2] = {{0}};
        UNROLLED for (int i = 0; i < 2 * rows * panels; i++)
            sums[i] = (has_surplus ? trailers[i / 2 % rows * stride] : 0) + (words){0};
        const uint32_t *end = weights + weight_words(format, min(left, GROUP_INPUTS));
        _Pragma("GCC unroll 1")
        for (; weights < end; x += products == UNPACKING ? 4 : 2) {
            UNROLLED for (int stream = 0; stream < streams; stream++) {
                const char *next = source.ahead.next + stream * source.ahead.stream;
                __builtin_prefetch(next, 0, 2), __builtin_prefetch(next + source.ahead.panel, 0, 2);
            }
            source.ahead.next += source.ahead.step;
            UNROLLED for (int panel = 0; panel < panels; panel++) {
                const uint32_t *own = weights + panel * panel_words;
                words *own_sums = sums + 2 * rows * panel;
                UNROLLED for (int at = 0; at < words_at_once * PANEL; at += 16)
                    if (rows == 1) __builtin_prefetch(own + at + ONE_ROW_WORDS_AHEAD);
                if (products == WINOGRAD)
                    add_winograd_products(rows, x, stride, own, own_sums, surplus);
                else if (products == UNPACKING)
                    add_unpacked_products(rows, x, stride, own, source.unpacked, own_sums);
                else UNROLLED for (int word = 0; word < words_at_once; word++)
                    add_integer_products(rows, products, x + word, stride, own + word * PANEL,
                                         own_sums);
            }
            weights += words_at_once * PANEL;
            if (products == UNPACKING) source.unpacked += source.unpacked_step;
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
typedef void (*IntegerTile)(const LinearJob *job, int first_row, int first_panel, Source source);
#define INTEGER_TILE(products, rows, panels)                                                      \
    static void tile_##products##_##rows##_##panels(const LinearJob *job, int first_row,          \
                                                    int first_panel, Source source) {             \
        if (rows * panels <= TILE_ROWS)                                                           \
            multiply_integer_tile(rows, panels, products, job, first_row, first_panel, source);   \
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
    EACH_SHAPE(DO, UNPACKING) EACH_TALL_SHAPE(DO, WINOGRAD)
#else
#define EACH_TILE(DO) \
    EACH_SHAPE(DO, PAIR_BY_PAIR) EACH_SHAPE(DO, BYTES_BY_PAIRS) EACH_SHAPE(DO, UNPACKING)
#endif

EACH_TILE(INTEGER_TILE)
static const IntegerTile integer_tiles[][9][9] = {EACH_TILE(NAME_OF_TILE)};

static void integers_task(const void *data, int index) {
    const LinearJob *job = data;
    const Linear *op = job->op;
    Block block = block_of(job, index);
    int tiles = block.end_tile - block.tile;
    size_t panel_words = weight_words(op->format, op->padded_inputs);
    // If no other tile needs the unpacked weights, they overwrite each other and so stay in L1.
    Source source = {.unpacked_step = tiles > 1 ? 4 * PANEL : 0};
    if (op->format == INT12) {
        source.unpacked = scratch(FOR_TASK, 4 * weight_words(INT16, op->padded_inputs));
        if (!source.unpacked) return;
    }
    for (int panel = block.panel, panels; panel < block.end_panel; panel += panels) {
        panels = panels_at_once(job, block.end_panel - panel);
#ifdef HAS_VNNI
        if (prefers_one_stream()) panels = 1;
#endif
        for (int tile = block.tile; tile < block.end_tile; tile++) {
            int first_row = first_row_of(job, tile), rows = first_row_of(job, tile + 1) - first_row;
            int products = products_of(op);
            source.weights = (const uint32_t *)op->weight + panel * panel_words;
            if (op->format == INT12 && tile == block.tile) products = UNPACKING;
            else if (op->format == INT12) source.weights = source.unpacked;
            source.ahead = ahead_of(op, products, panel, tile - block.tile, tiles);
            integer_tiles[products][rows][panels](job, first_row, panel, source);
        }
    }
}

static void multiply_integers(const Linear *op) {
    int row_words = ceil_div(op->inputs, GROUP_INPUTS) * staged_group_words(products_of(op));
    run_linear(op, row_words, stage_integers_task, integers_task);
}
