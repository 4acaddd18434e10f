/* The chunks of a segment in order. Rows of the state are independent, so each warp keeps 16 of
 * them in its accumulators and waits for no other.
 *
 * Every product is transposed, with those rows on the left and the chunk's tokens as columns. One
 * product's result is then the next one's left operand, and never leaves the registers. Rows g and
 * g + 8 of an mma are rows 2 g and 2 g + 1 of the warp's, which are neighbours in v and out. */
#include "cuda/gdn/scan_ring.cuh"
#include "cuda/launch.cuh"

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
        }
    }
};

struct scanner {
    const int lane = threadIdx.x % WARP;
    float4 state[STATE_BLOCKS];

    /* sums += left right^T, where `right` has a row for each token. A square one is triangular. */
    template <int BLOCKS>
    __device__ void add_product(token_sums &sums, const left_operand<BLOCKS> &left,
                                const void *right, int pitch) const {
        const unsigned own =
            shared_address(right) + (lane / 16 * 8 + lane % 8) * pitch + lane / 8 % 2 * PIECE;
#pragma unroll
        for (int step = 0; step < BLOCKS / 2; step++)
#pragma unroll
            for (int n = BLOCKS == TOKEN_BLOCKS ? 2 * step : 0; n < TOKEN_BLOCKS; n += 2) {
                const uint4 b = load_matrices(own + 8 * n * pitch + 2 * step * PIECE);
                mma<nv_bfloat16>(sums[n], left.steps[step], {b.x, b.y});
                mma<nv_bfloat16>(sums[n + 1], left.steps[step], {b.z, b.w});
            }
    }

    /* S += (w U)^T K */
    __device__ void add_writes(const left_operand<TOKEN_BLOCKS> &writes, const scan_stage &stage) {
        const unsigned own = shared_address(stage.k[lane % 16]) + lane / 16 * PIECE;
#pragma unroll
        for (int n = 0; n < STATE_BLOCKS; n += 2)
#pragma unroll
            for (int step = 0; step < TOKEN_BLOCKS / 2; step++) {
                const uint4 b =
                    load_matrices_turned(own + 16 * step * sizeof stage.k[0] + n * PIECE);
                mma<nv_bfloat16>(state[n], writes.steps[step], {b.x, b.y});
                mma<nv_bfloat16>(state[n + 1], writes.steps[step], {b.z, b.w});
            }
    }

    /* The first of the lane's two tokens in a block. */
    __device__ int token_in(int block) const { return 8 * block + 2 * (lane % 4); }

    __device__ float4 factors_of(const scan_stage &stage, int block,
                                 float token_factors::*which) const {
        const token_factors first = stage.terms[token_in(block)].factors,
                            second = stage.terms[token_in(block) + 1].factors;
        return {first.*which, second.*which, first.*which, second.*which};
    }

    /* `pair` is the lane's first row in the block's strip, and `out` that of the first token. */
    template <bool OUTPUTS>
    __device__ void take_chunk(const scan_stage &stage, float decay, int pair, char *out,
                               int64_t out_stride, int out_tokens) {
        const left_operand rounded(state);
        token_sums residuals = {}, updates = {}, outputs = {};
        add_product(residuals, rounded, stage.k, sizeof stage.k[0]);
        if constexpr (OUTPUTS)
            add_product(outputs, rounded, stage.q, sizeof stage.q[0]);
#pragma unroll
        for (int n = 0; n < TOKEN_BLOCKS; n++) {
            const float2 first = widen<nv_bfloat16>(*(const uint32_t *)&stage.v[token_in(n)][pair]);
            const float2 second =
                widen<nv_bfloat16>(*(const uint32_t *)&stage.v[token_in(n) + 1][pair]);
            const float4 values = {first.x, second.x, first.y, second.y};
            residuals[n] = multiply_add(residuals[n], factors_of(stage, n, &token_factors::read_k),
                                        values * factors_of(stage, n, &token_factors::beta));
        }
        add_product(updates, left_operand(residuals), stage.terms->inverse, sizeof(token_terms));
        if constexpr (OUTPUTS) {
#pragma unroll
            for (int n = 0; n < TOKEN_BLOCKS; n++)
                outputs[n] = outputs[n] * factors_of(stage, n, &token_factors::read_q);
            add_product(outputs, left_operand(updates), stage.terms->attention,
                        sizeof(token_terms));
        }
#pragma unroll
        for (int n = 0; n < TOKEN_BLOCKS; n++)
            updates[n] = updates[n] * factors_of(stage, n, &token_factors::write);
#pragma unroll
        for (float4 &sums : state)
            sums = sums * decay;
        add_writes(left_operand(updates), stage);
        if constexpr (OUTPUTS) {
#pragma unroll
            for (int n = 0; n < TOKEN_BLOCKS; n++) {
                const float4 o = outputs[n];
                const int t = token_in(n);
                store_if(t < out_tokens, out + t * out_stride, narrow<nv_bfloat16>(o.x, o.z));
                store_if(t + 1 < out_tokens, out + (t + 1) * out_stride,
                         narrow<nv_bfloat16>(o.y, o.w));
            }
        }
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

/* Until a checkpoint or the job's end. Returns the checkpoint or -1, and moves `from` on. */
template <bool OUTPUTS>
static __device__ __forceinline__ int64_t take_chunks(scanner &rows, scan_ring &ring,
                                                      const chunked_call &c, const scan_job &job,
                                                      int pair, int &from) {
    const int row = job.first_row + pair;
    char *out =
        head_row(c.out, c.place(job.head), job.own.first_token, 0).data + row * sizeof(nv_bfloat16);
    chunk_header header;
#pragma unroll 1
    do {
        barrier_wait(ring.full(ring.place), ring.parity);
        const scan_stage &stage = ring.stage();
        header = *(const chunk_header *)((const char *)stage.terms + HEADER_AT);
        rows.take_chunk<OUTPUTS>(stage, header.decay, pair, out + from * c.out.token_stride,
                                 c.out.token_stride, row < c.value_dim ? header.tokens : 0);
        __syncwarp();
        if (rows.lane == 0)
            barrier_arrive(ring.empty(ring.place));
        ring.advance();
        from += header.tokens;
    } while (from < job.to && (!OUTPUTS || header.checkpoint < 0));
    return OUTPUTS ? header.checkpoint : -1;
}

template <tw_dtype STATE>
static __device__ __forceinline__ void scan_segment(scan_ring &ring, const chunked_call &c,
                                                    const scan_job &job, bool second) {
    scanner rows;
    const int pair = threadIdx.x / WARP * WARP_ROWS + rows.lane / 4 * 2;
    const int row = job.first_row + pair + rows.lane % 2; /* Of its traded quads */
    const bool exists = job.identity || row < c.value_dim;
    const auto in_pool = [&](int64_t slot) {
        return row_of(c.states.at(slot, c.value_head(c.place(job.head))), row,
                      exists && slot >= 0 ? c.key_dim : 0);
    };
    const auto in_map = [&](int from) {
        float *map = c.map_at(job.head, job.own.first_token + from);
        return float_row{(char *)(map + (row + (job.identity ? c.value_dim : 0)) * DEPTH),
                         sizeof(float), TW_FLOAT32, exists ? DEPTH : 0};
    };
    rows.load_state<STATE>(second ? in_map(job.from - c.batch.segment_tokens)
                                  : in_pool(job.from == 0 ? job.own.initial_slot : -1),
                           job.identity ? row : -1);
    for (int from = job.from; from < job.to;) {
        const int64_t checkpoint = job.outputs ? take_chunks<true>(rows, ring, c, job, pair, from)
                                               : take_chunks<false>(rows, ring, c, job, pair, from);
        const bool ends_sequence = from == job.own.tokens, ends_map = from == job.to && !second;
#pragma unroll 1
        for (int i = checkpoint < 0; i < 1 + (ends_sequence || ends_map); i++)
            rows.store_state<STATE>(i == 0 || ends_sequence
                                        ? in_pool(i == 0 ? checkpoint : job.own.slot)
                                        : in_map(job.from));
    }
}

struct scan_shape {
    int scanners, stages;
    int value_strips, strips; /* Of a head. Those past its values are M's. */
    bool second;
};

/* The first scan finishes each sequence's first segment, whose map is thus just its last state, and
 * finds the maps of the others but the last. */
template <tw_dtype STATE>
static __global__ void __launch_bounds__((MOST_SCANNERS + LOADERS) * WARP, 2)
    scan_kernel(const __grid_constant__ chunked_call c, const scan_shape shape) {
    scan_ring ring = {dynamic_shared(), shape.stages};
    ring.initialise(shape.scanners);
    take_turn();
    const int strip = blockIdx.x % shape.strips, rows = shape.scanners * WARP_ROWS;
    const bool identity = strip >= shape.value_strips, scans = (int)own_warp() < shape.scanners;
#pragma unroll 1
    for (int i = blockIdx.y; i < c.segment_count(); i += gridDim.y) {
        const segment part = c.segment_at(i);
        const sequence own = sequence_at(c.batch, part.sequence);
        const int from = part.number * c.batch.segment_tokens;
        const scan_job job = {own,
                              (int)blockIdx.x / shape.strips,
                              from,
                              from + min(own.tokens - from, c.batch.segment_tokens),
                              (strip - (identity ? shape.value_strips : 0)) * rows,
                              shape.second || from == 0,
                              identity};
        if (shape.second ? from == 0 : from == 0 ? identity : job.to == own.tokens)
            continue;
        if (scans)
            scan_segment<STATE>(ring, c, job, shape.second);
        else
            load_chunks(ring, c, job, rows, threadIdx.x - shape.scanners * WARP);
    }
    end_copy_group();
    wait_for_copies<0>();
}

/* Cutting more than doubles the work, so it takes at least 4 segments to gain. */
int tw_choose_segment_tokens(const tw_gpu *gpu, const gdn_call &call) {
    constexpr int FEWEST_TOKENS = 2048, SHORTEST = 256, FEWEST = 4, MOST = 16;
    const int64_t tokens = call.batch.tokens;
    const int64_t blocks =
        call.value_heads * tw_ceil_div(call.value_dim, MOST_SCANNERS * WARP_ROWS);
    const int64_t segments = tw_min(gpu->multiprocessors / blocks, tw_min(tokens / SHORTEST, MOST));
    return tokens < FEWEST_TOKENS || segments < FEWEST
               ? INT32_MAX
               : (int)tw_round_up(tw_ceil_div(tokens, segments), CHUNK);
}

/* sm_90 and sm_100 have 227 KiB for a block, and the others as little as 99. */
static int stages(int architecture) {
    return architecture == 90 || architecture / 10 == 10 ? MOST_STAGES : MOST_STAGES - 1;
}

/* Each scanner reads all of a stage, so where multiprocessors are left over, blocks are halved. */
tw_status tw_scan_chunks(const tw_gpu *gpu, const chunked_call &call, bool second) {
    const int64_t whole_blocks = (int64_t)call.most_segments * call.value_heads *
                                 tw_ceil_div(call.value_dim, MOST_SCANNERS * WARP_ROWS);
    const int scanners = MOST_SCANNERS / (2 * whole_blocks <= gpu->multiprocessors ? 2 : 1);
    const int rows = scanners * WARP_ROWS, value_strips = (int)tw_ceil_div(call.value_dim, rows);
    const scan_shape shape = {scanners, stages(gpu->architecture), value_strips,
                              value_strips + (call.maps && !second ? DEPTH / rows : 0), second};
    const int columns = call.value_heads * shape.strips;
    const auto kernel = are_dense(TW_FLOAT32, call.states, call.key_dim) ? scan_kernel<TW_FLOAT32>
                                                                         : scan_kernel<ANY_LAYOUT>;
    TW_TRY(allow_shared_bytes(kernel, scan_ring::bytes(stages(gpu->native_architecture))));
    return launch_early(gpu, call.stream, kernel,
                        {dim3(columns, segment_rows(gpu, call, columns)), scanners + LOADERS,
                         (size_t)scan_ring::bytes(shape.stages)},
                        call, shape);
}
