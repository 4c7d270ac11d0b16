// The work before attention: QK norm, RoPE, scaling the queries, and writing to the KV cache.
#pragma once

typedef struct {
    const float *queries, *keys, *values;
    const float *query_norm, *key_norm;  // [head_dim], or NULL
    float *out;
    Cache cache;
    // `row_stride` is in floats, and is the same for queries, keys and values.
    int32_t rows, heads, row_stride;
    float scale, epsilon;
} Rotary;

typedef struct {
    const Rotary *op;
    const Batch *batch;
} RotaryJob;

// NeoX-style RoPE: dim i pairs with dim i + pairs. Dims from 2 * pairs on are not rotated.
INLINE void rotate(const RotaryJob *job, int row, const float *x, const float *norm,
                   float *restrict out) {
    const Batch *batch = job->batch;
    int dims = job->op->cache.head_dim, pairs = batch->rotary_pairs;
    float normalised[dims];
    if (norm) normalise(x, norm, dims, job->op->epsilon, normalised), x = normalised;
    const float *cos = batch->cos + (size_t)row * pairs, *sin = batch->sin + (size_t)row * pairs;
    for (int i = 0; i < pairs; i++) {
        out[i] = x[i] * cos[i] - x[i + pairs] * sin[i];
        out[i + pairs] = x[i + pairs] * cos[i] + x[i] * sin[i];
    }
    for (int i = 2 * pairs; i < dims; i++) out[i] = x[i];
}

INLINE void write_cached(const Cache *cache, void *cached, size_t at, int stride, const float *x,
                         float *scale) {
    int dims = cache->head_dim;
    if (cache->format == INT8) {
        float step = *scale = largest_magnitude(x, dims) / 127;
        for (int i = 0; i < dims; i++)
            ((int8_t *)cached)[at + i * stride] = step ? nearest_integer(x[i] / step) : 0;
    } else if (cache->format == BF16)
        for (int i = 0; i < dims; i++) ((uint16_t *)cached)[at + i * stride] = to_bf16(x[i]);
    else
        for (int i = 0; i < dims; i++) ((float *)cached)[at + i * stride] = x[i];
}

static void rotary_task(const void *data, int index) {
    const Rotary *op = ((const RotaryJob *)data)->op;
    const Batch *batch = ((const RotaryJob *)data)->batch;
    const Cache *cache = &op->cache;
    int dims = cache->head_dim;
    float key[dims];
    for (int row = index * BLOCK_TOKENS; row < min(op->rows, (index + 1) * BLOCK_TOKENS); row++) {
        size_t from = (size_t)row * op->row_stride;
        for (int head = 0; head < op->heads; head++) {
            float *out = op->out + ((size_t)row * op->heads + head) * dims;
            rotate(data, row, op->queries + from + head * dims, op->query_norm, out);
            for (int i = 0; i < dims; i++) out[i] *= op->scale;
        }
        int block = batch->slots[row] / BLOCK_TOKENS, token = batch->slots[row] % BLOCK_TOKENS;
        for (int head = 0; head < cache->kv_heads; head++) {
            size_t at = head_offset(cache, block, head);
            float *scale = cache->scales ? key_scales(cache, block, head) + token : NULL;
            rotate(data, row, op->keys + from + head * dims, op->key_norm, key);
            write_cached(cache, cache->keys, at + token, BLOCK_TOKENS, key, scale);
            const float *value = op->values + from + head * dims;
            write_cached(cache, cache->values, at + token * dims, 1, value,
                         scale ? scale + BLOCK_TOKENS : NULL);
        }
    }
}

EXPORT void tandem_rotate_and_store(const void *arguments, const Batch *batch) {
    RotaryJob job = {arguments, batch};
    run_tasks(rotary_task, &job, ceil_div(job.op->rows, BLOCK_TOKENS));
}
