// A mixture-of-experts layer. Each expert runs once, on all the rows that were routed to it. A row
// sums its experts in the order of their indices, so its result does not depend on the batch.
#pragma once

typedef struct {
    const float *x, *logits, *bias, *residual;
    const Linear *layers;  // For each expert, gate_up and then down. x, rows and out are unset.
    float *out;
    int32_t rows, width, experts, chosen, normalises;
    float scale;
    int32_t softmax;
} Experts;

#define NOT_CHOSEN -1.f

static void softmax(const float *logits, int count, float *scores) {
    float peak = -INFINITY, sum = 0;
    for (int i = 0; i < count; i++) peak = logits[i] > peak ? logits[i] : peak;
    for (int i = 0; i < count; i++) sum += scores[i] = expf(logits[i] - peak);
    for (int i = 0; i < count; i++) scores[i] /= sum;
}

// Top-k routing for one row. Writes each expert's routing weight, or NOT_CHOSEN, to `shares`.
static void route(const Experts *op, const float *logits, float *shares) {
    float scores[op->experts], sum = 1e-20f;
    if (op->softmax) softmax(logits, op->experts, scores);
    for (int expert = 0; expert < op->experts; expert++) {
        if (!op->softmax) scores[expert] = 1 / (1 + expf(-logits[expert]));
        shares[expert] = NOT_CHOSEN;
    }
    for (int rank = 0; rank < op->chosen; rank++) {
        int best = -1;
        for (int expert = 0; expert < op->experts; expert++)
            if (shares[expert] == NOT_CHOSEN &&
                (best < 0 || scores[expert] + op->bias[expert] > scores[best] + op->bias[best]))
                best = expert;
        sum += shares[best] = scores[best];
    }
    for (int expert = 0; op->normalises && expert < op->experts; expert++)
        if (shares[expert] != NOT_CHOSEN) shares[expert] /= sum;
}

static void run_layer(Linear layer, const float *x, int rows, float *out) {
    layer.x = x, layer.rows = rows, layer.out = out;
    tandem_linear(&layer, NULL);
}

EXPORT void tandem_experts(const void *arguments, const Batch *batch) {
    const Experts *op = arguments;
    size_t rows = op->rows, width = op->width, hidden_width = op->layers[0].outputs;
    float *shares = scratch(FOR_EXPERTS, rows * (op->experts + width + hidden_width) * 4);
    if (!shares) return;
    float *taken = shares + rows * op->experts, *hidden = taken + rows * width;
    for (size_t row = 0; row < rows; row++)
        route(op, op->logits + row * op->experts, shares + row * op->experts);
    if (op->residual) memcpy(op->out, op->residual, rows * width * sizeof(float));
    else memset(op->out, 0, rows * width * sizeof(float));

    for (int expert = 0; expert < op->experts; expert++) {
        int count = 0;
        for (size_t row = 0; row < rows; row++)
            if (shares[row * op->experts + expert] != NOT_CHOSEN)
                memcpy(taken + count++ * width, op->x + row * width, width * sizeof(float));
        if (!count) continue;
        run_layer(op->layers[2 * expert], taken, count, hidden);
        run_layer(op->layers[2 * expert + 1], hidden, count, taken);
        const float *result = taken;
        for (size_t row = 0; row < rows; row++) {
            float share = shares[row * op->experts + expert], *out = op->out + row * width;
            if (share == NOT_CHOSEN) continue;
            for (size_t i = 0; i < width; i++) out[i] += result[i] * (op->scale * share);
            result += width;
        }
    }
}
