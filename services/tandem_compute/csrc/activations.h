// Elementwise functions. All lanes run the same code, so a result does not depend on its lane.
#pragma once

// exp(x) for x up to 88, within a few ULP. It is exactly 0 below -87, which attention masks need.
INLINE vec exponential(vec x) {
    words underflows = (words)(x < splat(-87));

    // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
    vec shifted = multiply_add(x, splat(1.44269504f), splat(0x1.8p23f));
    vec n = shifted - 0x1.8p23f;
    vec r = multiply_add(n, splat(-0x1.62e4p-1f), x);
    r = multiply_add(n, splat(-0x1.7f7d1cp-20f), r);

    static const float taylor[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    vec series = splat(1 / 720.f);
    UNROLLED for (int term = 0; term < 6; term++)
        series = multiply_add(series, r, splat(taylor[term]));
    vec two_to_the_n = (vec)(((words)shifted + 127) << 23);
    return (vec)(~underflows & (words)(series * two_to_the_n));
}

// 2^(x * scale) for exponents from -126 to 0, within 3e-6. It is cheaper than `exponential`.
INLINE vec power_of_two(vec x, vec scale) {
    vec rounder = splat(0x1.8p23f + 127), shifted = multiply_add(x, scale, rounder);
    vec r = multiply_add(x, scale, rounder - shifted);
    static const float minimax[] = {0.0559064262f, 0.240240986f, 0.693124193f, 1};
    vec series = splat(0.00958285322f);
    UNROLLED for (int term = 0; term < 4; term++)
        series = multiply_add(series, r, splat(minimax[term]));
    return series * (vec)((words)shifted << 23);
}

// Clamping x avoids denormal results, which are slow.
INLINE vec sigmoid(vec x) { return 1 / (1 + exponential(-larger(splat(-60), x))); }

INLINE vec silu(vec x) { return x * sigmoid(x); }

// x (1 + tanh u) / 2 equals x sigmoid(2u).
INLINE vec gelu_tanh(vec x) {
    return x * sigmoid(x * multiply_add(x * x, splat(0.0713548163f), splat(1.59576912f)));
}
