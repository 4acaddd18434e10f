/* Products with up to 8 tokens at a time, at the speed of memory.
 *
 * A job is 16 rows and 8 tokens, and a block has up to one job for each of its warps. It takes them
 * in slabs of one step for each warp, which pass through a ring in shared memory. So the reads are
 * runs of a KiB, and go on while the warps decode. At the end each warp finishes one job. */
#include "cuda/async.cuh"
#include "cuda/launch.cuh"
#include "cuda/product/finish.cuh"
#include "cuda/product/gemv_step.cuh"

constexpr int WARPS = TW_GEMV_WARPS, STAGES = 3;
static_assert(2 * WARPS == TW_WARP_ROWS, "a warp copies a top row and a bottom row");

struct slab_layout {
    int columns, value_bytes, scale_bytes;
    int copied_bytes; /* From the multiple of 16 at or before the values. */
    int pitch;        /* It puts the rows that are read together in different banks. */
};

TW_CONSTANT slab_layout slab_layout_of(tw_format format) {
    const step_layout step = step_layout_of(format);
    slab_layout s = {WARPS * step.columns, WARPS * step.value_bytes, WARPS * step.scale_bytes};
    s.copied_bytes = s.value_bytes + (step.alignment < 16 ? 16 : 0);
    const int unit = is_gguf(format) ? 16 : 64;
    s.pitch = unit * (int)(tw_ceil_div(s.copied_bytes + s.scale_bytes, unit) | 1);
    return s;
}

TW_CONSTANT int shared_bytes_for(tw_format format) {
    return STAGES * TW_WARP_ROWS * slab_layout_of(format).pitch;
}

struct gemv_jobs {
    const char *packed;
    int passes; /* Of 8 tokens. A block keeps to one, and blocks with the same rows run together. */
    int row_groups, workers;
};

/* Those of a job's lanes 4 line to 4 line + 3. */
static __device__ __forceinline__ row_pair rows_of(const product &p, int group, int line) {
    const int top = group * (p.paired ? TW_WARP_ROWS / 2 : TW_WARP_ROWS) + line;
    return {top, top + (p.paired ? 0 : TW_WARP_ROWS / 2)};
}

/* By a warp. In the LAST slab, zeros stand for what is past the row. */
template <tw_format FORMAT, bool LAST>
static __device__ __forceinline__ void copy_row(unsigned to, tw_weight_row row, int slab,
                                                int columns) {
    constexpr slab_layout L = slab_layout_of(FORMAT);
    constexpr tw_format_layout STORED = tw_layout_of(FORMAT);
    const int lane = threadIdx.x % WARP, left = columns - slab * L.columns;
    const int own =
        16 * lane - ((int)(uintptr_t)row.values & (15 & -step_layout_of(FORMAT).alignment));
    const char *from = row.values + (slab * L.value_bytes + own);
#pragma unroll
    for (int at = 0; at < L.copied_bytes; at += 16 * WARP) {
        if (at + 16 * WARP > L.copied_bytes && at + 16 * lane >= L.copied_bytes)
            continue;
        if constexpr (LAST)
            copy_async_up_to<16>(to + 16 * lane + at, from + at,
                                 (int)tw_value_bytes(FORMAT, left) - own - at);
        else
            copy_async(to + 16 * lane + at, from + at);
    }
    if (4 * lane < L.scale_bytes) {
        const int scales = (left + STORED.block_columns - 1) / STORED.block_columns;
        copy_async_up_to<4>(to + L.copied_bytes + 4 * lane,
                            row.scales + (slab * L.scale_bytes + 4 * lane),
                            LAST ? scales * (int)tw_dtype_bytes(STORED.scales) - 4 * lane : 4);
    }
}

static __shared__ float4 parts[WARPS][WARP];

/* Returns the sums of the block's job that has the warp's number. */
template <tw_format FORMAT>
static __device__ __forceinline__ float4 take_jobs(const product &p, const gemv_jobs &jobs,
                                                   char *ring, unsigned warp, token_tile tokens) {
    constexpr slab_layout L = slab_layout_of(FORMAT);
    constexpr step_layout STEP = step_layout_of(FORMAT);
    constexpr int STAGE = TW_WARP_ROWS * L.pitch;
    const int columns = p.views[0].columns, slabs = (columns + L.columns - 1) / L.columns,
              lane = threadIdx.x % WARP;
    const auto row_of = [&](int group, int line, int r) {
        const row_pair rows = rows_of(p, group, line);
        return tw_weight_row_at(&p.views[r], FORMAT, 0,
                                min(r ? rows.bottom : rows.top, p.views[0].rows - 1));
    };

    const int first_group = blockIdx.x / jobs.passes;
    int fetched_group = first_group, fetched_slab = 0;
    const auto fetch = [&](int stage) {
        const unsigned to = shared_address(ring) + stage * STAGE + warp * L.pitch;
        const auto copy = [&]<bool LAST>() {
#pragma unroll
            for (int r = 0; r < 2; r++)
                copy_row<FORMAT, LAST>(to + r * WARPS * L.pitch, row_of(fetched_group, warp, r),
                                       fetched_slab, columns);
        };
        if (fetched_group < jobs.row_groups) {
            if ((fetched_slab + 1) * L.columns + (L.copied_bytes > L.value_bytes) <= columns)
                copy.template operator()<false>();
            else
                copy.template operator()<true>();
        }
        end_copy_group();
        if (++fetched_slab == slabs)
            fetched_slab = 0, fetched_group += jobs.workers;
    };
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++)
        fetch(stage); /* The kernel before has waited for whatever wrote the weights. */
    take_turn();

    const char *packed =
        jobs.packed + tokens.first / TW_GPU_GEMV_TOKENS * gemv_packed_bytes(columns);
    const uint4 *runs = (const uint4 *)packed + min(lane / 4, tokens.count - 1) * 4 + lane % 4;
    const float2 *scales = (const float2 *)(packed + gemv_runs_bytes(columns)) + lane % 4;
    float4 kept = {};
    int stage = 0;
#pragma unroll 1
    for (int group = first_group, job = 0; group < jobs.row_groups; group += jobs.workers, job++) {
        const char *values[2];
#pragma unroll
        for (int r = 0; r < 2; r++)
            values[r] =
                ring + (lane / 4 + r * WARPS) * L.pitch + warp * STEP.value_bytes +
                ((int)(uintptr_t)row_of(group, lane / 4, r).values & (15 & -STEP.alignment));
        const int to_scales = L.copied_bytes + (int)warp * (STEP.scale_bytes - STEP.value_bytes);
        float4 c = {};
#pragma unroll 1
        for (int slab = 0; slab < slabs; slab++) {
            const unsigned column = slab * L.columns + warp * STEP.columns;
            const unsigned loaded = column < columns ? column : 0;
            gemv_step<FORMAT> step;
            step.load_tokens(runs + loaded / 32 * WARP,
                             scales + loaded / SPAN * TW_GPU_GEMV_TOKENS / 2);
            wait_for_copies<STAGES - 2>();
            __syncthreads();
            fetch(stage ? stage - 1 : STAGES - 1);
            const char *top = values[0] + stage * STAGE, *bottom = values[1] + stage * STAGE;
            if (column < columns)
                step.multiply(c, {top, top + to_scales}, {bottom, bottom + to_scales});
            stage = stage + 1 < STAGES ? stage + 1 : 0;
        }
        parts[warp][lane] = c;
        __syncthreads();
        if (job == warp)
#pragma unroll
            for (int w = 0; w < WARPS; w++)
                kept = add_scaled(kept, parts[w][lane], 1, 1);
    }
    return kept;
}

static __global__ void __launch_bounds__(WARPS *WARP, TW_GEMV_RESIDENT)
    gemv_kernel(const __grid_constant__ product p, const __grid_constant__ gemv_jobs jobs) {
    char *ring = dynamic_shared();
    const unsigned warp = own_warp();
    const int first = blockIdx.x % jobs.passes * TW_GPU_GEMV_TOKENS;
    const token_tile tokens = {0, first, min(p.tokens - first, TW_GPU_GEMV_TOKENS)};
    float4 sums[1];
    with_format(p.views[0].format, [&]<tw_format FORMAT>() {
        sums[0] = take_jobs<FORMAT>(p, jobs, ring, warp, tokens);
    });
    if (const int group = blockIdx.x / jobs.passes + warp * jobs.workers; group < jobs.row_groups) {
        const row_pair own = rows_of(p, group, threadIdx.x % WARP / 4);
        finish_sums(p, tokens, own, sums);
        store_rows(p, tokens, own, 0, sums);
    }
}

int64_t tw_cuda_gemv_scratch_bytes(int tokens, int columns) {
    return tw_ceil_div(tokens, TW_GPU_GEMV_TOKENS) * gemv_packed_bytes(columns);
}

tw_status tw_cuda_gemv(const tw_gpu *gpu, const product &p, int workers, char *scratch) {
    const gemv_jobs jobs = {scratch, (int)tw_ceil_div(p.tokens, TW_GPU_GEMV_TOKENS),
                            (int)tw_ceil_div(p.views[0].rows * (1 + p.paired), TW_WARP_ROWS),
                            workers};
    TW_TRY(allow_shared_bytes(gemv_kernel, shared_bytes_for(TW_FORMAT_Q6_K)));
    TW_TRY(tw_cuda_pack_for_gemv(gpu, p, scratch));
    return launch_early(
        gpu, p.stream, gemv_kernel,
        {(unsigned)(workers * jobs.passes), WARPS, (size_t)shared_bytes_for(p.views[0].format)}, p,
        jobs);
}
