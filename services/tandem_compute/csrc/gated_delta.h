// A gated-delta layer: a causal convolution, the gated delta rule, and a gated RMSNorm.
//
// The rule runs token by token, and each lane owns one column of a head's state. So every sum is in
// the order of the key's dims, whatever the chunking. The chunked form of the rule would not be.
#pragma once

typedef struct {
    const float *qkv, *z, *b, *a;
    const float *convolution, *decay_rates, *step_bias, *norm;
    float *matrices, *history, *out;
    int32_t qkv_stride, z_stride, b_stride, a_stride;
    int32_t rows, key_heads, value_heads, key_dim, value_dim, taps, channels;
    float epsilon;
} GatedDelta;

typedef struct {
    const GatedDelta *op;
    const Batch *batch;
    float *mixed;  // The convolution's result. Each head is [rows, dim], to be read in order.
    float *decays, *strengths;  // [value_heads, rows]
} DeltaJob;

// The convolution's input at `row`. Before the sequence's first row it is in the source's history,
// or it is NULL, which means zeros.
INLINE const float *delta_input(const GatedDelta *op, const StateRows *sequence, int row) {
    if (row >= sequence->first) return op->qkv + (size_t)row * op->qkv_stride;
    if (sequence->source == NO_STATE) return NULL;
    size_t line = (size_t)(sequence->source + 1) * (op->taps - 1) - (sequence->first - row);
    return op->history + line * op->channels;
}

// Computes all that one row's step of the rule needs.
static void convolution_task(const void *data, int row) {
    const DeltaJob *job = data;
    const GatedDelta *op = job->op;
    const StateRows *sequence = job->batch->states;
    while (sequence->end <= row) sequence++;
    const float *inputs[op->taps];
    for (int tap = 0; tap < op->taps; tap++)
        inputs[tap] = delta_input(op, sequence, row + tap + 1 - op->taps);

    int key_width = op->key_heads * op->key_dim;
    for (int channel = 0, dims; channel < op->channels; channel += dims) {
        bool is_value = channel >= 2 * key_width;
        dims = is_value ? op->value_dim : op->key_dim;
        float *out = job->mixed + (size_t)channel * op->rows + (size_t)row * dims;
        vec squares = {0};
        for (int i = 0; i < dims; i += LANES) {
            vec sum = {0};
            for (int tap = 0; tap < op->taps; tap++)
                sum = multiply_add(inputs[tap] ? load(inputs[tap] + channel + i) : (vec){0},
                                   load(op->convolution + tap * op->channels + channel + i), sum);
            sum = silu(sum);
            squares = multiply_add(sum, sum, squares);
            store(out + i, sum);
        }
        if (is_value) continue;
        float scale = 1 / sqrtf((sum_lanes(squares) + 1e-6f) * (channel < key_width ? dims : 1));
        for (int i = 0; i < dims; i++) out[i] *= scale;
    }
    for (int head = 0; head < op->value_heads; head++) {
        float step = op->a[(size_t)row * op->a_stride + head] + op->step_bias[head];
        float log_decay = -op->decay_rates[head] * (step > 20 ? step : log1pf(expf(step)));
        size_t at = (size_t)head * op->rows + row;
        job->decays[at] = expf(log_decay < -60 ? -60 : log_decay);  // Denormals are slow.
        job->strengths[at] = sigmoid(splat(op->b[(size_t)row * op->b_stride + head]))[0];
    }
}

INLINE float *matrix_of(const GatedDelta *op, int slot, int head) {
    return op->matrices + ((size_t)slot * op->value_heads + head) * op->key_dim * op->value_dim;
}

INLINE void write_columns(int vectors, const GatedDelta *op, int slot, int head, int column,
                          const vec *state) {
    if (slot == NO_STATE) return;
    float *to = matrix_of(op, slot, head) + column;
    for (int i = 0; i < op->key_dim; i++)
        UNROLLED for (int n = 0; n < vectors; n++)
            store(to + i * op->value_dim + n * LANES, state[i * vectors + n]);
}

// Runs the rule on some columns of one head's state, which stay in L1 for all of a sequence's rows.
// One pass over them updates them, multiplies them by the query, and by the next row's key.
INLINE void recur(int vectors, const DeltaJob *job, const StateRows *sequence, int head, int column,
                  vec *restrict state) {
    const GatedDelta *op = job->op;
    size_t dims = op->key_dim, width = op->value_dim, rows = op->rows;
    const float *queries = job->mixed + head / (op->value_heads / op->key_heads) * rows * dims;
    const float *keys = queries + op->key_heads * rows * dims;
    const float *values = job->mixed + (2 * op->key_heads * dims + head * width) * rows + column;
    const float *from = sequence->source == NO_STATE ? NULL : matrix_of(op, sequence->source, head);

    vec recalled[2] = {0};
    for (size_t i = 0; i < dims; i++)
        UNROLLED for (int n = 0; n < vectors; n++) {
            // Columns are read with a stride, so fetch the next head's state, in its own order.
            size_t ahead = dims * (width + column) + (i * vectors + n) * LANES;
            if (from) __builtin_prefetch(from + ahead, 0, 2);
            vec held = from ? load(from + i * width + column + n * LANES) : (vec){0};
            state[i * vectors + n] = held;
            recalled[n] = multiply_add(splat(keys[sequence->first * dims + i]), held, recalled[n]);
        }
    for (int row = sequence->first; row < sequence->end; row++) {
        const float *query = queries + row * dims, *key = keys + row * dims;
        const float *next_key = row + 1 < sequence->end ? key + dims : key;
        vec decay = splat(job->decays[head * rows + row]), change[2], result[2] = {0};
        UNROLLED for (int n = 0; n < vectors; n++) {
            vec error = load(values + row * width + n * LANES) - decay * recalled[n];
            change[n] = error * job->strengths[head * rows + row], recalled[n] = (vec){0};
        }
        for (size_t i = 0; i < dims; i++)
            UNROLLED for (int n = 0; n < vectors; n++) {
                vec held = multiply_add(decay, state[i * vectors + n], key[i] * change[n]);
                state[i * vectors + n] = held;
                result[n] = multiply_add(splat(query[i]), held, result[n]);
                recalled[n] = multiply_add(splat(next_key[i]), held, recalled[n]);
            }
        float *out = op->out + ((size_t)row * op->value_heads + head) * width + column;
        UNROLLED for (int n = 0; n < vectors; n++) store(out + n * LANES, result[n]);
        write_columns(vectors, op, job->batch->saves[row], head, column, state);
    }
    write_columns(vectors, op, sequence->own, head, column, state);
}

// Writes one head's share of the channels. Oldest first, because `slot` may be the source.
static void write_history(const GatedDelta *op, const StateRows *sequence, int slot, int head,
                          int end_row) {
    if (slot == NO_STATE) return;
    int first = op->channels * head / op->value_heads, lines = op->taps - 1;
    size_t bytes = (op->channels * (head + 1) / op->value_heads - first) * sizeof(float);
    for (int line = 0; line < lines; line++) {
        const float *from = delta_input(op, sequence, end_row - lines + line);
        float *to = op->history + ((size_t)slot * lines + line) * op->channels + first;
        if (from) memcpy(to, from + first, bytes);
        else memset(to, 0, bytes);
    }
}

static void delta_task(const void *data, int index) {
    const DeltaJob *job = data;
    const GatedDelta *op = job->op;
    const StateRows *sequence = job->batch->states + index / op->value_heads;
    int head = index % op->value_heads, width = op->value_dim;
    vec *state = scratch(FOR_TASK, 2 * op->key_dim * sizeof(vec));
    if (!state) return;
    for (int column = 0; column < width; column += 2 * LANES) {
        if (column + LANES < width) recur(2, job, sequence, head, column, state);
        else recur(1, job, sequence, head, column, state);
    }
    for (int row = sequence->first; row < sequence->end; row++) {
        float *out = op->out + ((size_t)row * op->value_heads + head) * width;
        const float *z = op->z + (size_t)row * op->z_stride + head * width;
        normalise(out, op->norm, width, op->epsilon, out);
        for (int i = 0; i < width; i += LANES) store(out + i, load(out + i) * silu(load(z + i)));
        write_history(op, sequence, job->batch->saves[row], head, row + 1);
    }
    write_history(op, sequence, sequence->own, head, sequence->end);
}

EXPORT void tandem_gated_delta(const void *arguments, const Batch *batch) {
    const GatedDelta *op = arguments;
    size_t rows = op->rows;
    float *mixed = scratch(FOR_JOB, rows * (op->channels + 2 * op->value_heads) * sizeof(float));
    if (!mixed) return;
    float *decays = mixed + rows * op->channels;
    DeltaJob job = {op, batch, mixed, decays, decays + rows * op->value_heads};
    run_tasks(convolution_task, &job, op->rows);
    run_tasks(delta_task, &job, batch->sequences * op->value_heads);
}
