/* A warp's 16 rows of a state, in its accumulators, and what one chunk does to them.
 *
 * Every product is transposed, with those rows on the left and the chunk's tokens as columns. One
 * product's result is then the next one's left operand, and never leaves the registers. Rows g and
 * g + 8 of an mma are rows 2 g and 2 g + 1 of the warp's, which are neighbours in v and out. */
#pragma once

#include "cuda/gdn/scan_ring.cuh"

constexpr int STATE_BLOCKS = DEPTH / 8, TOKEN_BLOCKS = CHUNK / 8; /* Of 8 columns */
typedef float4 token_sums[TOKEN_BLOCKS];

template <int BLOCKS> using rounded_sums = left_operand<nv_bfloat16, BLOCKS>;

template <bool WGMMA> struct scanner {
    using B = nv_bfloat16;
    using P = panel_products<B, WGMMA>;
    const unsigned lane = threadIdx.x % WARP;
    float4 state[STATE_BLOCKS];

    static __device__ panels rows_of(const panel *first) {
        return {shared_address(first), PANEL_BYTES};
    }

    /* sums = S right^T, for K or Q. */
    static __device__ void read_state(token_sums &sums, const rounded_sums<STATE_BLOCKS> &rounded,
                                      const panel *right) {
        P::together([&] {
#pragma unroll
            for (int step = 0; step < rounded.STEPS; step++)
                P::multiply(sums, rounded.steps[step], rows_of(right), step * WGMMA_BYTES, step);
        });
    }

    /* The same for T or P, at `byte` of the terms. They are lower triangular. */
    static __device__ void mix_tokens(token_sums &sums, const rounded_sums<TOKEN_BLOCKS> &left,
                                      const scan_stage &stage, int byte, bool adds) {
        P::together([&] {
            P::multiply(sums, left.steps[0], rows_of(stage.terms), byte, adds);
            P::multiply(sums, left.steps[1], rows_of(stage.terms), byte + WGMMA_BYTES, true,
                        TOKEN_BLOCKS / 2);
        });
    }

    /* The first of the lane's two tokens in a block. */
    __device__ int token_in(int block) const { return 8 * block + 2 * (lane % 4); }

    /* The two neighbours from that byte of each token's factors. */
    __device__ void load_factors(token_sums &a, token_sums &b, const scan_stage &stage,
                                 int byte) const {
#pragma unroll
        for (int n = 0; n < TOKEN_BLOCKS; n++) {
            const char *own = (const char *)&stage.factors[token_in(n)] + byte;
            const float2 first = *(const float2 *)own,
                         second = *(const float2 *)(own + sizeof(token_factors));
            a[n] = {first.x, second.x, first.x, second.x};
            b[n] = {first.y, second.y, first.y, second.y};
        }
    }

    __device__ float4 values_of(const scan_stage &stage, int block, int pair) const {
        const auto of = [&](int token) {
            const unsigned place =
                swizzled(token, pair * sizeof(B)) + 8 * block * SWIZZLED_ROW_BYTES;
            return widen<B>(*(const uint32_t *)&stage.v[0][place]);
        };
        const float2 first = of(token_in(0)), second = of(token_in(0) + 1);
        return {first.x, second.x, first.y, second.y};
    }

    /* `pair` is the lane's first row in the block's strip, and `out` that of the first token. Each
     * product of the chain from state to state has other work to hide it. */
    template <bool OUTPUTS>
    __device__ void take_chunk(const scan_stage &stage, const rounded_sums<STATE_BLOCKS> &rounded,
                               float decay, int pair, char *out, int64_t out_stride,
                               int out_tokens) {
        token_sums residuals, updates, outputs, values, factors;
        load_factors(values, factors, stage, offsetof(token_factors, beta));
        read_state(residuals, rounded, stage.k);
        if constexpr (OUTPUTS)
            read_state(outputs, rounded, stage.q);
#pragma unroll
        for (int n = 0; n < TOKEN_BLOCKS; n++)
            values[n] = values[n] * values_of(stage, n, pair);
#pragma unroll
        for (float4 &sums : state)
            sums = sums * decay;
        if constexpr (WGMMA) {
            pin_sums(values);
            pin_sums(state);
        }
        P::template wait_for<OUTPUTS>(residuals);
#pragma unroll
        for (int n = 0; n < TOKEN_BLOCKS; n++)
            values[n] = multiply_add(residuals[n], factors[n], values[n]);
        mix_tokens(updates, rounded_sums<TOKEN_BLOCKS>(values), stage,
                   offsetof(token_terms, inverse), false);
        load_factors(values, factors, stage, offsetof(token_factors, read_q));
        P::wait_for(updates);
#pragma unroll
        for (int n = 0; n < TOKEN_BLOCKS; n++)
            factors[n] = factors[n] * updates[n];
        const rounded_sums<TOKEN_BLOCKS> writes(factors);
        if constexpr (OUTPUTS) {
            if constexpr (WGMMA)
                pin_sums(outputs);
#pragma unroll
            for (int n = 0; n < TOKEN_BLOCKS; n++)
                outputs[n] = outputs[n] * values[n];
            if constexpr (WGMMA)
                pin_sums(outputs);
            mix_tokens(outputs, rounded_sums<TOKEN_BLOCKS>(updates), stage,
                       offsetof(token_terms, attention), true);
        }
        P::add_turned(state, writes, rows_of(stage.k));
        if constexpr (OUTPUTS) {
            P::template wait_for<true>(outputs);
            out += token_in(0) * out_stride;
#pragma unroll
            for (int n = 0; n < TOKEN_BLOCKS; n++, out += 8 * out_stride) {
                const float4 o = outputs[n];
                store_if(token_in(n) < out_tokens, out, narrow<B>(o.x, o.z));
                store_if(token_in(n) + 1 < out_tokens, out + out_stride, narrow<B>(o.y, o.w));
            }
        }
        P::wait_for(state);
    }

    /* After traded_halves, a lane has four columns of one row. */
    __device__ int traded_column(int block) const { return 8 * block + lane % 4 / 2 * QUAD; }

    /* Adds a one in column `diagonal`. */
    template <tw_dtype STATE> __device__ void load_state(const float_row &row, int diagonal) {
        fetched_quad quads[STATE_BLOCKS];
#pragma unroll
        for (int n = 0; n < STATE_BLOCKS; n++)
            quads[n] = fetch_quad<STATE>(row, traded_column(n));
#pragma unroll
        for (int n = 0; n < STATE_BLOCKS; n++) {
            const int one = diagonal - traded_column(n);
            state[n] = traded_halves(diagonal < 0 ? widen(quads[n])
                                                  : float4{(float)(one == 0), (float)(one == 1),
                                                           (float)(one == 2), (float)(one == 3)});
        }
    }

    template <tw_dtype STATE> __device__ void store_state(const float_row &row) const {
#pragma unroll
        for (int n = 0; n < STATE_BLOCKS; n++)
            store_quad<STATE>(row, traded_column(n), traded_halves(state[n]));
    }
};
