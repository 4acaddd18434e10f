/* The chunk loop of the gated delta rule. It carries the state S [V, K] through a sequence's chunks
 * of 32 tokens in order, and writes the outputs. For each chunk, with T, P and the per-token
 * factors from gdn_prepare.cu (gdn_chunk.cuh defines them):
 *
 *     R = beta (V - gamma rk (K S^T))              the residual against the old state
 *     U = T R                                      what each token writes
 *     O = gamma rq (Q S^T) + P U
 *     S = gamma_last S + (w U)^T K
 *
 * This fuses the state update with the output, so no chunk's state goes to memory unless a
 * checkpoint asks for it. Rows of S are independent, so a block takes a strip of 64 rows of one
 * head through one segment, which is usually the whole sequence. A sequence that is cut into
 * segments is scanned twice, first to find each segment's map S -> S M + N (gdn_join.cu).
 *
 * The kernel is warp-specialised. Two producer warps load each chunk into a pipeline of shared
 * memory (gdn_scan_pipeline.cuh). Four consumer warps keep 16 rows by 128 columns of S each in
 * float32 accumulators, and run `chunk_loop` below, whose body is in gdn_scan_warp.cuh. MMA
 * operands are bfloat16, and in a hi-lo chunk, which needs more precision, S and w U are each the
 * sum of two. Hopper uses wgmma and the TMA, and other GPUs mma.sync and cp.async. gdn.cu chooses
 * this kernel for prefill in bfloat16 with K from 16 to 128. */
#include "cuda/device/bf16x2.cuh"
#include "cuda/launch.cuh"
#include "cuda/recurrent/gdn_scan_warp.cuh"
#include "cuda/tensor_map.cuh"

/* Runs chunks from position `from`, which it advances, until the job's end, a checkpoint or a chunk
 * of the other precision. Returns the checkpoint's slot or -1. Plain and hi-lo chunks
 * have separate loops, so that each has all the registers. */
template <bool OUTPUTS, bool HI_LO, bool WGMMA>
static __device__ __forceinline__ int64_t chunk_loop(scan_warp<WGMMA> &consumer,
                                                     scan_pipeline &pipeline, const chunked_call &c,
                                                     const scan_job &job, bool uses_tma,
                                                     int &from) {
    consumer.lane = fresh_lane();
    const int lane_row = consumer.first_row(), row = job.first_row + lane_row;
    const int64_t token = (int64_t)job.seq.first_token + from + consumer.token_in(0);
    char *out = head_row(c.out, c.head_at(job.head), token, 0).data + row * sizeof(nv_bfloat16);
    /* No MMA is in flight, but without this wait ptxas copies the state in each chunk. */
    if constexpr (WGMMA)
        wgmma_wait(consumer.state);
    chunk_header header;
#pragma unroll 1
    do {
        pipeline.consumer_wait();
        const scan_stage &stage = pipeline.buffer();
        header = bit_cast<chunk_header>(opaque(bit_cast<uint4>(stage.headers[0])));
        const bf16_fragments<STATE_BLOCKS> state_bf16(consumer.state);
        const int tokens = HI_LO ? -header.signed_tokens : header.signed_tokens;
        /* A negative count marks a chunk of the other precision. A chunk that came by cp.async
         * needs a proxy fence before wgmma reads it. */
        if (!uses_tma || tokens < CHUNK) {
            if (tokens < 0)
                return -1;
            if constexpr (WGMMA)
                fence_proxy_async();
        }
        const int stored = row < c.value_dim ? tokens : 0;
        if constexpr (HI_LO)
            consumer.template process_hi_lo_chunk<OUTPUTS>(
                stage, state_bf16, header.decay, lane_row, out, c.out.token_stride, stored);
        else
            consumer.template process_chunk<OUTPUTS>(stage, state_bf16, header.decay, lane_row, out,
                                                     c.out.token_stride, stored);
        /* This is consumer_release, but with a lane index that is already in a register. */
        __syncwarp();
        if (consumer.lane == 0)
            mbarrier_arrive(pipeline.empty());
        pipeline.advance();
        from += tokens;
        out += tokens * c.out.token_stride;
    } while (from < job.end && (!OUTPUTS || header.checkpoint < 0));
    return OUTPUTS ? header.checkpoint : -1;
}

/* The consumers' work for one job: loads the state, runs the chunks, and stores the state at each
 * checkpoint and at the end. */
template <bool WGMMA, tw_dtype STATE>
static __device__ __forceinline__ void scan_segment(scan_pipeline &pipeline, const chunked_call &c,
                                                    const scan_job &job, bool uses_tma,
                                                    bool second) {
    scan_warp<WGMMA> consumer;
    int row; /* The lane's row of the state in loads and stores, which follow transpose_2x2 */
    bool exists;
    const auto find_row = [&] {
        consumer.lane = fresh_lane();
        row = job.first_row + consumer.first_row() + consumer.lane % 2;
        exists = job.identity || row < c.value_dim;
    };
    const auto in_pool = [&](int64_t slot) {
        return row_of(c.states.at(slot, c.value_head(c.head_at(job.head))), row,
                      exists && slot >= 0 ? c.key_dim : 0);
    };
    const auto in_transition = [&](int from) {
        float *transition = c.transition_at(job.head, job.seq.first_token + from);
        return float_row{(char *)(transition + (row + (job.identity ? c.value_dim : 0)) * PADDED_K),
                         sizeof(float), TW_FLOAT32, exists ? PADDED_K : 0};
    };
    find_row();
    float_row initial = second ? in_transition(job.begin - c.batch.segment_tokens)
                               : in_pool(job.begin == 0 ? job.seq.initial_slot : -1);
    pin(initial.data);
    pdl_wait_and_trigger();
    consumer.template load_state<STATE>(initial, job.identity ? row : -1);
    for (int from = job.begin; from < job.end;) {
        pipeline.consumer_wait();
        const auto take = [&]<bool HI_LO>() {
            return job.outputs
                       ? chunk_loop<true, HI_LO>(consumer, pipeline, c, job, uses_tma, from)
                       : chunk_loop<false, HI_LO>(consumer, pipeline, c, job, uses_tma, from);
        };
        const int64_t checkpoint = pipeline.buffer().headers[0].is_hi_lo()
                                       ? take.template operator()<true>()
                                       : take.template operator()<false>();
        const bool ends_sequence = from == job.seq.tokens,
                   ends_transition = from == job.end && !second;
        /* Store 0 is the checkpoint, and store 1 the sequence's last state or the transition. */
#pragma unroll 1
        for (int i = checkpoint < 0; i < 1 + (ends_sequence || ends_transition); i++) {
            find_row();
            consumer.template store_state<STATE>(i == 0 || ends_sequence
                                                     ? in_pool(i == 0 ? checkpoint : job.seq.slot)
                                                     : in_transition(job.begin));
        }
    }
}

struct scan_shape {
    int stages;
    int value_strips, strips; /* Per head. The strips after value_strips are rows of M. */
    bool second;
};

/* Calls take(job) for each of the block's segments. The first scan completes each sequence's first
 * segment, whose N is thus its true last state, and finds the transitions of all others but the
 * last. The second scan completes every segment but the first. */
template <typename Take>
static __device__ __forceinline__ void for_each_job(const chunked_call &c, const scan_shape &shape,
                                                    Take take) {
    const int strip = blockIdx.x % shape.strips;
    const bool identity = strip >= shape.value_strips;
#pragma unroll 1
    for (int i = blockIdx.y; i < c.segment_count(); i += gridDim.y) {
        const segment part = c.segment_at(i);
        const sequence seq = sequence_at(c.batch, part.sequence);
        const int from = part.number * c.batch.segment_tokens;
        const scan_job job = {seq,
                              (int)blockIdx.x / shape.strips,
                              from,
                              from + min(seq.tokens - from, c.batch.segment_tokens),
                              (strip - (identity ? shape.value_strips : 0)) * STRIP,
                              shape.second || from == 0,
                              identity};
        /* The first scan needs no M for a first segment, and nothing for a last one. */
        const bool skips = shape.second ? from == 0 : from == 0 ? identity : job.end == seq.tokens;
        if (!skips)
            take(job);
    }
}

/* Prefetches the initial state into L2 while the prepare kernel is still running. Without a table
 * there is one sequence, in slot 0. */
static __device__ __forceinline__ void prefetch_state(const chunked_call &c,
                                                      const scan_shape &shape) {
    constexpr int LINE_COLUMNS = CACHE_LINE / sizeof(float), ROW_LINES = PADDED_K / LINE_COLUMNS;
    const int row = blockIdx.x % shape.strips * STRIP + threadIdx.x / ROW_LINES,
              column = threadIdx.x % ROW_LINES * LINE_COLUMNS;
    if (c.batch.table || shape.second || blockIdx.y > 0 || row >= c.value_dim ||
        column >= c.key_dim)
        return;
    const tw_matrix state = c.states.at(0, c.value_head(c.head_at(blockIdx.x / shape.strips)));
    prefetch_to_l2(tw_matrix_at(&state, row, column));
}

/* With wgmma the producers give registers to the consumers (setmaxnreg), or ptxas would serialise
 * the MMAs. That takes whole warpgroups, so two more warps are launched, which do nothing else. */
static constexpr __host__ __device__ int block_warps(bool wgmma) {
    return CONSUMER_WARPS + (wgmma ? WARPGROUP_WARPS : PRODUCER_WARPS);
}

template <bool WGMMA, tw_dtype STATE>
static __global__ void __launch_bounds__(block_warps(WGMMA) * WARP, 2)
    gdn_chunk_scan_kernel(const __grid_constant__ chunked_call c,
                          const __grid_constant__ scan_tensor_maps maps, const scan_shape shape) {
    if constexpr (IS_HOPPER || !WGMMA) {
        constexpr int PRODUCER_REGISTERS = 56;
        scan_pipeline pipeline = {dynamic_shared(), shape.stages};
        pipeline.initialise();
        if (maps.exist && threadIdx.x < offsetof(scan_tensor_maps, exist) / sizeof(CUtensorMap))
            prefetch_tensor_map(&maps.k + threadIdx.x);
        prefetch_state(c, shape);
        if (c.batch.table) /* Without a table, the first job is located before the PDL wait. */
            pdl_wait_and_trigger();
        if (const int warp = warp_index(); warp < CONSUMER_WARPS) {
            if constexpr (WGMMA)
                setmaxnreg_inc<2 * 128 - PRODUCER_REGISTERS>();
            for_each_job(c, shape, [&](const scan_job &job) {
                scan_segment<WGMMA, STATE>(pipeline, c, job, maps.exist, shape.second);
            });
        } else {
            if constexpr (WGMMA)
                setmaxnreg_dec<PRODUCER_REGISTERS>();
            if (warp < CONSUMER_WARPS + PRODUCER_WARPS)
                for_each_job(c, shape, [&](const scan_job &job) {
                    pdl_wait_and_trigger();
                    produce_chunks<WGMMA>(pipeline, c, maps, job,
                                          threadIdx.x - CONSUMER_WARPS * WARP);
                });
            cp_async_wait_all();
        }
        pdl_wait_and_trigger(); /* For warps that had no job. */
    }
}

/* Cutting a sequence more than doubles the work, so it takes at least 4 segments to gain. Several
 * short sequences fill the GPU by themselves. */
int tw_gdn_segment_tokens(const tw_gpu *gpu, const gdn_call &call) {
    constexpr int MIN_SEQUENCE_TOKENS = 2048, MIN_SEGMENT_TOKENS = 256, MIN_SEGMENTS = 4,
                  MAX_SEGMENTS = 16;
    const int64_t tokens = call.batch.tokens;
    const int64_t blocks = call.value_heads * tw_ceil_div(call.value_dim, STRIP);
    const int64_t segments =
        tw_min(gpu->multiprocessors / blocks, tw_min(tokens / MIN_SEGMENT_TOKENS, MAX_SEGMENTS));
    return tokens < MIN_SEQUENCE_TOKENS * tw_min(call.batch.count, segments) ||
                   segments < MIN_SEGMENTS
               ? INT32_MAX
               : (int)tw_round_up(tw_ceil_div(tokens, segments), CHUNK);
}

static int max_stages(int architecture) {
    return has_large_shared(architecture) ? 8 : 3;
}

static tw_status make_tensor_maps(scan_tensor_maps *maps, const chunked_call &c) {
    const int64_t tokens = c.batch.tokens, row = sizeof(prepared_row);
    const auto heads = [&](const tw_heads &h, int width, int members) {
        return tw_mapped_stack{h.data,         2 * width,         tokens,  c.key_heads,
                               h.token_stride, h.key_head_stride, members, h.member_stride};
    };
    const tw_mapped_stack k = heads(c.k, c.key_dim, 1), q = heads(c.q, c.key_dim, 1),
                          v = heads(c.v, c.value_dim, c.members);
    const tw_mapped_stack prepared = {
        (const char *)c.prepared, row, tokens, c.value_heads, row, tokens * row, 1};
    maps->exist = tokens >= CHUNK && tw_can_map(k) && tw_can_map(q) && tw_can_map(v);
    if (!maps->exist)
        return TW_OK;
    TW_TRY(tw_map_tiles(&maps->k, k, SWIZZLED_ROW_BYTES, CHUNK, true));
    TW_TRY(tw_map_tiles(&maps->q, q, SWIZZLED_ROW_BYTES, CHUNK, true));
    TW_TRY(tw_map_tiles(&maps->v, v, SWIZZLED_ROW_BYTES, CHUNK, true));
    TW_TRY(tw_map_tiles(&maps->prepared, prepared, SWIZZLED_ROW_BYTES, CHUNK, true));
    return tw_map_tiles(&maps->factors, prepared, VEC8_BYTES, CHUNK, false);
}

template <bool WGMMA> static auto kernel_for(const chunked_call &call) {
    return are_dense(TW_FLOAT32, call.states, call.key_dim)
               ? gdn_chunk_scan_kernel<WGMMA, TW_FLOAT32>
               : gdn_chunk_scan_kernel<WGMMA, ANY_LAYOUT>;
}

tw_status tw_gdn_scan_chunks(const tw_gpu *gpu, const chunked_call &call, bool second) {
    const int value_strips = (int)tw_ceil_div(call.value_dim, STRIP),
              strips = value_strips + (call.transitions && !second ? PADDED_K / STRIP : 0);
    const int columns = call.value_heads * strips, rows = segment_grid_rows(gpu, call, columns);
    /* With SMs to spare, 8 stages take so much shared memory that no two blocks share an SM. */
    const bool shares_sms = columns * rows > gpu->multiprocessors;
    const int stages = min(max_stages(gpu->architecture), shares_sms ? 4 : 8);
    const auto kernel = gpu->wgmma ? kernel_for<true>(call) : kernel_for<false>(call);
    scan_tensor_maps maps = {};
    if (gpu->wgmma)
        TW_TRY(make_tensor_maps(&maps, call));
    TW_TRY(allow_shared_bytes(kernel, scan_pipeline::bytes(max_stages(gpu->native_architecture))));
    return launch_pdl(
        gpu, call.stream, kernel,
        {dim3(columns, rows), block_warps(gpu->wgmma), (size_t)scan_pipeline::bytes(stages)}, call,
        maps, scan_shape{stages, value_strips, strips, second});
}
