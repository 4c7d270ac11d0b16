// Non-causal attention for vision towers: each query of a window attends to all its keys.
//
// Both Q K^T and P V run in int16 or int8, quantized as in integers.h. Each lane handles one query,
// so the softmax needs no reduction across lanes. The softmax is online, as in FlashAttention, over
// groups of GROUP_INPUTS keys. Without VNNI, int8 values are multiplied as int16, which gives the
// same sums.
#pragma once

// The numbers of keys and of dims are padded to a multiple of this. WINDOW_TILE_ROWS divides it.
#define WINDOW_PADDING 8
#define WINDOW_TILE_ROWS (TILE_ROWS / 4 * 4)
#define WINDOW_TASK_QUERIES 64
#define PATCHES_AHEAD 6
// Softmax weights are clamped to at least 2^-50: too small to change a sum, but not denormal.
#define LEAST_POWER -50
#define LOG2_E 1.44269504f

typedef struct {
    const float *queries, *keys, *values;  // [windows * patches, heads, head_dim]
    float *out;                            // It and the queries have query_patches in a window.
    // Strides are in floats, from one patch to the next. The output is contiguous.
    int32_t query_stride, key_stride, value_stride, windows, patches, heads, head_dim, bits;
    int32_t query_patches;
} Windows;

// One head's keys and values for up to GROUP_INPUTS patches.
typedef struct {
    uint32_t *keys, *values;  // [key][dims / 2] and [dim][GROUP_INPUTS / 2]. int8 fills half a row.
    uint32_t *key_starts;     // -128 * sum(key), which cancels the offset of uint8 queries.
    float *key_scales, *value_scales;
} KeyGroup;

typedef struct {
    const Windows *op;
    uint32_t *staged;
    int dims, groups, query_groups;
} WindowsJob;

INLINE size_t key_group_words(int dims) { return (dims + 2) * GROUP_INPUTS + dims; }

INLINE bool multiplies_bytes(const Windows *op) {
#ifdef HAS_VNNI
    return op->bits == 8;
#else
    return false;
#endif
}

// Quantizes a row and returns its scale. It stores int8 if VNNI multiplies bytes, or else int16.
INLINE float stage_row(const Windows *op, const float *x, int count, uint32_t *staged) {
    if (!multiplies_bytes(op)) return to_integers(x, count, op->bits == 8 ? 127 : 32767, staged);
    int16_t rounded[count];
    float scale = to_integers(x, count, 127, rounded);
    for (int i = 0; i < count; i++) ((int8_t *)staged)[i] = rounded[i];
    return scale;
}

// Here and below, `head` is window * heads + the head's index.
INLINE KeyGroup key_group(const WindowsJob *job, int head, int group) {
    size_t half = job->dims * GROUP_INPUTS / 2, index = (size_t)head * job->groups + group;
    uint32_t *keys = job->staged + index * key_group_words(job->dims);
    float *scales = (float *)(keys + 2 * half + GROUP_INPUTS);
    return (KeyGroup){keys, keys + half, keys + 2 * half, scales, scales + GROUP_INPUTS};
}

INLINE size_t head_at(const Windows *op, int head, int patch, int patches, int stride) {
    return ((size_t)(head / op->heads) * patches + patch) * stride +
           head % op->heads * op->head_dim;
}

// The stride between a head's patches is too large for the hardware prefetcher.
INLINE void prefetch_head(const Windows *op, const float *x, int stride, int head, int patch,
                          int patches) {
    if (patch >= patches) return;
    x += head_at(op, head, patch, patches, stride);
    for (int dim = 0; dim < op->head_dim; dim += 16) __builtin_prefetch(x + dim, 0, 2);
}

// Quantizes one head of one patch. A patch past the end of the window gives zeros.
INLINE float stage_head(const WindowsJob *job, const float *x, int stride, int head, int patch,
                        int patches, uint32_t *staged) {
    const Windows *op = job->op;
    if (patch < patches && op->head_dim == job->dims)
        return stage_row(op, x + head_at(op, head, patch, patches, stride), job->dims, staged);
    float padded[job->dims];
    memset(padded, 0, sizeof padded);
    if (patch < patches)
        memcpy(padded, x + head_at(op, head, patch, patches, stride), op->head_dim * sizeof *x);
    return stage_row(op, padded, job->dims, staged);
}

static void stage_keys_task(const void *data, int index) {
    const WindowsJob *job = data;
    const Windows *op = job->op;
    int head = index / job->groups, first = index % job->groups * GROUP_INPUTS;
    KeyGroup group = key_group(job, head, index % job->groups);
    // A buffer to transpose the values. Its padding avoids cache set conflicts.
    float(*by_dim)[GROUP_INPUTS + 16] = scratch(FOR_TASK, job->dims * sizeof *by_dim);
    if (!by_dim) return;
    memset(by_dim, 0, job->dims * sizeof *by_dim);
    for (int key = 0; key < GROUP_INPUTS; key++) {
        prefetch_head(op, op->keys, op->key_stride, head, first + key + PATCHES_AHEAD, op->patches);
        prefetch_head(op, op->values, op->value_stride, head, first + key + PATCHES_AHEAD,
                      op->patches);
        uint32_t *staged = group.keys + key * job->dims / 2, start = 0;
        group.key_scales[key] =
            stage_head(job, op->keys, op->key_stride, head, first + key, op->patches, staged);
        if (multiplies_bytes(op))
            for (int dim = 0; dim < job->dims; dim++) start -= 128 * ((int8_t *)staged)[dim];
        group.key_starts[key] = start;
        if (first + key >= op->patches) continue;
        const float *value =
            op->values + head_at(op, head, first + key, op->patches, op->value_stride);
        for (int dim = 0; dim < op->head_dim; dim++) by_dim[dim][key] = value[dim];
    }
    for (int dim = 0; dim < job->dims; dim++)
        group.value_scales[dim] =
            stage_row(op, by_dim[dim], GROUP_INPUTS, group.values + dim * GROUP_INPUTS / 2);
}

// The microkernel: a tile of keys times a panel of queries, or a tile of transposed values times a
// panel of softmax weights. Each result is multiplied by its row's scale.
INLINE void multiply_by_queries(int products, const uint32_t *x, int stride, const uint32_t *starts,
                                const float *scales, const uint32_t *panel, int count,
                                vec results[][2]) {
    words sums[2 * WINDOW_TILE_ROWS];
    UNROLLED for (int i = 0; i < 2 * WINDOW_TILE_ROWS; i++)
        sums[i] = (starts ? starts[i / 2] : 0) + (words){0};
    _Pragma("GCC unroll 2")
    for (int word = 0; word < count; word++)
        add_integer_products(WINDOW_TILE_ROWS, products, x + word, stride, panel + word * PANEL,
                             sums);
    UNROLLED for (int i = 0; i < 2 * WINDOW_TILE_ROWS; i++)
        results[i / 2][i % 2] = to_floats(sums[i]) * scales[i / 2];
}

// The online softmax state of LANES queries. score * scale is the exponent, in base 2.
typedef struct {
    vec scale, peak, total;
    vec of_earlier, of_latest;  // Factors for the accumulated results, and for the latest group's.
} Softmax;

// One online softmax step, for LANES queries (one half of a panel) and one group of keys. It
// quantizes the weights, and packs `per_word` of them in each word.
INLINE void soften_group(int bits, int per_word, Softmax *state, vec scores[][2], int half,
                         int keys, uint32_t *weights) {
    vec even = splat(-INFINITY), odd = even, sum = {0};
    for (int key = 0; key < keys; key += 2)
        even = larger(scores[key][half], even), odd = larger(scores[key + 1][half], odd);
    vec peak = larger(even, odd), scale = state->scale;
    vec floor = LEAST_POWER / scale;
    for (int key = 0; key < keys; key++)
        sum += scores[key][half] = power_of_two(larger(floor, scores[key][half] - peak), scale);

    // Weights are at most 1, so their L2 norm is at most sqrt(sum). uint8 needs no norm limit.
    vec levels;
    for (int lane = 0; lane < LANES; lane++) levels[lane] = 32767 / sqrtf(sum[lane]);
    if (bits == 8) levels = splat(255);
    for (int key = 0; key < keys; key += per_word) {
        words packed = {0};
        UNROLLED for (int i = 0; i < per_word; i++) {
            // Adding 2^23 rounds into the low bits. The shift or mask then drops the exponent.
            words rounded = (words)multiply_add(scores[key + i][half], levels, splat(0x1p23f));
            packed |= i ? rounded << 32 / per_word * i : rounded & 0xffff;
        }
        store(weights + key / per_word * PANEL + half * LANES, (vec)packed);
    }

    vec overall = larger(peak, state->peak);
    vec share = power_of_two(larger(floor, peak - overall), scale);
    state->of_earlier = power_of_two(larger(floor, state->peak - overall), scale);
    state->of_latest = share / levels;
    state->total = multiply_add(state->total, state->of_earlier, sum * share);
    state->peak = overall;
}

INLINE void attend_with_panel(int products, const WindowsJob *job, int head, int first_query) {
    const Windows *op = job->op;
    bool in_bytes = products == BYTES_BY_BYTES;
    int dims = job->dims, pairs = dims / 2, per_word = in_bytes ? 4 : 2, count = op->query_patches;
    _Alignas(64) uint32_t queries[pairs * PANEL], weights[GROUP_INPUTS / 2 * PANEL];
    vec scores[GROUP_INPUTS][2], results[dims][2];
    Softmax states[2] = {{.peak = splat(-INFINITY)}, {.peak = splat(-INFINITY)}};
    for (int query = 0; query < PANEL; query++) {
        uint32_t row[pairs];
        float scale =
            stage_head(job, op->queries, op->query_stride, head, first_query + query, count, row);
        states[query / LANES].scale[query % LANES] = scale * LOG2_E / sqrtf(op->head_dim);
        for (int word = 0; word < dims / per_word; word++)
            queries[word * PANEL + query] = row[word] ^ (in_bytes ? 0x80808080 : 0);
    }
    memset(results, 0, sizeof results);

    for (int index = 0; index < job->groups; index++) {
        KeyGroup group = key_group(job, head, index);
        int present = min(GROUP_INPUTS, op->patches - index * GROUP_INPUTS);
        int keys = ceil_div(present, WINDOW_PADDING) * WINDOW_PADDING;
        for (int query = first_query + index; query < first_query + PANEL; query += job->groups) {
            prefetch_head(op, op->queries, op->query_stride, head, query + PANEL, count);
            prefetch_head(op, op->out, op->heads * op->head_dim, head, query, count);
        }
        for (int key = 0; key < keys; key += WINDOW_TILE_ROWS)
            multiply_by_queries(products, group.keys + key * pairs, pairs,
                                in_bytes ? group.key_starts + key : NULL, group.key_scales + key,
                                queries, dims / per_word, scores + key);
        for (int key = present; key < keys; key++)
            scores[key][0] = scores[key][1] = splat(-INFINITY);
        for (int half = 0; half < 2; half++)
            soften_group(op->bits, per_word, states + half, scores, half, keys, weights);
        for (int dim = 0; dim < dims; dim += WINDOW_TILE_ROWS) {
            vec latest[WINDOW_TILE_ROWS][2];
            multiply_by_queries(products, group.values + dim * GROUP_INPUTS / 2, GROUP_INPUTS / 2,
                                NULL, group.value_scales + dim, weights, keys / per_word, latest);
            UNROLLED for (int i = 0; i < 2 * WINDOW_TILE_ROWS; i++) {
                vec *result = &results[dim + i / 2][i % 2];
                *result = multiply_add(latest[i / 2][i % 2], states[i % 2].of_latest,
                                       *result * states[i % 2].of_earlier);
            }
        }
    }
    for (int i = 0; i < 2 * dims; i++) results[i / 2][i % 2] /= states[i % 2].total;
    for (int query = 0; query < min(PANEL, count - first_query); query++) {
        float *out =
            op->out + head_at(op, head, first_query + query, count, op->heads * op->head_dim);
        for (int dim = 0; dim < op->head_dim; dim++)
            out[dim] = results[dim][query / LANES][query % LANES];
    }
}

// These are not inlined, because GCC spills accumulators if both are in one function.
static __attribute__((noinline)) void attend_in_pairs(const WindowsJob *job, int head, int query) {
    attend_with_panel(PAIR_BY_PAIR, job, head, query);
}

static __attribute__((noinline)) void attend_in_bytes(const WindowsJob *job, int head, int query) {
    attend_with_panel(BYTES_BY_BYTES, job, head, query);
}

static void windows_task(const void *data, int index) {
    const WindowsJob *job = data;
    int head = index / job->query_groups, first = index % job->query_groups * WINDOW_TASK_QUERIES;
    int end = min(job->op->query_patches, first + WINDOW_TASK_QUERIES);
    for (int query = first; query < end; query += PANEL)
        (multiplies_bytes(job->op) ? attend_in_bytes : attend_in_pairs)(job, head, query);
}

EXPORT void tandem_attend_in_windows(const void *arguments, const Batch *batch) {
    const Windows *op = arguments;
    WindowsJob job = {.op = op, .dims = ceil_div(op->head_dim, WINDOW_PADDING) * WINDOW_PADDING,
                      .groups = ceil_div(op->patches, GROUP_INPUTS),
                      .query_groups = ceil_div(op->query_patches, WINDOW_TASK_QUERIES)};
    int heads = op->windows * op->heads;
    job.staged = scratch(FOR_JOB, (size_t)heads * job.groups * key_group_words(job.dims) * 4);
    if (!job.staged) return;
    run_tasks(stage_keys_task, &job, heads * job.groups);
    run_tasks(windows_task, &job, heads * job.query_groups);
}
