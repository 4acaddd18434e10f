/* A warp's 16 rows of a state, in its accumulators, and what one chunk does to them. With WGMMA the
 * products are a warpgroup's, and go on until they are waited for.
 *
 * Every product is transposed, with those rows on the left and the chunk's tokens as columns. One
 * product's result is then the next one's left operand, and never leaves the registers. Rows g and
 * g + 8 of an mma are rows 2 g and 2 g + 1 of the warp's, which are neighbours in v and out. */
#pragma once

#include "cuda/gdn/scan_ring.cuh"

constexpr int STATE_BLOCKS = DEPTH / 8, TOKEN_BLOCKS = CHUNK / 8; /* Of 8 columns */
typedef float4 token_sums[TOKEN_BLOCKS];

template <int BLOCKS> struct left_operand {
    uint4 steps[BLOCKS / 2];

    __device__ explicit left_operand(const float4 (&sums)[BLOCKS]) {
#pragma unroll
        for (int i = 0; i < BLOCKS / 2; i++) {
            const float4 a = sums[2 * i], b = sums[2 * i + 1];
            steps[i] = {narrow<nv_bfloat16>(a.x, a.y), narrow<nv_bfloat16>(a.z, a.w),
                        narrow<nv_bfloat16>(b.x, b.y), narrow<nv_bfloat16>(b.z, b.w)};
            steps[i] = opaque(steps[i]); /* To come before the products begin. */
        }
    }
};

template <bool WGMMA> struct scanner {
    using B = nv_bfloat16;
    const unsigned lane = threadIdx.x % WARP;
    float4 state[STATE_BLOCKS];

    template <typename Issue> static __device__ void products(Issue issue) {
        if constexpr (WGMMA)
            wgmma_begin();
        issue();
        if constexpr (WGMMA)
            wgmma_end();
    }

    /* For all products, or if there are LATER ones for all but the last of them. */
    template <bool LATER, int BLOCKS> static __device__ void wait_for(float4 (&sums)[BLOCKS]) {
        if constexpr (WGMMA && LATER) {
            wgmma_wait_for_earlier();
            pin_sums(sums);
        } else if constexpr (WGMMA) {
            wgmma_wait(sums);
        }
    }

    /* sums = left right^T, or with `adds` +=, for 16 columns from `byte` of the panels' rows. Those
     * before block `first` are zeros. */
    __device__ void multiply(token_sums &sums, uint4 left, const char *right, int byte, bool adds,
                             int first = 0) const {
        const int later = byte / SWIZZLED_ROW_BYTES * PANEL_BYTES,
                  within = byte % SWIZZLED_ROW_BYTES;
        if constexpr (WGMMA) {
            wgmma<B>(sums, left,
                     operand_after(swizzled_operand(shared_address(right)), later + within), adds);
        } else {
            const unsigned own = shared_address(right) + later +
                                 swizzled(lane / 16 * 8 + lane % 8, within + lane / 8 % 2 * PIECE);
#pragma unroll
            for (int n = first; n < TOKEN_BLOCKS; n += 2) {
                const uint4 b = load_matrices(own + 8 * n * SWIZZLED_ROW_BYTES);
                if (!adds)
                    sums[n] = sums[n + 1] = {};
                mma<B>(sums[n], left, {b.x, b.y});
                mma<B>(sums[n + 1], left, {b.z, b.w});
            }
        }
    }

    /* sums = S right^T, for K or Q. */
    __device__ void read_state(token_sums &sums, const left_operand<STATE_BLOCKS> &rounded,
                               const char *right) const {
        products([&] {
#pragma unroll
            for (int step = 0; step < STATE_BLOCKS / 2; step++)
                multiply(sums, rounded.steps[step], right, step * WGMMA_BYTES, step);
        });
    }

    /* The same for T or P, at `byte` of the terms. They are lower triangular. */
    __device__ void mix_tokens(token_sums &sums, const left_operand<TOKEN_BLOCKS> &left,
                               const scan_stage &stage, int byte, bool adds) const {
        products([&] {
            multiply(sums, left.steps[0], stage.terms[0], byte, adds);
            multiply(sums, left.steps[1], stage.terms[0], byte + WGMMA_BYTES, true,
                     TOKEN_BLOCKS / 2);
        });
    }

    /* S += (w U)^T K */
    __device__ void add_writes(const left_operand<TOKEN_BLOCKS> &writes, const scan_stage &stage) {
        products([&] {
#pragma unroll
            for (int step = 0; step < TOKEN_BLOCKS / 2; step++) {
                const unsigned keys = shared_address(stage.k), later = step * PANEL_BYTES / 2;
                if constexpr (WGMMA) {
                    wgmma<B, true>(state, writes.steps[step],
                                   operand_after(swizzled_operand(keys, PANEL_BYTES), later));
                } else {
#pragma unroll
                    for (int n = 0; n < STATE_BLOCKS; n += 2) {
                        const uint4 b =
                            load_matrices_turned(keys + later + n / 8 * PANEL_BYTES +
                                                 swizzled(lane % 16, (n % 8 + lane / 16) * PIECE));
                        mma<B>(state[n], writes.steps[step], {b.x, b.y});
                        mma<B>(state[n + 1], writes.steps[step], {b.z, b.w});
                    }
                }
            }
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
    __device__ void take_chunk(const scan_stage &stage, const left_operand<STATE_BLOCKS> &rounded,
                               float decay, int pair, char *out, int64_t out_stride,
                               int out_tokens) {
        token_sums residuals, updates, outputs, values, factors;
        load_factors(values, factors, stage, offsetof(token_factors, beta));
        read_state(residuals, rounded, stage.k[0]);
        if constexpr (OUTPUTS)
            read_state(outputs, rounded, stage.q[0]);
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
        wait_for<OUTPUTS>(residuals);
#pragma unroll
        for (int n = 0; n < TOKEN_BLOCKS; n++)
            values[n] = multiply_add(residuals[n], factors[n], values[n]);
        mix_tokens(updates, left_operand(values), stage, offsetof(token_terms, inverse), false);
        load_factors(values, factors, stage, offsetof(token_factors, read_q));
        wait_for<false>(updates);
#pragma unroll
        for (int n = 0; n < TOKEN_BLOCKS; n++)
            factors[n] = factors[n] * updates[n];
        const left_operand writes(factors);
        if constexpr (OUTPUTS) {
            if constexpr (WGMMA)
                pin_sums(outputs);
#pragma unroll
            for (int n = 0; n < TOKEN_BLOCKS; n++)
                outputs[n] = outputs[n] * values[n];
            if constexpr (WGMMA)
                pin_sums(outputs);
            mix_tokens(outputs, left_operand(updates), stage, offsetof(token_terms, attention),
                       true);
        }
        add_writes(writes, stage);
        if constexpr (OUTPUTS) {
            wait_for<true>(outputs);
            out += token_in(0) * out_stride;
#pragma unroll
            for (int n = 0; n < TOKEN_BLOCKS; n++, out += 8 * out_stride) {
                const float4 o = outputs[n];
                store_if(token_in(n) < out_tokens, out, narrow<B>(o.x, o.z));
                store_if(token_in(n) + 1 < out_tokens, out + out_stride, narrow<B>(o.y, o.w));
            }
        }
        wait_for<false>(state);
    }

    /* Neighbouring lanes trade a half, so that each has four columns of one row, or trade back. */
    __device__ float4 traded(float4 x) const {
        const bool odd = lane % 2;
        const float a = __shfl_xor_sync(~0u, odd ? x.x : x.z, 1),
                    b = __shfl_xor_sync(~0u, odd ? x.y : x.w, 1);
        return odd ? float4{a, b, x.z, x.w} : float4{x.x, x.y, a, b};
    }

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
            state[n] = traded(diagonal < 0 ? widen(quads[n])
                                           : float4{(float)(one == 0), (float)(one == 1),
                                                    (float)(one == 2), (float)(one == 3)});
        }
    }

    template <tw_dtype STATE> __device__ void store_state(const float_row &row) const {
#pragma unroll
        for (int n = 0; n < STATE_BLOCKS; n++)
            store_quad<STATE>(row, traded_column(n), traded(state[n]));
    }
};
