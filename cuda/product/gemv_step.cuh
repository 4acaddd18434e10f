/* One warp's step of the GEMV: 16 rows in shared memory times 8 packed tokens. The scales go to the
 * sums wherever a product with them would round, so the weights are exact. */
#pragma once

#include "cuda/product/decode.cuh"
#include "cuda/product/gemv_tokens.cuh"
#include "cuda/warp_tile.cuh"

/* Formats whose pieces are 16 bytes, as in warp decode. */
template <tw_format FORMAT> struct piece_gemv_step {
    using P = piece<FORMAT>;

    tile_step<FORMAT, operand_of<FORMAT>, true> operands;

    __device__ __forceinline__ void load_tokens(const uint4 *runs, const float2 *) {
#pragma unroll
        for (int i = 0; i < STEP_LOADS * P::OCTETS; i++)
            operands.token[i / P::OCTETS][i % P::OCTETS] = __ldca(runs + i * WARP);
    }

    __device__ __forceinline__ void multiply(float4 &c, tw_weight_row top, tw_weight_row bottom) {
#pragma unroll
        for (int i = 0; i < STEP_LOADS; i++) {
            const unsigned own = i * LINE_LANES + threadIdx.x % LINE_LANES;
            operands.top[i].read(P::skip(top, own));
            operands.bottom[i].read(P::skip(bottom, own));
        }
        float4 part = {};
        operands.multiply(P::SHORTFALL == 1 ? c : part);
        if constexpr (P::SHORTFALL != 1)
            c = add_scaled(c, part, P::SHORTFALL, P::SHORTFALL);
    }
};

/* GGUF's codes go to the integer tensor cores as they are. */
template <tw_format FORMAT> struct gguf_gemv_step {
    using header = gguf_header<FORMAT>;
    static constexpr int COLUMNS = step_layout_of(FORMAT).columns,
                         BLOCK = tw_layout_of(FORMAT).block_columns;

    uint4 tokens[COLUMNS / 32];
    float2 token_scales;

    /* Of the tokens' high and low bytes. Neither passes 2^29 in a block. */
    struct sums {
        int4 high, low;

        template <typename A> __device__ __forceinline__ void add(A a, uint4 x, int column) {
            if constexpr (header::GROUP == 32) {
                a.multiply(high, uint2{x.x, x.y});
                a.multiply(low, uint2{x.z, x.w});
            } else {
                a.multiply(high, column % 32 ? x.y : x.x);
                a.multiply(low, column % 32 ? x.w : x.z);
            }
        }

        __device__ __forceinline__ void add_multiple(const sums &more, int top, int bottom) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                (&high.x)[i] += (&more.high.x)[i] * (i < 2 ? top : bottom);
                (&low.x)[i] += (&more.low.x)[i] * (i < 2 ? top : bottom);
            }
        }

        __device__ __forceinline__ float4 joined() const {
            const auto join = [](int h, int l) {
                return BLOCK == 32 ? (float)(h * 256 + l) : fmaf((float)h, 256, (float)l);
            };
            return {join(high.x, low.x), join(high.y, low.y), join(high.z, low.z),
                    join(high.w, low.w)};
        }
    };

    __device__ __forceinline__ void load_tokens(const uint4 *runs, const float2 *scales) {
#pragma unroll
        for (int i = 0; i < COLUMNS / 32; i++)
            tokens[i] = __ldca(runs + i * WARP);
        token_scales = __ldca(scales);
    }

    /* The lane's of a group: columns 4 q to 4 q + 3 of each 16, or IQ4_XS's as they are stored. */
    static __device__ __forceinline__ uint2 codes(const char *block, int column) {
        const char *own = block + threadIdx.x % 4 * 4;
        const auto word_at = [&](int byte) {
            const uint16_t *halves = (const uint16_t *)(own + byte);
            return gguf_alignment(FORMAT) >= 4 ? *(const uint32_t *)halves
                                               : halves[0] + halves[1] * 0x10000u;
        };
        if constexpr (FORMAT == TW_FORMAT_IQ4_XS)
            return look_up_iq4(word_at(tw_gguf_low_bits(FORMAT, column).byte));
        else
            return {gguf_codes<FORMAT>(column, word_at),
                    header::GROUP == 32 ? gguf_codes<FORMAT>(column + 16, word_at) : 0};
    }

    /* Adds the block's products to c, less the tokens' scales. */
    __device__ __forceinline__ void add_block(float4 &c, const header &top, const header &bottom,
                                              const uint4 x[]) const {
        sums scaled = {}, mins = {};
#pragma unroll
        for (int column = 0; column < BLOCK; column += header::GROUP) {
            const uint2 above = codes(top.block, column), below = codes(bottom.block, column);
            const uint4 a = {above.x, below.x, above.y, below.y};
            sums group = {};
            if constexpr (FORMAT == TW_FORMAT_Q8_0) {
                constexpr uint32_t SIGNS = 0x80808080;
                group.add(
                    byte_operand<int8_t>{{a.x ^ SIGNS, a.y ^ SIGNS, a.z ^ SIGNS, a.w ^ SIGNS}},
                    x[column / 32], column);
            } else {
                group.add(byte_operand<uint8_t>{a}, x[column / 32], column);
                if constexpr (header::HAS_MINS) {
                    const uint32_t m = top.four_mins(column), n = bottom.four_mins(column);
                    mins.add(byte_operand<uint8_t>{{m, n, m, n}}, x[column / 32], column);
                } else {
                    constexpr uint32_t B = (256 - header::BIAS) * 0x01010101u;
                    group.add(byte_operand<int8_t>{{B, B, B, B}}, x[column / 32], column);
                }
            }
            scaled.add_multiple(group, top.integer_scale(column), bottom.integer_scale(column));
        }
        c = add_scaled(c, scaled.joined(), top.d, bottom.d);
        if constexpr (header::HAS_MINS)
            c = add_scaled(c, mins.joined(), -top.dmin, -bottom.dmin);
    }

    __device__ __forceinline__ void multiply(float4 &c, tw_weight_row top, tw_weight_row bottom) {
        float4 part = {};
#pragma unroll
        for (int column = 0; column < COLUMNS; column += BLOCK) {
            const int at = (int)tw_value_bytes(FORMAT, column);
            add_block(part, top.values + at, bottom.values + at, &tokens[column / 32]);
        }
        c = {fmaf(part.x, token_scales.x, c.x), fmaf(part.y, token_scales.y, c.y),
             fmaf(part.z, token_scales.x, c.z), fmaf(part.w, token_scales.y, c.w)};
    }
};

template <tw_format FORMAT>
using gemv_step =
    std::conditional_t<is_gguf(FORMAT), gguf_gemv_step<FORMAT>, piece_gemv_step<FORMAT>>;
