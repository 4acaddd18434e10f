/* The stochastic rounding of common/recurrent/stochastic.h, for the part of a state that a warp
 * holds. */
#pragma once

#include "cuda/device/vec4.cuh"
#include "cuda/device/warp.cuh"

#include "common/recurrent/stochastic.h"

struct dither {
    uint32_t noise; /* The next vec4's noise, in the low 16 bits */
    uint32_t counter_mask = 0,
             counter_bit = 0; /* Replace a bit of the next vec4's first element. */

    /* float16's denormals are spaced like its smallest normal numbers, so this is added to move one
     * among those while it is rounded. */
    static __device__ float denormal_offset(float x) {
        return copysignf(fabsf(x) < 0x1p-14f ? 0x1p-14f : 0, x);
    }

    /* The counter of a warp's 16-bit state, given each lane's first element as it was loaded. */
    static __device__ uint32_t read_counter(tw_dtype dtype, float first) {
        if (dtype == TW_FLOAT16)
            first += denormal_offset(first);
        return __ballot_sync(~0u, __float_as_uint(first) >> tw_dropped_bits(dtype) & 1) %
               (1 << TW_COUNTER_BITS);
    }

    /* A whole warp must call this, each lane with its `vec4s`. A float32 state needs no noise. If
     * it `counts`, the state is stored with the successor of `counter`. */
    template <int VEC4S>
    __device__ dither(tw_dtype dtype, const float4 (&vec4s)[VEC4S], bool counts = false,
                      uint32_t counter = 0)
        : noise(0) {
        if (dtype == TW_FLOAT32)
            return;
        uint32_t sum = 0;
#pragma unroll
        for (const float4 &x : vec4s)
            sum += __float_as_uint(x.x) + __float_as_uint(x.y) + __float_as_uint(x.z) +
                   __float_as_uint(x.w);
        const uint32_t lane = threadIdx.x % WARP, checksum = __reduce_add_sync(~0u, sum) + counter;
        noise = tw_first_noise(checksum) + lane * VEC4S * TW_WEYL_STEP;
        counter_mask = (uint32_t)(counts && lane < TW_COUNTER_BITS) << tw_dropped_bits(dtype);
        counter_bit = (counter + TW_WEYL_STEP) >> lane << tw_dropped_bits(dtype);
    }

    /* Like store_vec4, with stochastic rounding. The vec4s must come in the same order whatever the
     * layout. */
    template <tw_dtype DENSE> __device__ void store(const float_row &row, int column, float4 x) {
        const tw_dtype dtype = DENSE == ANY_LAYOUT ? row.dtype : DENSE;
        if (dtype != TW_FLOAT32) {
            const int dropped = tw_dropped_bits(dtype);
            uint32_t noisy[VEC4];
#pragma unroll
            for (int i = 0; i < VEC4; i++) {
                float &element = (&x.x)[i];
                const float offset = denormal_offset(element);
                const uint32_t bits =
                    __float_as_uint(dtype == TW_FLOAT16 ? element + offset : element);
                /* A GPU's NaN is 0x7fffffff, which the noise would carry into the sign. */
                noisy[i] = __viaddmax_s32(bits, (noise & 0xffff) >> (16 - dropped), bits);
                noisy[i] = (noisy[i] & ~counter_mask) | (counter_bit & counter_mask);
                counter_mask = 0;
                element = __uint_as_float(noisy[i] >> dropped << dropped);
                if (dtype == TW_FLOAT16)
                    element -= offset;
            }
            noise += TW_WEYL_STEP;
            if constexpr (DENSE == TW_BFLOAT16) {
                constexpr uint32_t HIGH_HALVES = 0x7632;
                /* opaque keeps the rounding out of the branch, so the store is only predicated. */
                const uint2 packed = {opaque(prmt(noisy[0], noisy[1], HIGH_HALVES)),
                                      opaque(prmt(noisy[2], noisy[3], HIGH_HALVES))};
                if (column < row.length)
                    ((uint2 *)row.data)[(unsigned)column / VEC4] = packed;
                return;
            }
        }
        store_vec4<DENSE>(row, column, x);
    }
};
