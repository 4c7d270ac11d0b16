// Paged attention, for both decode and prefill.
//
// Keys are [block][kv head][dim][token], and values are [block][kv head][token][dim]. With these
// layouts each lane accumulates one output: a score in the order of the dims, and a result in the
// order of the tokens. Masked tokens get a weight of exactly 0, so chunking changes no sum.
#pragma once

// The number of queries that share one pass over the keys and values.
#define TASK_QUERIES (8 * TILE_ROWS)
#define BLOCKS_AHEAD 4

typedef struct {
    void *keys, *values;
    float *scales;  // With INT8: [block][kv head][key or value][token]
    int32_t kv_heads, head_dim, format;
} Cache;

typedef struct {
    const float *queries;  // [rows, heads, head_dim], already scaled
    float *out;
    Cache cache;
    int32_t rows, heads;
} Attention;

typedef struct {
    const Attention *op;
    const Batch *batch;
    int task_rows;
} AttentionJob;

// The queries of one sequence that attend to one KV head.
typedef struct {
    const Cache *cache;
    // next_table is the next row's block table, for prefetching.
    const int32_t *table, *next_table;
    int kv_head, tokens, next_tokens, score_stride;
    float *queries, *scores, *results;
} Group;

INLINE size_t head_offset(const Cache *cache, int block, int kv_head) {
    return ((size_t)block * cache->kv_heads + kv_head) * cache->head_dim * BLOCK_TOKENS;
}

INLINE float *key_scales(const Cache *cache, int block, int kv_head) {
    return cache->scales + ((size_t)block * cache->kv_heads + kv_head) * 2 * BLOCK_TOKENS;
}

INLINE size_t element_bytes(int format) { return format == INT8 ? 1 : format == BF16 ? 2 : 4; }

INLINE vec load_cached(int format, const void *cached, size_t at) {
    if (format == INT8) return load_int8((const int8_t *)cached + at);
    if (format == BF16) return load_bf16((const uint16_t *)cached + at);
    return load((const float *)cached + at);
}

// The microkernel of both Q K^T and P V. For each i below `depth`, it adds a[row][i] times the two
// vectors at cached[left + i * stride] and cached[right + i * stride] to sums[row].
INLINE void accumulate(int rows, int format, vec sums[][2], const float *a, size_t a_stride,
                       const void *cached, size_t left, size_t right, size_t stride, int depth,
                       ptrdiff_t left_ahead, ptrdiff_t right_ahead) {
    size_t size = element_bytes(format);
    for (int i = 0; i < depth; i++, left += stride, right += stride) {
        __builtin_prefetch((const char *)cached + left * size + left_ahead);
        // With fewer lanes, both vectors are in the cache line that was just prefetched.
        if (LANES == 16) __builtin_prefetch((const char *)cached + right * size + right_ahead);
        vec first = load_cached(format, cached, left);
        vec second = load_cached(format, cached, right);
        UNROLLED for (int row = 0; row < rows; row++) {
            vec factor = splat(a[row * a_stride + i]);
            sums[row][0] = multiply_add(factor, first, sums[row][0]);
            sums[row][1] = multiply_add(factor, second, sums[row][1]);
        }
    }
}

INLINE size_t block_offset(const Group *group, unsigned token) {
    return head_offset(group->cache, group->table[token / BLOCK_TOKENS], group->kv_head);
}

INLINE size_t key_offset(const Group *group, unsigned token) {
    return block_offset(group, token) + token % BLOCK_TOKENS;
}

// Returns the prefetch distance in bytes, from a token's block to a block that is read later.
// Blocks are scattered in memory, so the hardware prefetcher cannot predict them. `accumulate`
// prefetches one line at a time, which is faster than a whole block at once. The order of reading
// is this row's keys, its values, and then the next row's keys.
INLINE ptrdiff_t to_upcoming(int format, const Group *group, const void *cached, int token) {
    const Cache *cache = group->cache;
    int blocks = ceil_div(group->tokens, BLOCK_TOKENS);
    int later = token / BLOCK_TOKENS + min(BLOCKS_AHEAD, blocks), block;
    const void *upcoming = cached;
    if (later < blocks) {
        block = group->table[later];
    } else if (cached == cache->keys) {
        upcoming = cache->values, block = group->table[later - blocks];
    } else {
        int last = (group->next_tokens - 1) / BLOCK_TOKENS;
        upcoming = cache->keys, block = group->next_table[min(later - blocks, last)];
    }
    size_t elements = head_offset(cache, block, group->kv_head) - block_offset(group, token);
    return (uintptr_t)upcoming - (uintptr_t)cached + elements * element_bytes(format);
}

INLINE void score_tile(int rows, int format, const Group *group, int query, int token) {
    int dims = group->cache->head_dim;
    // There may be no block after the last token. Those scores are masked, so read any valid keys.
    int second_token = token + LANES < group->tokens ? token + LANES : token;
    vec sums[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = (vec){0};
    const void *keys = group->cache->keys;
    accumulate(rows, format, sums, group->queries + query * dims, dims, keys,
               key_offset(group, token), key_offset(group, second_token), BLOCK_TOKENS, dims,
               to_upcoming(format, group, keys, token),
               to_upcoming(format, group, keys, second_token));
    UNROLLED for (int row = 0; row < rows; row++) {
        float *scores = group->scores + (size_t)(query + row) * group->score_stride + token;
        store(scores, sums[row][0]), store(scores + LANES, sums[row][1]);
    }
}

// For an int8 cache: multiplies scores by the keys' scales, or weights by the values' scales.
static void rescale(const Group *group, float *scores, bool by_values) {
    for (int token = 0; token < group->tokens; token += LANES) {
        const float *scales =
            key_scales(group->cache, group->table[token / BLOCK_TOKENS], group->kv_head);
        vec scale = load(scales + by_values * BLOCK_TOKENS + token % BLOCK_TOKENS);
        store(scores + token, load(scores + token) * scale);
    }
}

// A masked softmax in place, without the division. Returns the sum, which the caller divides by.
static float soften(float *scores, int visible, int tokens) {
    for (int token = visible; token < ceil_div(tokens, LANES) * LANES; token++)
        scores[token] = -INFINITY;
    vec peaks = splat(-INFINITY), sums = {0};
    for (int token = 0; token < visible; token += LANES)
        peaks = larger(load(scores + token), peaks);
    float peak = peaks[0];
    for (int lane = 1; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    for (int token = 0; token < tokens; token += LANES) {
        vec weight = exponential(load(scores + token) - peak);
        store(scores + token, weight);
        sums += weight;
    }
    return sum_lanes(sums);
}

// P V for tokens [token, end): accumulates two vectors of each row's result, starting at `dim`.
INLINE void mix_tile(int rows, int format, const Group *group, int query, int dim, int token,
                     int end) {
    int dims = group->cache->head_dim, second = dim + LANES < dims ? LANES : 0;
    float *results = group->results + query * dims + dim;
    const float *weights = group->scores + (size_t)query * group->score_stride;
    vec sums[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) {
        sums[row][0] = load(results + row * dims);
        sums[row][1] = load(results + row * dims + second);
    }
    for (; token < end; token += BLOCK_TOKENS) {
        size_t at = block_offset(group, token) + dim;
        ptrdiff_t ahead = to_upcoming(format, group, group->cache->values, token);
        accumulate(rows, format, sums, weights + token, group->score_stride, group->cache->values,
                   at, at + second, dims, min(BLOCK_TOKENS, end - token), ahead, ahead);
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        store(results + row * dims, sums[row][0]);
        store(results + row * dims + second, sums[row][1]);
    }
}

INLINE void attend_rows(int format, const AttentionJob *job, int kv_head, int first_row,
                        int end_row) {
    const Attention *op = job->op;
    const Batch *batch = job->batch;
    int dims = op->cache.head_dim, sharing = op->heads / op->cache.kv_heads;
    int queries = (end_row - first_row) * sharing, tokens = batch->visible[end_row - 1];
    int next_row = end_row % op->rows;
    Group group = {.cache = &op->cache, .kv_head = kv_head, .tokens = tokens,
                   .table = batch->tables + batch->table_starts[first_row],
                   .next_table = batch->tables + batch->table_starts[next_row],
                   .next_tokens = batch->visible[next_row],
                   // A stride of an odd number of cache lines avoids cache set conflicts.
                   .score_stride = ceil_div(tokens, 32) * 32 + 16};
    size_t floats = (size_t)queries * (2 * dims + group.score_stride + 1);
    group.queries = scratch(FOR_TASK, floats * sizeof(float));
    if (!group.queries) return;
    group.results = group.queries + queries * dims;
    group.scores = group.results + queries * dims;
    float *totals = group.scores + (size_t)queries * group.score_stride;

    size_t first_head = ((size_t)first_row * op->heads + kv_head * sharing) * dims;
    for (int row = 0; row < end_row - first_row; row++)
        memcpy(group.queries + row * sharing * dims,
               op->queries + first_head + (size_t)row * op->heads * dims,
               sharing * dims * sizeof(float));
    memset(group.results, 0, queries * dims * sizeof(float));

    for (int token = 0; token < tokens; token += 2 * LANES) {
        for (int query = 0; query < queries; query += TILE_ROWS) {
#define SCORE(rows) score_tile(rows, format, &group, query, token)
            WITH_CONSTANT_ROWS(min(TILE_ROWS, queries - query), SCORE)
        }
    }
    for (int query = 0; query < queries; query++) {
        float *scores = group.scores + (size_t)query * group.score_stride;
        if (format == INT8) rescale(&group, scores, false);
        totals[query] = soften(scores, batch->visible[first_row + query / sharing], tokens);
        if (format == INT8) rescale(&group, scores, true);
    }
    // Take four blocks of values at a time, so that they stay in L1 for all queries and dims.
    for (int token = 0; token < tokens; token += 4 * BLOCK_TOKENS) {
        int end = min(tokens, token + 4 * BLOCK_TOKENS);
        for (int query = 0; query < queries; query += TILE_ROWS)
            for (int dim = 0; dim < dims; dim += 2 * LANES) {
#define MIX(rows) mix_tile(rows, format, &group, query, dim, token, end)
                WITH_CONSTANT_ROWS(min(TILE_ROWS, queries - query), MIX)
            }
    }
    for (int query = 0; query < queries; query++) {
        size_t head = (size_t)(query / sharing) * op->heads + query % sharing;
        float *out = op->out + first_head + head * dims;
        for (int dim = 0; dim < dims; dim += LANES)
            store(out + dim, load(group.results + query * dims + dim) / totals[query]);
    }
}

static void attention_task(const void *data, int index) {
    const AttentionJob *job = data;
    const int32_t *sequence_of = job->batch->table_starts;
    // Adjacent tasks use the same KV head, so its keys and values stay in L2.
    int row_groups = ceil_div(job->op->rows, job->task_rows), kv_head = index / row_groups;
    int row = index % row_groups * job->task_rows, end = min(job->op->rows, row + job->task_rows);
    for (int next; row < end; row = next) {
        for (next = row + 1; next < end && sequence_of[next] == sequence_of[row]; next++) {}
        if (job->op->cache.format == INT8) attend_rows(INT8, job, kv_head, row, next);
        else if (job->op->cache.format == BF16) attend_rows(BF16, job, kv_head, row, next);
        else attend_rows(FLOAT32, job, kv_head, row, next);
    }
}

EXPORT void tandem_attend(const void *arguments, const Batch *batch) {
    const Attention *op = arguments;
    int sharing = op->heads / op->cache.kv_heads;
    int task_rows = op->rows == batch->sequences ? 1 : max(1, TASK_QUERIES / sharing);
    AttentionJob job = {op, batch, task_rows};
    run_tasks(attention_task, &job, ceil_div(op->rows, task_rows) * op->cache.kv_heads);
}
