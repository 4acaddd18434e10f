/* kv_append: writes new keys and values into the last rows of each sequence's cache, converting
 * them to its dtype or quantising them to FP8, NVFP4 or q8_0. A block takes a job of a few tokens
 * (jobs.cuh), and a thread 16 columns of one head, which is one NVFP4 block or half of q8_0's.
 *
 * A refused call must not write, so the checks run first: schedule.cu for the indices, then
 * append_check.cuh if there is a page table or the cache is quantised. */
#include <bit>

#include "cuda/attention/append_check.cuh"
#include "cuda/launch.cuh"
#include "cuda/scratch.cuh"

constexpr int WARPS = 4;

/* Stores BYTES bytes at column `first`, or as many of them as the row has room for. */
template <int BYTES>
static __device__ __forceinline__ void store_bytes(const float_row &row, int first,
                                                   const uint8_t (&bytes)[APPEND_COLUMNS]) {
    using whole = std::conditional_t<BYTES == 16, uint4, uint2>;
    char *to = row.data + first * row.stride;
    if (row.stride == 1 && first + BYTES <= row.length && (uintptr_t)to % BYTES == 0) {
        whole bits;
        memcpy(&bits, bytes, BYTES);
        *(whole *)to = bits;
        return;
    }
#pragma unroll
    for (int i = 0; i < BYTES; i++)
        if (first + i < row.length)
            to[i * row.stride] = bytes[i];
}

/* The neighbouring lane has the other half of the block. Each stores one byte of d. */
static __device__ __forceinline__ void append_q8_0(const float_row &row, int column,
                                                   const float (&x)[APPEND_COLUMNS]) {
    const unsigned side = threadIdx.x % 2, both_lanes = 3u << (threadIdx.x % WARP - side);
    const uint32_t own = __float_as_uint(tw_largest_of(x, APPEND_COLUMNS));
    const float largest = __uint_as_float(max(own, __shfl_xor_sync(both_lanes, own, 1)));
    uint8_t codes[APPEND_COLUMNS];
    const uint16_t d = tw_to_q8_0(x, APPEND_COLUMNS, largest, codes);
    char *block = row.data + column / TW_Q8_0_COLUMNS * TW_Q8_0_BYTES * row.stride;
    block[side * row.stride] = (char)(d >> 8 * side);
    store_bytes<APPEND_COLUMNS>({block, row.stride, row.dtype, TW_Q8_0_BYTES},
                                sizeof d + side * APPEND_COLUMNS, codes);
}

static __device__ __forceinline__ void append_fragment(const tw_head_rows &rows, tw_key_place at,
                                                       int head, const float_row &from, int column,
                                                       bool writes_nan) {
    const float_row to = head_row(rows.values, at, head, from.length);
    fetched_vec4 fetched[APPEND_COLUMNS / VEC4];
#pragma unroll
    for (int i = 0; i < APPEND_COLUMNS / VEC4; i++)
        fetched[i] = fetch_vec4(from, column + i * VEC4);
    if (rows.format != TW_FORMAT_FP8 && rows.format != TW_FORMAT_NVFP4 &&
        rows.format != TW_FORMAT_Q8_0) {
#pragma unroll
        for (int i = 0; i < APPEND_COLUMNS / VEC4; i++)
            store_vec4(to, column + i * VEC4,
                       writes_nan ? float4{NAN, NAN, NAN, NAN} : widen(fetched[i]));
        return;
    }
    const float scale = writes_nan ? NAN : tw_head_scale(&rows, head);
    float x[APPEND_COLUMNS];
    uint8_t codes[APPEND_COLUMNS];
#pragma unroll
    for (int i = 0; i < APPEND_COLUMNS; i++) {
        const float4 vec4 = widen(fetched[i / VEC4]);
        x[i] = (&vec4.x)[i % VEC4] / scale;
    }
    if (rows.format == TW_FORMAT_FP8) {
#pragma unroll
        for (int i = 0; i < APPEND_COLUMNS; i++)
            codes[i] = tw_to_e4m3(x[i]);
        store_bytes<APPEND_COLUMNS>(to, column, codes);
    } else if (rows.format == TW_FORMAT_Q8_0) {
        append_q8_0(to, column, x);
    } else {
        const float_row scales = head_row(rows.block_scales, at, head, 0);
        uint8_t block_scale;
        tw_to_nvfp4(x, 1, codes, &block_scale);
        scales.data[column / APPEND_COLUMNS * scales.stride] = block_scale;
        store_bytes<APPEND_COLUMNS / 2>(to, column / 2, codes);
    }
}

static __global__ void __launch_bounds__(WARPS *WARP)
    kv_append_kernel(const __grid_constant__ append_call c) {
    pdl_wait_and_trigger();
    const tw_kv_sequences &s = c.cache.sequences;
    const unsigned refusals = c.checked ? c.checked->refusals : 0;
    if ((int)blockIdx.x >= c.list.totals(s).jobs || refusals & WRITES_NOTHING)
        return;
    const scheduled_range range = c.list.find<&job_counts::jobs>(s, blockIdx.x);
    const int first = (blockIdx.x - range.offsets.jobs) * c.list.tile_rows;
    const unsigned heads = c.cache.heads,
                   count = min(range.tokens - first, c.list.tile_rows) * 2 * heads * c.fragments;
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < count && range.keys; i += blockDim.x) {
        const int head = i / c.fragments % heads, is_value = i / c.fragments / heads % 2,
                  token = first + i / c.fragments / heads / 2;
        append_fragment(is_value ? c.cache.v : c.cache.k,
                        tw_place_key(&s, &range, range.keys - range.tokens + token), head,
                        head_row(is_value ? c.new_v : c.new_k,
                                 {range.number, range.first_token + token}, head, c.cache.dim),
                        i % c.fragments * APPEND_COLUMNS, refusals != 0);
    }
}

/* The launches that check a call. Their scratch holds the job tables, the part that starts as
 * zeros, and the range sums. */
struct check_plan {
    int fragments, lanes, warps;
    unsigned checks;
    int64_t slots, jobs;
    job_list lists[2]; /* Of the write and of the checks */
    int64_t table_bytes, zeroed_at, writes_at, zeroed_bytes, parts_at, bytes;
};

static schedule_request request_of(const tw_append_problem *p, check_plan &plan) {
    return {p->cache, true, plan.checks ? 2 : 1, plan.lists};
}

static check_plan plan_checks(const tw_gpu *gpu, const tw_append_problem *p) {
    const tw_kv_sequences &s = p->cache.sequences;
    const int64_t tokens = s.tokens * (s.paged_tokens ? s.count : 1), heads = p->cache.heads;
    const bool measures = tw_is_quantised(&p->cache);
    const auto list_of = [&](int64_t tile_rows) {
        return job_list{.gqa_group = 1,
                        .min_rows = 1,
                        .max_rows = (int)s.tokens,
                        .tile_rows = (int)tile_rows,
                        .min_split_keys = 1};
    };
    check_plan plan = {(int)tw_ceil_div(p->cache.dim, APPEND_COLUMNS)};
    plan.lanes = (int)std::bit_ceil((unsigned)plan.fragments);
    plan.warps = measures ? (int)tw_min(tw_ceil_div(2 * heads * plan.lanes, WARP), CHECK_WARPS)
                          : CHECK_WARPS;
    plan.slots = tw_write_slots(&s);
    plan.checks = measures + (plan.slots > 0);
    const int wave = CHECK_BLOCKS_PER_SM * CHECK_WARPS / plan.warps * gpu->multiprocessors;
    plan.lists[0] = list_of(tw_ceil_div(WARPS * WARP, 2 * heads * plan.fragments));
    plan.lists[1] = list_of(tw_ceil_div(tokens, wave));
    plan.jobs = tw_min(tokens / plan.lists[1].tile_rows + s.count + 1, tokens);

    constexpr int ALIGNMENT = 256;
    plan.table_bytes = tw_size_job_lists(request_of(p, plan));
    plan.zeroed_at = tw_round_up(plan.table_bytes, ALIGNMENT);
    plan.writes_at = sizeof(check_state) + 2 * heads * sizeof(float);
    plan.zeroed_bytes = plan.checks ? plan.writes_at + plan.slots * sizeof(tw_page_write) : 0;
    plan.parts_at = plan.zeroed_at + tw_round_up(plan.zeroed_bytes, ALIGNMENT);
    plan.bytes = plan.parts_at + measures * plan.jobs * 2 * heads * sizeof(tw_quant_stats);
    return plan;
}

int64_t tw_append_scratch_bytes(const tw_gpu *gpu, const tw_append_problem *p) {
    return plan_checks(gpu, p).bytes;
}

tw_status tw_check_append(const tw_gpu *gpu, const tw_append_problem *p, char *scratch,
                          append_call *call) {
    check_plan plan = plan_checks(gpu, p);
    schedule_request request = request_of(p, plan);
    request.zeroed = plan.checks ? scratch + plan.zeroed_at : nullptr;
    request.zeroed_bytes = plan.zeroed_bytes;
    TW_TRY(tw_write_job_lists(gpu, p->stream, request, plan.table_bytes ? scratch : nullptr));
    *call = {*p, plan.lists[0], plan.fragments, (check_state *)request.zeroed};
    if (!plan.checks)
        return TW_OK;
    append_check_call check = {*p, plan.lists[1], plan.lanes, plan.slots};
    check.parts =
        tw_is_quantised(&p->cache) ? (tw_quant_stats *)(scratch + plan.parts_at) : nullptr;
    check.state = (check_state *)request.zeroed;
    check.largest = (float *)(request.zeroed + sizeof(check_state));
    check.writes = (tw_page_write *)(request.zeroed + plan.writes_at);
    TW_TRY(tw_find_fault_target(&check.faults));
    cudaStreamCaptureStatus capturing;
    TW_TRY_CUDA(cudaStreamIsCapturing((cudaStream_t)p->stream, &capturing));
    check.is_captured = capturing != cudaStreamCaptureStatusNone;
    return launch_pdl(gpu, p->stream, kv_append_check_kernel,
                      {dim3((unsigned)plan.jobs, plan.checks), plan.warps}, check);
}

tw_status tw_write_append(const tw_gpu *gpu, const append_call &call) {
    return launch_pdl(gpu, call.stream, kv_append_kernel,
                      {(unsigned)max_jobs(call.list, call.cache.sequences), WARPS}, call);
}

tw_status tw_cuda_kv_append(const tw_gpu *gpu, const tw_append_problem *p) {
    TW_TRY(check_head_sizes(p->cache, "new_k", "v"));
    if (p->cache.sequences.tokens == 0 || p->cache.sequences.count == 0)
        return TW_OK;
    char *scratch;
    return tw_with_scratch(gpu, p->stream, {{&scratch, tw_append_scratch_bytes(gpu, p)}}, [&] {
        append_call call;
        TW_TRY(tw_check_append(gpu, p, scratch, &call));
        return tw_write_append(gpu, call);
    });
}
