/* The GEMV for TW_CUDA_UNPACKED formats:
 *
 *     out^T [rows, 4 tokens] = epilogue(W [rows, K] x^T [K, 4 tokens])
 *
 * A block first rounds its tokens to int16 in shared memory, with a scale for each 32 columns. A
 * warp then takes one job after another: two rows, which in a GLU are gate's and up's. Each lane
 * unpacks every 32nd sub-block of both straight from global memory, and multiplies it on dp2a
 * (integer_dot.cuh). The loads are narrow, so the weights are prefetched to L2 an iteration
 * earlier. Rows that are too long for shared memory are taken in K blocks.
 *
 * Unlike gemv.cu, this does not use the tensor cores. They would spread a sub-block over four
 * lanes, and each would have to unpack its scales. plan.c always chooses this kernel for up to 4
 * tokens, and for more if its estimate is lowest. */
#include "cuda/device/async.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/integer_dot.cuh"
#include "cuda/launch.cuh"

constexpr int WARPS = 16, RESIDENT = 2, TOKENS = TW_UNPACKED_GEMV_TOKENS;
constexpr int MOST_JOBS = 256;       /* For one block. */
constexpr int MOST_SUB_BLOCKS = 512; /* Of all of a block's tokens together. */

struct gemv_schedule {
    /* Groups of 4 tokens. A block has one, and blocks that read the same rows are consecutive. */
    int token_groups;
    int jobs_each, longer_blocks; /* The first blocks of each group have one more job. */
    int k_block;                  /* In sub-blocks. */
    int row_bytes, step;          /* A step is the bytes of an iteration, or 32 sub-blocks. */
};

/* A warp's jobs, and the `count` sub-blocks from `first` that it multiplies at once. */
struct k_block {
    int first_job, end_job, tokens, first, count;
    const token_sub_block *x; /* [tokens][count] */
};

static __shared__ float totals[MOST_JOBS][2][TOKENS];

static __device__ __forceinline__ row_pair rows_of(const gemm_args &p, int job) {
    return {job, job + (p.gated ? 0 : (p.views[0].rows + 1) / 2)};
}

static __device__ __forceinline__ packed_row row_of(const gemm_args &p, const gemv_schedule &s,
                                                    const k_block &k, int job, int r) {
    const row_pair own = rows_of(p, job);
    const int row = min(r ? own.bottom : own.top, p.views[0].rows - 1);
    return {row_values(p.views[r], 0, row) + (unsigned)k.first / WARP * s.step, &p.views[r], 0, row,
            (unsigned)k.first};
}

/* Each half of a warp prefetches one of a job's rows to L2, an iteration at a time. The warp's jobs
 * have consecutive rows, so this runs on into the next job. */
struct prefetcher {
    const char *at;
    int left; /* The bytes up to the end of the warp's last row. */

    __device__ __forceinline__ prefetcher(const gemm_args &p, const gemv_schedule &s,
                                          const k_block &k, int job, int iteration) {
        const unsigned lane = threadIdx.x % WARP, r = lane / 16;
        at = row_of(p, s, k, job, r).values + (16 * iteration + lane % 16) * s.step / 16;
        const char *end =
            row_values(p.views[r], 0, row_of(p, s, k, k.end_job - 1, r).row) + s.row_bytes;
        left = (int)tw_max(tw_min(end - at, INT32_MAX), 0);
    }

    __device__ __forceinline__ void advance(int step) {
        if (left > 0)
            prefetch_to_l2(at);
        at += step, left -= step;
    }
};

/* Half of a warp prefetches a row's scales and zero points, which have tensors of their own. */
static __device__ __forceinline__ void prefetch_scales(const packed_row &row) {
    const row_tables t(row);
    const int64_t group = t.group_of(threadIdx.x % 16 * (t.last + 1) / 16);
    prefetch_to_l2(t.scales + group * t.scale_stride);
    if (t.zeros)
        prefetch_to_l2(t.zeros + group * t.zero_stride);
}

/* Adds one job's products to sums[row][token], which are still spread over the lanes. */
template <tw_format FORMAT>
static __device__ __forceinline__ void multiply(float (&sums)[2][TOKENS], const k_block &k,
                                                packed_row (&rows)[2], prefetcher &ahead) {
    constexpr int STEP = (int)tw_value_bytes(FORMAT, WARP * SUB_BLOCK);
    const unsigned lane = fresh_lane();
    const token_sub_block *x = k.x + lane;
    const row_tables top(rows[0]), bottom(rows[1]);
    if constexpr (tw_layout_of(FORMAT).grouped) {
        const tw_weight_view *view = lane < 16 ? rows[0].view : rows[1].view;
        prefetch_scales(
            {nullptr, view, 0, min((lane < 16 ? rows[0].row : rows[1].row) + 1, view->rows - 1)});
    }
#pragma unroll 1
    for (int left = k.count; left > 0; left -= WARP, x += WARP) {
        ahead.advance(STEP);
        if ((int)lane < left) {
            const sub_block w[] = {unpack<FORMAT>(rows[0], top, lane),
                                   unpack<FORMAT>(rows[1], bottom, lane)};
#pragma unroll
            for (int token = 0; token < TOKENS; token++) {
                if (token && token >= k.tokens)
                    break;
                const token_sub_block own = x[token * k.count];
#pragma unroll
                for (int r = 0; r < 2; r++)
                    sums[r][token] = add_dot<FORMAT>(sums[r][token], w[r], own);
            }
        }
#pragma unroll
        for (packed_row &row : rows)
            row.values += STEP, row.first += WARP;
    }
}

static __device__ __forceinline__ void run_jobs(const gemm_args &p, const gemv_schedule &s,
                                                const k_block &k, int blocks_first_job) {
#pragma unroll 1
    for (int job = k.first_job; job < k.end_job; job++) {
        packed_row rows[] = {row_of(p, s, k, job, 0), row_of(p, s, k, job, 1)};
#pragma unroll
        for (packed_row &row : rows) {
            pin(row.values); /* Or the address is rebuilt from its terms for each load. */
            __builtin_assume(__isGlobal(row.values));
        }
        prefetcher ahead(p, s, k, job, 1);
        float sums[2][TOKENS] = {};
        with_format_among<tw_is_unpacked_on_cuda>(
            p.views[0].format, [&]<tw_format FORMAT>() { multiply<FORMAT>(sums, k, rows, ahead); });
#pragma unroll
        for (int token = 0; token < TOKENS; token++) {
            if (token >= k.tokens)
                break;
            const float sum = warp_sums(sums[0][token], sums[1][token]);
            if (threadIdx.x % 16 == 0)
                totals[job - blocks_first_job][threadIdx.x / 16 % 2][token] += sum;
        }
    }
}

static __global__ void __launch_bounds__(WARPS *WARP, RESIDENT)
    gemv_unpacked_kernel(const __grid_constant__ gemm_args p,
                         const __grid_constant__ gemv_schedule s) {
    const unsigned warp = warp_index(), lane = threadIdx.x % WARP;
    const int first_token = blockIdx.x % s.token_groups * TOKENS,
              worker = blockIdx.x / s.token_groups, sub_blocks = p.views[0].columns / SUB_BLOCK;
    token_sub_block *x = (token_sub_block *)dynamic_shared();
    const int first_job = worker * s.jobs_each + min(worker, s.longer_blocks),
              jobs = s.jobs_each + (worker < s.longer_blocks);
    k_block k = {.first_job = first_job + (int)(warp * jobs / WARPS),
                 .end_job = first_job + (int)((warp + 1) * jobs / WARPS),
                 .tokens = min(p.tokens - first_token, TOKENS),
                 .x = x};
    static_assert(sizeof totals == WARPS * WARP * sizeof(float4));
    memset(totals[threadIdx.x / 2][threadIdx.x % 2], 0, sizeof(float4));
    if (k.first_job < k.end_job) { /* Before the PDL wait, prefetch only to L2, as in gemv.cu. */
        prefetcher(p, s, k, k.first_job, 0).advance(s.step);
        if (p.views[0].scales.data)
            prefetch_scales(row_of(p, s, k, k.first_job, lane / 16));
    }
    pdl_wait_and_trigger();
#pragma unroll 1
    for (; k.first < sub_blocks; k.first += s.k_block) {
        k.count = min(s.k_block, sub_blocks - k.first);
#pragma unroll 1
        for (int t = 0; t < k.tokens; t++)
            quantise_row(x + t * k.count, tw_matrix_at(&p.x, first_token + t, k.first * SUB_BLOCK),
                         p.x.dtype, k.count);
        __syncthreads();
        run_jobs(p, s, k, first_job);
        __syncthreads();
    }
    /* The epilogue takes 8 jobs in the `mma` layout, of whose 8 tokens the first 4 exist. */
#pragma unroll 1
    for (int job = threadIdx.x / 4; job < jobs; job += WARPS * WARP / 4) {
        const float *top = totals[job][0] + lane % 2 * 2, *bottom = top + TOKENS;
        float4 acc[] = {{top[0], top[1], bottom[0], bottom[1]}};
        const token_tile tokens = {0, first_token, k.tokens};
        const row_pair own = rows_of(p, first_job + job);
        if (p.direct_rows)
            apply_epilogue(p, tokens, own, acc);
        store_rows(p, tokens, own, p.direct_rows, 0, acc);
    }
}

tw_status tw_cuda_gemv_unpacked(const tw_gpu *gpu, const gemm_args &p) {
    const tw_weight_view &view = p.views[0];
    const int token_groups = (int)tw_ceil_div(p.tokens, TOKENS), tokens = min(p.tokens, TOKENS),
              jobs = p.gated ? view.rows : (int)tw_ceil_div(view.rows, 2),
              wave = max(RESIDENT * gpu->multiprocessors / token_groups, 1),
              workers = (int)tw_min(jobs, tw_round_up(tw_ceil_div(jobs, MOST_JOBS), wave));
    const gemv_schedule s = {
        .token_groups = token_groups,
        .jobs_each = jobs / workers,
        .longer_blocks = jobs % workers,
        .k_block = min(view.columns / SUB_BLOCK, MOST_SUB_BLOCKS / tokens / WARP * WARP),
        .row_bytes = (int)tw_value_bytes(view.format, view.columns),
        .step = (int)tw_value_bytes(view.format, WARP * SUB_BLOCK)};
    return launch_pdl(
        gpu, p.stream, gemv_unpacked_kernel,
        {(unsigned)(workers * token_groups), WARPS, tokens * s.k_block * sizeof(token_sub_block)},
        p, s);
}
