/* Appending to a cache. A job is a few tokens, and a thread takes 16 columns of one head. */
#include "cuda/attention/jobs.cuh"
#include "cuda/launch.cuh"
#include "cuda/quads.cuh"
#include "cuda/scratch.cuh"

#include "common/kv_quantise.h"

constexpr int WARPS = 4, RUN = 16;

struct append_call : tw_append_problem {
    job_list list;
    int runs; /* Of a head */
};

static __device__ __forceinline__ float_row head_row(const tw_head_plane &plane, tw_key_place at,
                                                     int head, int dim) {
    return {tw_head_at(&plane, at.page, at.row, head), plane.column_stride, plane.dtype, dim};
}

/* Those of the BYTES from `first` that the row has. */
template <int BYTES>
static __device__ __forceinline__ void store_bytes(const float_row &row, int first,
                                                   const uint8_t (&bytes)[RUN]) {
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

static __device__ __forceinline__ void append_run(const tw_head_rows &rows, tw_key_place at,
                                                  int head, const float_row &from, int column) {
    const float_row to = head_row(rows.values, at, head, from.length);
    fetched_quad quads[RUN / QUAD];
#pragma unroll
    for (int i = 0; i < RUN / QUAD; i++)
        quads[i] = fetch_quad(from, column + i * QUAD);
    if (tw_layout_of(rows.format).bits >= 16) {
#pragma unroll
        for (int i = 0; i < RUN / QUAD; i++)
            store_quad(to, column + i * QUAD, widen(quads[i]));
        return;
    }
    const float scale = tw_head_scale(&rows, head);
    float x[RUN];
    uint8_t codes[RUN];
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        const float4 quad = widen(quads[i / QUAD]);
        x[i] = (&quad.x)[i % QUAD] / scale;
    }
    if (rows.format == TW_FORMAT_FP8) {
#pragma unroll
        for (int i = 0; i < RUN; i++)
            codes[i] = tw_to_e4m3(x[i]);
        store_bytes<RUN>(to, column, codes);
    } else {
        const float_row scales = head_row(rows.block_scales, at, head, 0);
        scales.data[column / RUN * scales.stride] = tw_to_nvfp4(x, codes);
        store_bytes<RUN / 2>(to, column / 2, codes);
    }
}

static __global__ void __launch_bounds__(WARPS *WARP)
    append_kernel(const __grid_constant__ append_call c) {
    take_turn();
    const tw_kv_sequences &s = c.cache.sequences;
    if ((int)blockIdx.x >= c.list.totals(s).jobs)
        return;
    const listed_span span = c.list.find<&job_counts::jobs>(s, blockIdx.x);
    const int first = (blockIdx.x - span.before.jobs) * c.list.tile_rows;
    const unsigned heads = c.cache.heads,
                   count = min(span.tokens - first, c.list.tile_rows) * 2 * heads * c.runs;
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < count && span.keys; i += blockDim.x) {
        const int head = i / c.runs % heads, is_value = i / c.runs / heads % 2,
                  token = first + i / c.runs / heads / 2;
        append_run(is_value ? c.cache.v : c.cache.k,
                   tw_place_key(&s, &span, span.keys - span.tokens + token), head,
                   head_row(is_value ? c.new_v : c.new_k, {span.number, span.first_token + token},
                            head, c.cache.dim),
                   i % c.runs * RUN);
    }
}

tw_status tw_cuda_kv_append(const tw_gpu *gpu, const tw_append_problem *p) {
    const tw_kv_sequences &s = p->cache.sequences;
    if (s.tokens == 0 || s.count == 0)
        return TW_OK;
    append_call call = {
        *p,
        {.group = 1, .fewest_rows = 1, .most_rows = (int)s.tokens, .fewest_keys = 1},
        (int)tw_ceil_div(p->cache.dim, RUN)};
    call.list.tile_rows = (int)tw_ceil_div(WARPS * WARP, 2 * p->cache.heads * call.runs);
    const listing listed = {p->cache, true, 1, &call.list};
    char *tables;
    return tw_with_scratch(gpu, p->stream, {{&tables, tw_size_job_lists(listed)}}, [&] {
        TW_TRY(tw_write_job_lists(gpu, p->stream, listed, tables));
        return launch_early(gpu, p->stream, append_kernel,
                            {(unsigned)most_jobs(call.list, s), WARPS}, call);
    });
}
