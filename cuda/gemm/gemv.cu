/* The memory-bound kernel for few tokens, as in decoding, which the API calls "gemv":
 *
 *     out^T [rows, 8 tokens] = epilogue(W [rows, K] x^T [K, 8 tokens])
 *
 * W is in a TW_CUDA_FUSED format. The tokens are the N = 8 of mma.sync, as int16 in two int8
 * operands for GGUF weights, and as 16-bit floats for the rest (gemv_k_tile.cuh). Totals are
 * float32. plan.c always chooses this kernel for up to 8 tokens, and for more if its estimate is
 * lowest.
 *
 * A job is 16 rows by 8 tokens, and a block has up to TW_GEMV_JOBS. K is split among the block's
 * 8 warps (sliced-K): a K block is one K tile for each warp. A warp holds its K tile of the
 * tokens in registers while that K block of each job passes through a three-stage cp.async
 * pipeline. So global memory is read in contiguous runs of about a KiB, which overlap the
 * dequantising. The warps' accumulators are reduced through shared memory, and at the end the
 * warps divide the jobs' epilogues among them. */
#include "cuda/device/async.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/gemv_k_tile.cuh"
#include "cuda/launch.cuh"

constexpr int WARPS = TW_GEMV_WARPS, STAGES = 3;
static_assert(2 * WARPS == TW_WARP_ROWS, "a warp copies a top row and a bottom row");

/* One row of a K block in shared memory: its values, and then its scales. */
struct k_block_layout {
    int columns, value_bytes, scale_bytes;
    int copied_bytes; /* Counted from the multiple of 16 at or before the values. */
    int pitch;        /* Padded to avoid bank conflicts between rows. */
};

TW_CONSTANT k_block_layout k_block_layout_of(tw_format format) {
    const k_tile_layout k_tile = k_tile_layout_of(format);
    k_block_layout s = {WARPS * k_tile.columns, WARPS * k_tile.value_bytes,
                        WARPS * k_tile.scale_bytes};
    s.copied_bytes = s.value_bytes + (k_tile.alignment < 16 ? 16 : 0);
    const int unit = tw_is_gguf(format) ? 16 : 64;
    s.pitch = unit * (int)(tw_ceil_div(s.copied_bytes + s.scale_bytes, unit) | 1);
    return s;
}

TW_CONSTANT int shared_bytes_for(tw_format format) {
    return STAGES * TW_WARP_ROWS * k_block_layout_of(format).pitch;
}

constexpr int MAX_SHARED_BYTES = max_over_formats(TW_CUDA_FUSED, shared_bytes_for);

struct gemv_jobs {
    /* Groups of 8 tokens. A block has one, and blocks that read the same rows are consecutive. */
    int token_groups;
    /* Groups of 16 rows, and the blocks that take them round-robin for each group of tokens. */
    int row_groups, workers;
};

/* The weight rows of lanes 4 g to 4 g + 3 in a job. */
static __device__ __forceinline__ row_pair rows_of(const gemm_args &p, int group, int g) {
    const int top = group * (p.gated ? TW_WARP_ROWS / 2 : TW_WARP_ROWS) + g;
    return {top, top + (p.gated ? 0 : TW_WARP_ROWS / 2)};
}

/* A warp copies one K block of a row that has `left` more columns. In the TAIL, whatever is past
 * the row's end becomes zeros. */
template <tw_format FORMAT, bool TAIL>
static __device__ __forceinline__ void copy_row(unsigned to, tw_weight_row row, int k_block,
                                                int left) {
    constexpr k_block_layout L = k_block_layout_of(FORMAT);
    constexpr tw_format_layout STORED = tw_layout_of(FORMAT);
    const int lane = threadIdx.x % WARP;
    /* Copies start at the multiple of 16 bytes before the row. */
    const int own =
        16 * lane - ((int)(uintptr_t)row.values & (15 & -k_tile_layout_of(FORMAT).alignment));
    const char *from = row.values + (k_block * L.value_bytes + own);
#pragma unroll
    for (int at = 0; at < L.copied_bytes; at += 16 * WARP) {
        if (at + 16 * WARP > L.copied_bytes && at + 16 * lane >= L.copied_bytes)
            continue;
        if constexpr (TAIL)
            cp_async_up_to<16>(to + 16 * lane + at, from + at,
                               (int)tw_value_bytes(FORMAT, left) - own - at);
        else
            cp_async(to + 16 * lane + at, from + at);
    }
    if (4 * lane < L.scale_bytes) {
        const int scales = (left + STORED.block_columns - 1) / STORED.block_columns;
        cp_async_up_to<4>(to + L.copied_bytes + 4 * lane,
                          row.scales + (k_block * L.scale_bytes + 4 * lane),
                          TAIL ? scales * (int)tw_dtype_bytes(STORED.scales) - 4 * lane : 4);
    }
}

/* Each warp's accumulators for one K block of a job, double-buffered, and each job's total, to
 * which they are added after the next barrier. */
static __shared__ float4 warp_acc[2][WARPS][WARP], totals[TW_GEMV_JOBS][WARP];

static __device__ __forceinline__ void reduce_warps(int buffer, int job) {
    if (threadIdx.x < 4 * WARP) {
        float total = (&totals[job][0].x)[threadIdx.x];
#pragma unroll
        for (int w = 0; w < WARPS; w++)
            total += (&warp_acc[buffer][w][0].x)[threadIdx.x];
        (&totals[job][0].x)[threadIdx.x] = total;
    }
}

template <tw_format FORMAT>
static __device__ __forceinline__ void mainloop(const gemm_args &p, const gemv_jobs &jobs,
                                                int first_group, token_tile tokens, unsigned warp) {
    constexpr k_block_layout L = k_block_layout_of(FORMAT);
    constexpr k_tile_layout K_TILE = k_tile_layout_of(FORMAT);
    constexpr int STAGE = TW_WARP_ROWS * L.pitch;
    char *stages = dynamic_shared();
    const int columns = p.views[0].columns, lane = threadIdx.x % WARP, g = lane / 4;
    const auto row_of = [&](int group, int g, int r) {
        const row_pair rows = rows_of(p, group, g);
        return tw_weight_row_at(&p.views[r], FORMAT, 0,
                                min(r ? rows.bottom : rows.top, p.views[0].rows - 1));
    };

    int load_group = first_group, load_k_block = 0;
    const auto load_stage = [&](int stage) {
        const unsigned to = shared_address(stages) + stage * STAGE + warp * L.pitch;
        const int left = columns - load_k_block * L.columns;
        const auto copy = [&]<bool TAIL>() {
#pragma unroll
            for (int r = 0; r < 2; r++)
                copy_row<FORMAT, TAIL>(to + r * WARPS * L.pitch, row_of(load_group, warp, r),
                                       load_k_block, left);
        };
        /* A misaligned copy reads past its K tile, so then the last whole one counts as a tail. */
        if (left >= L.columns + (L.copied_bytes > L.value_bytes))
            copy.template operator()<false>();
        else if (left > 0)
            copy.template operator()<true>();
        cp_async_commit();
        load_group += jobs.workers;
        if (load_group >= jobs.row_groups)
            load_group = first_group, load_k_block++;
    };
    const auto prefetch_tokens = [&](int first) {
        const int column = first + warp * K_TILE.columns + lane % 4 * (K_TILE.columns / 4);
        if (g < tokens.count && column < columns)
            prefetch_to_l1(tw_matrix_at(&p.x, tokens.first + g, column));
    };

    /* Before the PDL wait, prefetch only to L2: L1 could keep a stale copy of what the previous
     * kernel is still writing. */
    if (const int group = first_group + lane / 16 * jobs.workers, byte = lane % 8 * 128;
        group < jobs.row_groups && byte < tw_value_bytes(FORMAT, columns))
        prefetch_to_l2((lane / 8 % 2 ? row_of(group, warp, 1) : row_of(group, warp, 0)).values +
                       byte);
    pdl_wait_and_trigger();
    prefetch_tokens(0);
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++)
        load_stage(stage);

    /* A lane's rows in different jobs are a multiple of 8 apart, so they have the same
     * misalignment within 16 bytes. The shuffle keeps the compiler from recomputing it in the
     * loop. */
    const char *values[2];
#pragma unroll
    for (int r = 0; r < 2; r++)
        values[r] = stages + __shfl_sync(~0u,
                                         (g + r * WARPS) * L.pitch + warp * K_TILE.value_bytes +
                                             ((int)(uintptr_t)row_of(0, g, r).values &
                                              (15 & -K_TILE.alignment)),
                                         lane);
    const int to_scales = L.copied_bytes + (int)warp * (K_TILE.scale_bytes - K_TILE.value_bytes);
    int stage = 0, buffer = 0, last_job = -1;
#pragma unroll 1
    for (int first = 0; first < columns; first += L.columns) {
        const int column = first + warp * K_TILE.columns;
        gemv_k_tile<FORMAT> k_tile;
        k_tile.load_tokens(tw_matrix_at(&p.x, tokens.first + g, column), p.x.dtype,
                           g < tokens.count ? columns - column : 0);
        prefetch_tokens(first + L.columns);
#pragma unroll 1
        for (int group = first_group, job = 0; group < jobs.row_groups; group += jobs.workers) {
            cp_async_wait<STAGES - 2>();
            __syncthreads();
            load_stage(stage ? stage - 1 : STAGES - 1);
            if (last_job >= 0)
                reduce_warps(buffer ^ 1, last_job);
            const char *top = values[0] + stage * STAGE, *bottom = values[1] + stage * STAGE;
            warp_acc[buffer][warp][lane] =
                column < columns
                    ? k_tile.multiply({top, top + to_scales}, {bottom, bottom + to_scales})
                    : float4{};
            stage = stage + 1 < STAGES ? stage + 1 : 0;
            buffer ^= 1;
            last_job = job++;
        }
    }
    __syncthreads();
    reduce_warps(buffer ^ 1, last_job);
    __syncthreads();
}

static __global__ void __launch_bounds__(WARPS *WARP, TW_GEMV_RESIDENT)
    gemv_kernel(const __grid_constant__ gemm_args p, const __grid_constant__ gemv_jobs jobs) {
    const unsigned warp = warp_index(), lane = threadIdx.x % WARP;
    const int first = blockIdx.x % jobs.token_groups * TW_GPU_GEMV_TOKENS,
              first_group = blockIdx.x / jobs.token_groups;
    const token_tile tokens = {0, first, min(p.tokens - first, TW_GPU_GEMV_TOKENS)};
    for (int job = warp; job < TW_GEMV_JOBS; job += WARPS)
        totals[job][lane] = {};
    with_format(p.views[0].format,
                [&]<tw_format FORMAT>() { mainloop<FORMAT>(p, jobs, first_group, tokens, warp); });
#pragma unroll 1
    for (int job = warp, group; (group = first_group + job * jobs.workers) < jobs.row_groups;
         job += WARPS) {
        float4 acc[] = {totals[job][lane]};
        const row_pair own = rows_of(p, group, lane / 4);
        if (p.direct_rows)
            apply_epilogue(p, tokens, own, acc);
        store_rows(p, tokens, own, p.direct_rows, 0, acc);
    }
}

tw_status tw_cuda_gemv(const tw_gpu *gpu, const gemm_args &p, int workers) {
    if (tw_is_unpacked_on_cuda(p.views[0].format))
        return tw_cuda_gemv_unpacked(gpu, p);
    const gemv_jobs jobs = {(int)tw_ceil_div(p.tokens, TW_GPU_GEMV_TOKENS),
                            (int)tw_ceil_div(p.views[0].rows * (1 + p.gated), TW_WARP_ROWS),
                            workers};
    TW_TRY(allow_shared_bytes(gemv_kernel, MAX_SHARED_BYTES));
    return launch_pdl(gpu, p.stream, gemv_kernel,
                      {(unsigned)(workers * jobs.token_groups), WARPS,
                       (size_t)shared_bytes_for(p.views[0].format)},
                      p, jobs);
}
