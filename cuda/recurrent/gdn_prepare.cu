/* The first kernel of the chunked gated delta rule. It computes all that does not depend on the
 * state, for every chunk in parallel. In the notation of gdn_chunk.cuh:
 *
 *     T = (I + A)^-1, with A_ij = beta_i rk_i E_ij (K K^T)_ij for j < i
 *     P_ij = rq_i E_ij (Q K^T)_ij
 *
 * A warp takes one chunk of 32 tokens and one value head. K K^T and Q K^T are bfloat16 MMAs
 * straight from global memory, and T comes from forward substitution in float32. The result is a
 * prepared_row for each token. Tokens past the end of a short chunk repeat its last with g = beta =
 * 0, so they change nothing. */
#include "cuda/launch.cuh"
#include "cuda/recurrent/gdn_chunk.cuh"

#include "common/recurrent/stochastic.h"

constexpr int WARPS = 4;
constexpr int PITCH = CHUNK + 8; /* Avoids bank conflicts among four rows of an MMA's result */
static_assert(CHUNK == WARP);

struct workspace {
    float4 rows[CHUNK];     /* exp(g), -beta rk and rq */
    float kk[CHUNK][PITCH]; /* K K^T, and then -A */
    union {
        float qk[CHUNK][PITCH]; /* Q K^T */
        prepared_row prepared[CHUNK];
    };
    float query_squares[CHUNK];
};

/* Computes K K^T, Q K^T and |q|^2. An MMA's K axis may be permuted freely, so the vec8 that a lane
 * loads serves as it is for either operand of two K steps. Only the blocks on or below the diagonal
 * are computed. */
static __device__ __forceinline__ void compute_kk_qk(workspace &work, const chunked_call &c,
                                                     head_index head, int first, int tokens) {
    const int lane = fresh_lane(), group = lane / 4, member = lane % 4;
    const uint4 *key_rows[4], *query_rows[4];
#pragma unroll
    for (int n = 0; n < 4; n++) {
        const int token = first + min(8 * n + group, tokens - 1);
        key_rows[n] = (const uint4 *)head_row(c.k, {head.key_head}, token, 0).data + member;
        query_rows[n] = (const uint4 *)head_row(c.q, {head.key_head}, token, 0).data + member;
    }
    float4 kk[2][4] = {}, qk[2][4] = {}, qq[2][2] = {};
#pragma unroll
    for (int vec8 = 0; vec8 < PADDED_K / VEC8; vec8 += 4) {
        const bool exists = (vec8 + member) * VEC8 < c.key_dim;
        uint4 k[4], q[4];
#pragma unroll
        for (int n = 0; n < 4; n++) {
            k[n] = load_or_zeros(exists, key_rows[n] + vec8);
            q[n] = load_or_zeros(exists, query_rows[n] + vec8);
        }
#pragma unroll
        for (int step = 0; step < 2; step++) {
            const auto b_fragment = [&](uint4 w) {
                return step ? uint2{w.z, w.w} : uint2{w.x, w.y};
            };
            const auto a_fragment = [&](uint4 upper, uint4 lower) {
                return uint4{b_fragment(upper).x, b_fragment(lower).x, b_fragment(upper).y,
                             b_fragment(lower).y};
            };
#pragma unroll
            for (int m = 0; m < 2; m++)
#pragma unroll
                for (int n = 0; n < 2 * m + 2; n++) {
                    mma<nv_bfloat16>(kk[m][n], a_fragment(k[2 * m], k[2 * m + 1]),
                                     b_fragment(k[n]));
                    mma<nv_bfloat16>(qk[m][n], a_fragment(q[2 * m], q[2 * m + 1]),
                                     b_fragment(k[n]));
                    if (n >= 2 * m)
                        mma<nv_bfloat16>(qq[m][n % 2], a_fragment(q[2 * m], q[2 * m + 1]),
                                         b_fragment(q[n]));
                }
        }
    }
#pragma unroll
    for (int m = 0; m < 2; m++) {
        const int row = 16 * m + group;
        const auto store = [&](float(&to)[CHUNK][PITCH], int n, float4 acc) {
            *(float2 *)&to[row][8 * n + 2 * member] = {acc.x, acc.y};
            *(float2 *)&to[row + 8][8 * n + 2 * member] = {acc.z, acc.w};
        };
#pragma unroll
        for (int n = 0; n < 2 * m + 2; n++) {
            store(work.kk, n, kk[m][n]);
            store(work.qk, n, qk[m][n]);
        }
        if (member == group / 2) {
            work.query_squares[row] = group % 2 ? qq[m][0].y : qq[m][0].x;
            work.query_squares[row + 8] = group % 2 ? qq[m][1].w : qq[m][1].z;
        }
    }
    __syncwarp();
}

/* Prepares one chunk. Lane j holds token j's gates, and column j of E, P and T. */
static __device__ __forceinline__ void prepare_chunk(workspace &work, const chunked_call &c,
                                                     int head_number, const tw_placement &seq,
                                                     int first, int tokens) {
    const int lane = fresh_lane();
    const head_index head = c.head_at(head_number);
    const int token = first + min(lane, tokens - 1);
    for (int byte = 0; byte < c.key_dim * (int)sizeof(nv_bfloat16); byte += CACHE_LINE) {
        prefetch_to_l2(head_row(c.k, {head.key_head}, token, 0).data + byte);
        prefetch_to_l2(head_row(c.q, {head.key_head}, token, 0).data + byte);
    }
    const gates any = read_gates(c, head, token);
    compute_kk_qk(work, c, head, first, tokens);

    const gates gate = lane < tokens ? any : gates{};
    const float rk = inverse_norm(c, work.kk[lane][lane]);
    const float rq = inverse_norm(c, work.query_squares[lane]) * c.scale;
    const float gamma = expf(warp_inclusive_sum(gate.g));
    const float gain = gate.beta * work.kk[lane][lane] * rk * rk;
    const bool hi_lo = __any_sync(~0u, gain < TW_GDN_MIN_BF16_GAIN || gain > TW_GDN_MAX_BF16_GAIN);
    work.rows[lane] = {expf(gate.g), -gate.beta * rk, rq};
    __syncwarp();

    /* Row i of E is row i - 1 times exp(g_i), with rk_i joining on the diagonal. A running product
     * stays exact where differences of a cumulative sum of g would cancel. */
    float e = 0, attention[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        const float4 row = work.rows[i];
        e = lane == i ? rk : e * row.x;
        attention[i] = lane <= i ? e * work.qk[i][lane] * row.z : 0;
        work.kk[i][lane] = e * work.kk[i][lane] * row.y;
    }
    __syncwarp();
    if (hi_lo) {
#pragma unroll
        for (int i = 0; i < CHUNK; i += VEC4)
            *(float4 *)&work.prepared[lane].triangles[i] = {attention[i], attention[i + 1],
                                                            attention[i + 2], attention[i + 3]};
        __syncwarp();
    } else {
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            work.prepared[i].attention[lane] = __bfloat16_as_ushort((nv_bfloat16)attention[i]);
    }
    work.prepared[lane].factors = {gate.beta, -gate.beta * rk * gamma, gamma * rq, e};

    /* Forward substitution, which unlike a Neumann series stays accurate when keys repeat. */
    float inverse[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        inverse[i] = lane == i;
#pragma unroll
        for (int left = 0; left < i; left += VEC4) {
            const float4 minus_a = *(const float4 *)&work.kk[i][left];
#pragma unroll
            for (int j = left; j < min(left + VEC4, i); j++)
                inverse[i] = fmaf((&minus_a.x)[j - left], inverse[j], inverse[i]);
        }
        /* When a key repeats, T is constant along each diagonal, and roundings to nearest would all
         * err the same way. An ordered dither over the rows makes them cancel. */
        if (!hi_lo)
            work.prepared[i].inverse[lane] =
                (__float_as_uint(inverse[i]) + tw_ordered_noise(i)) >> 16;
    }
    if (hi_lo) {
#pragma unroll
        for (int i = 1; i < CHUNK; i++)
            if (lane < i)
                work.prepared[i].triangles[lane] = inverse[i];
    }
    if (lane == tokens - 1)
        work.prepared->header = {tw_further_write(&c.batch, &seq, first + lane), gamma,
                                 hi_lo ? -tokens : tokens};
    __syncwarp();

    constexpr int ROW_VEC8S = sizeof(prepared_row) / VEC8_BYTES;
    uint4 *to = (uint4 *)c.prepared_at(head_number, first);
#pragma unroll
    for (int i = 0; i < ROW_VEC8S; i++)
        if (const int vec8 = i * WARP + lane; vec8 < tokens * ROW_VEC8S)
            to[vec8] = ((const uint4 *)work.prepared)[vec8];
    __syncwarp();
}

static __global__ void __launch_bounds__(WARPS *WARP, 3)
    gdn_chunk_prepare_kernel(const __grid_constant__ chunked_call c, int head_blocks) {
    __shared__ workspace work[WARPS];
    if (c.batch.table) /* Without a table, the chunk is located before the PDL wait. */
        pdl_wait_and_trigger();
    const int warp = warp_index(), head = blockIdx.x % head_blocks * WARPS + warp;
    const token_tile tile = find_tile<CHUNK>(c.batch, blockIdx.x / head_blocks);
    pdl_wait_and_trigger();
    if (head >= c.value_heads || !tile.seq.chunked)
        return;
#pragma unroll 1
    for (int from = tile.from, tokens; from < tile.from + tile.tokens; from += tokens) {
        tokens = chunk_tokens(c.batch, tile.seq, from);
        prepare_chunk(work[warp], c, head, tile.seq, tile.seq.first_token + from, tokens);
    }
}

tw_status tw_gdn_prepare_chunks(const tw_gpu *gpu, const chunked_call &call) {
    const int head_blocks = (int)tw_ceil_div(call.value_heads, WARPS);
    const unsigned blocks = token_tile_count(call.batch, CHUNK) * head_blocks;
    return launch_pdl(gpu, call.stream, gdn_chunk_prepare_kernel, {blocks, WARPS}, call,
                      head_blocks);
}
