/* The recurrent form of the gated delta rule, like fla's fused_recurrent_gated_delta_rule. For each
 * value head and token, with a state S of [V, K]:
 *
 *     S = exp(g) S;   u = beta (v - S k);   S = S + u k^T;   o = scale S q
 *
 * The arithmetic is float32 on the FMA units, for any dtypes and strides. gdn.cu chooses this
 * kernel for decode, speculative drafts, and all that the chunked form cannot take.
 *
 * A block of 8 warps keeps a strip of 64 rows of one head's state in registers for the whole
 * sequence, with each row spread over 8 lanes. If K is above 128 it is 32 rows, over 16 lanes. Each
 * warp prepares one of the next 8 tokens in shared memory, and stores that token's output once the
 * block has run all 8. */
#include "cuda/device/bf16x2.cuh"
#include "cuda/device/fast_divisor.cuh"
#include "cuda/launch.cuh"
#include "cuda/recurrent/gdn_rule.cuh"
#include "cuda/recurrent/stochastic.cuh"
#include "cuda/rowwise/norm.cuh"

constexpr int WARPS = CONV_WARPS, THREADS = WARPS * WARP, BLOCKS_PER_SM = 3;
constexpr int ROWS = 2, VEC4S = 4; /* Of the state, per thread */
constexpr int MIN_ROW_LANES = 8, KEY_VEC4S = TW_GDN_MAX_HEAD_DIM / VEC4;

static __host__ __device__ int lanes_per_row(int key_dim) {
    return key_dim <= MIN_ROW_LANES * VEC4S * VEC4 ? MIN_ROW_LANES : 2 * MIN_ROW_LANES;
}

static __host__ __device__ int strip_rows(int key_dim) {
    return ROWS * THREADS / MIN_ROW_LANES >> (lanes_per_row(key_dim) > MIN_ROW_LANES);
}

struct prepared_token {
    float4 k[KEY_VEC4S], q[KEY_VEC4S];                    /* Normalised, and q also scaled */
    float4 values[ROWS * THREADS / MIN_ROW_LANES / VEC4]; /* The strip's v, and then its output. */
    int64_t checkpoint;
    float decay, beta;
};

constexpr int MAX_DENSE_KEY_DIM = MIN_ROW_LANES * VEC4S * VEC4;

/* One thread's part of a strip. TOKENS and STATE are the dtypes of dense tensors, or ANY_LAYOUT. */
template <tw_dtype TOKENS, tw_dtype STATE> struct recurrent_thread {
    static constexpr bool DENSE = STATE != ANY_LAYOUT;
    const gdn_call &c;
    const tw_placement seq;
    const head_index head;
    const int first_row;
    const int lane = threadIdx.x % WARP, lanes = DENSE ? MIN_ROW_LANES : lanes_per_row(c.key_dim);
    const int end_row = min(first_row + strip_rows(c.key_dim), c.value_dim);
    const int value_head = c.value_head(head);
    float4 state[ROWS * VEC4S];

    /* The thread's r-th row in the strip. A warp's rows are adjacent, which suits transposed
     * states. */
    __device__ int row(int r) const {
        return (threadIdx.x / WARP * ROWS + r) * (WARP / lanes) + lane / lanes;
    }
    __device__ int vec4_index(int i) const { return i * lanes + lane % lanes; }

    __device__ float_row state_row(int64_t slot, int r) const {
        const bool exists = slot >= 0 && first_row + row(r) < end_row;
        return row_of(c.states.at(slot, value_head), first_row + row(r), exists ? c.key_dim : 0);
    }

    __device__ float row_sum(float x) const {
        x = lanes_sum(x, MIN_ROW_LANES);
        return lanes == MIN_ROW_LANES ? x : x + __shfl_xor_sync(~0u, x, MIN_ROW_LANES);
    }

    __device__ void prepare(prepared_token &to, int token) const {
        constexpr int LANE_VEC4S = (DENSE ? MAX_DENSE_KEY_DIM / VEC4 : KEY_VEC4S) / WARP;
        const head_index key_head = {head.key_head};
        fetched_vec4 k[LANE_VEC4S], q[LANE_VEC4S];
#pragma unroll
        for (int i = 0; i < LANE_VEC4S; i++) {
            k[i] = fetch_vec4<TOKENS>(head_row(c.k, key_head, token, c.key_dim),
                                      (i * WARP + lane) * VEC4);
            q[i] = fetch_vec4<TOKENS>(head_row(c.q, key_head, token, c.key_dim),
                                      (i * WARP + lane) * VEC4);
        }
        const fetched_vec4 v =
            fetch_vec4<TOKENS>(head_row(c.v, head, token, end_row), first_row + lane * VEC4);
        const gates gate = read_gates(c, head, token);
        const int64_t checkpoint = tw_further_write(&c.batch, &seq, token);

        float k_squares = 0, q_squares = 0;
#pragma unroll
        for (int i = 0; i < LANE_VEC4S; i++) {
            k_squares = add_dot(k_squares, widen(k[i]), widen(k[i]));
            q_squares = add_dot(q_squares, widen(q[i]), widen(q[i]));
        }
        const float rk = inverse_norm(c, lanes_sum(k_squares, WARP));
        const float rq = inverse_norm(c, lanes_sum(q_squares, WARP)) * c.scale;
#pragma unroll
        for (int i = 0; i < LANE_VEC4S; i++) {
            to.k[i * WARP + lane] = widen(k[i]) * rk;
            to.q[i * WARP + lane] = widen(q[i]) * rq;
        }
        if (lane < TW_COUNT(to.values))
            to.values[lane] = widen(v);
        if (lane == 0) {
            to.checkpoint = checkpoint;
            to.decay = expf(gate.g);
            to.beta = gate.beta;
        }
    }

    /* Takes the state through one token, and replaces the token's v with its output. */
    __device__ void update(prepared_token &token) {
        float *values = (float *)token.values;
        float4 k[VEC4S];
#pragma unroll
        for (int i = 0; i < VEC4S; i++)
            k[i] = token.k[vec4_index(i)];
        float outputs[ROWS] = {};
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            float sk = 0;
#pragma unroll
            for (int i = 0; i < VEC4S; i++) {
                state[r * VEC4S + i] = state[r * VEC4S + i] * token.decay;
                sk = add_dot(sk, state[r * VEC4S + i], k[i]);
            }
            const float u = token.beta * (values[row(r)] - row_sum(sk));
#pragma unroll
            for (int i = 0; i < VEC4S; i++) {
                state[r * VEC4S + i] = multiply_add(u, k[i], state[r * VEC4S + i]);
                outputs[r] = add_dot(outputs[r], state[r * VEC4S + i], token.q[vec4_index(i)]);
            }
            outputs[r] = row_sum(outputs[r]);
        }
        __syncwarp();
#pragma unroll
        for (int r = 0; r < ROWS; r++)
            if (lane % lanes == 0)
                values[row(r)] = outputs[r];
    }

    __device__ void store_output(int token, float4 values) const {
        store_vec4<TOKENS>(head_row(c.out, head, token, end_row), first_row + lane * VEC4, values);
    }

    /* Calls f(vec4, r, column) for each of the thread's vec4s of the state. */
    template <typename F> __device__ void for_each_vec4(F f) {
#pragma unroll
        for (int r = 0; r < ROWS; r++)
#pragma unroll
            for (int i = 0; i < VEC4S; i++)
                f(state[r * VEC4S + i], r, vec4_index(i) * VEC4);
    }

    __device__ void run() {
        __shared__ prepared_token tokens[WARPS];
        uint32_t counter = 0;
        const int warp = warp_index();
        const tw_dtype stored = STATE == ANY_LAYOUT ? c.states.first.dtype : STATE;
        for (int r = 0; r < ROWS; r++) { /* Addresses are computed before the PDL wait. */
            char *address = state_row(seq.initial_slot, r).data;
            pin(address);
        }
        pdl_wait_and_trigger();
        /* The state is widened only after the first tokens are prepared, so those loads overlap. */
        for_each_vec4([&](float4 &s, int r, int column) {
            s = bit_cast<float4>(fetch_vec4<STATE>(state_row(seq.initial_slot, r), column).bits);
        });
#pragma unroll 1
        for (int left = seq.tokens; left > 0; left -= WARPS) {
            const int first = seq.first_token + (seq.tokens - left);
            if (warp < left)
                prepare(tokens[warp], first + warp);
            if (left == seq.tokens && stored != TW_FLOAT32) {
                for_each_vec4([&](float4 &s, int, int) {
                    if (DENSE) /* These are 0 already, which the compiler cannot see. */
                        s.z = s.w = 0;
                    s = widen({bit_cast<uint4>(s), stored});
                });
                counter = dither::read_counter(stored, state[0].x);
            }
            __syncthreads();
#pragma unroll 1
            for (int t = 0; t < min(left, WARPS); t++) {
                update(tokens[t]);
                /* Save to the token's checkpoint, and at the end to the sequence's slot. */
#pragma unroll 1
                for (int64_t slot = tokens[t].checkpoint, last = t + 1 == left ? seq.slot : -1;
                     slot >= 0 || last >= 0; slot = last, last = -1)
                    if (slot >= 0) {
                        dither rounding(stored, state,
                                        tw_is_slow_step(tokens[t].decay, tokens[t].beta), counter);
                        for_each_vec4([&](float4 &s, int r, int column) {
                            rounding.store<STATE>(state_row(slot, r), column, s);
                        });
                    }
            }
            __syncthreads();
            if (warp < left && lane < TW_COUNT(tokens->values))
                store_output(first + warp, tokens[warp].values[lane]);
        }
    }

    __device__ void zero_outputs() const {
        for (int64_t t = warp_index(); t < seq.tokens; t += WARPS)
            store_output(seq.first_token + (int)t, {});
    }
};

struct recurrent_params {
    int strips;               /* Per head */
    fast_divisor head_blocks; /* Per head: `strips`, or 1 if a block runs them in turn */
    fast_divisor members;
    int early_sequences; /* So many sequences, about one block per SM, prefetch their states. */
    bool normalises;
    convolution conv; /* Blocks after those of the heads save this convolution's windows. */

    /* gdn_call::head_at for this block. A decode block is so short that divisions would show. */
    __device__ head_index own_head() const {
        const int head = head_blocks.quotient(blockIdx.x);
        return {members.quotient(head), members.remainder(head)};
    }
};

/* Prefetches the state into L2 before the PDL wait. The table may not be written yet, so this reads
 * the index tensors. */
static __device__ __forceinline__ void prefetch_state(const gdn_call &c,
                                                      const recurrent_params &params, int number) {
    constexpr int ROW_LINES = MAX_DENSE_KEY_DIM * sizeof(float) / CACHE_LINE;
    tw_placement seq;
    if (number >= c.batch.count || blockIdx.x >= c.value_heads * params.head_blocks.divisor ||
        tw_read_sequence(&c.batch, number, &seq).kind || seq.initial_slot < 0 ||
        seq.tokens > c.batch.max_recurrent_tokens)
        return;
    const head_index head = params.own_head();
    const tw_matrix state = c.states.at(seq.initial_slot, c.value_head(head));
    const int rows = strip_rows(MAX_DENSE_KEY_DIM), byte = threadIdx.x % ROW_LINES * CACHE_LINE;
#pragma unroll 1
    for (int row = params.head_blocks.remainder(blockIdx.x) * rows + threadIdx.x / ROW_LINES;
         row < c.value_dim && byte < c.key_dim * state.column_stride;
         row += params.head_blocks.divisor * rows)
        prefetch_to_l2(tw_matrix_at(&state, row, 0) + byte);
}

template <tw_dtype TOKENS, tw_dtype STATE>
static __global__ void __launch_bounds__(THREADS, STATE == ANY_LAYOUT ? 2 : BLOCKS_PER_SM)
    gdn_recurrent_kernel(const __grid_constant__ gdn_call c,
                         const __grid_constant__ recurrent_params params) {
    const int number = blockIdx.z * gridDim.y + blockIdx.y;
    if (STATE != ANY_LAYOUT && number < params.early_sequences)
        prefetch_state(c, params, number);
    /* Without a table every sequence has a state, and in the early ones `run` waits once it has the
     * addresses. The others wait at once, since a late trigger would delay the next kernel. */
    const int past_heads = (int)blockIdx.x - c.value_heads * params.head_blocks.divisor;
    if (c.batch.table || past_heads >= 0 || number >= params.early_sequences)
        pdl_wait_and_trigger();
    if (number >= sequence_count(c.batch))
        return;
    const sequence seq = sequence_at(c.batch, number);
    if (past_heads >= 0) {
        conv_thread<ANY_LAYOUT>(params.conv, seq, past_heads).save_windows(c.batch);
        return;
    }
    if (seq.chunked || seq.tokens == 0)
        return pdl_wait_and_trigger();
    const head_index head = params.own_head();
#pragma unroll 1
    for (int strip = params.head_blocks.remainder(blockIdx.x); strip < params.strips;
         strip += params.head_blocks.divisor) {
        recurrent_thread<TOKENS, STATE> rows = {c, seq, head, strip * strip_rows(c.key_dim)};
        if (seq.slot < 0)
            rows.zero_outputs();
        else
            rows.run();
    }
    if (!params.normalises || seq.slot < 0)
        return;
    __syncwarp(); /* The warp reads back only outputs that it stored itself. */
#pragma unroll 1
    for (int64_t t = warp_index(); t < seq.tokens; t += WARPS) {
        const float_row out = head_row(c.out, head, seq.first_token + t, c.value_dim);
        normalise_row<TOKENS>(c.norm, out, head_row(c.z, head, seq.first_token + t, c.value_dim),
                              out);
    }
}

tw_status tw_gdn_recurrent(const tw_gpu *gpu, const gdn_call &call, const convolution *conv,
                           bool normalises) {
    const bool dense = call.key_dim <= MAX_DENSE_KEY_DIM &&
                       are_dense(TW_BFLOAT16, call.q, call.key_dim) &&
                       are_dense(TW_BFLOAT16, call.k, call.key_dim) &&
                       are_dense(TW_BFLOAT16, call.v, call.value_dim) &&
                       are_dense(TW_BFLOAT16, call.out, call.value_dim) &&
                       (!normalises || are_dense(TW_BFLOAT16, call.z, call.value_dim));
    const bool dense_bf16 = dense && are_dense(TW_BFLOAT16, call.states, call.key_dim);
    /* Decode with bfloat16 states is bound by instruction issue. From 2.5 waves of heads on,
     * sharing a block's set-up among a head's strips saves more than the longer last wave costs. */
    const bool has_many_heads =
        dense_bf16 && call.batch.tokens <= call.batch.count &&
        2 * call.batch.tokens * call.value_heads >= 5 * BLOCKS_PER_SM * gpu->multiprocessors;
    const int strips = (int)tw_ceil_div(call.value_dim, strip_rows(call.key_dim));
    const int head_blocks = normalises || has_many_heads ? 1 : strips;
    const unsigned blocks = call.value_heads * head_blocks, count = sequence_count(call.batch);
    const recurrent_params params = {strips,
                                     fast_divisor(head_blocks),
                                     fast_divisor(call.members),
                                     (int)tw_ceil_div(gpu->multiprocessors, blocks),
                                     normalises,
                                     conv ? *conv : convolution{}};
    /* Blocks that run together have neighbouring states, which memory serves faster. */
    const unsigned layers = tw_ceil_div(count, UINT16_MAX);
    const dim3 grid(blocks + channel_blocks(params.conv), tw_ceil_div(count, layers), layers);
    const auto kernel = dense && are_dense(TW_FLOAT32, call.states, call.key_dim)
                            ? gdn_recurrent_kernel<TW_BFLOAT16, TW_FLOAT32>
                        : dense_bf16 ? gdn_recurrent_kernel<TW_BFLOAT16, TW_BFLOAT16>
                                     : gdn_recurrent_kernel<ANY_LAYOUT, ANY_LAYOUT>;
    return launch_pdl(gpu, call.stream, kernel, {grid, WARPS}, call, params);
}
