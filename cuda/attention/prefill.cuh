/* Prefill attention, as in FlashAttention 3: O = softmax(scale Q K^T + mask) V, with an online
 * softmax over KV tiles.
 *
 * The kernel is persistent and warp-specialised. A producer warpgroup loads Q and the KV tiles into
 * swizzled shared memory (prefill_pipeline.cuh), and starts on the next job during the consumers'
 * epilogue. Two consumer warpgroups hold 64 rows of O each in their accumulators. For every KV tile
 * they compute S = Q K^T, P (online_softmax.cuh) and O += P V, with P in registers. On Hopper the
 * MMAs are wgmma, and the warpgroups ping-pong so that one's softmax overlaps the other's MMAs.
 * Other GPUs run the same code with mma.sync.
 *
 * Operands are bfloat16, float16 or, on Hopper, FP8, and accumulators are float32. A tile is 128
 * rows by 128 keys on Hopper and by 64 elsewhere; prefill_shape has the exceptions. attention.cu
 * chooses this kernel for sequences of more than 8 rows, or 32 with a quantised cache, if the
 * tensors suit the tensor cores. It is a header so that bench/native/exp2.cu can try other
 * softmaxes. */
#pragma once

#include <numeric>

#include "cuda/attention/online_softmax.cuh"
#include "cuda/attention/prefill_pipeline.cuh"
#include "cuda/attention/repair.cuh"
#include "cuda/launch.cuh"
#include "cuda/tensor_map.cuh"

/* A consumer thread's state for one job. `mainloop` is the loop over KV tiles. */
template <typename S, typename Softmax> struct prefill_consumer {
    using T = typename S::T;
    using P = panel_mma<T, S::WGMMA>;
    static constexpr int KEY_BLOCKS = S::KEYS / 8, BLOCKS = S::DIM / 8;
    typedef float4 score_acc[KEY_BLOCKS];

    prefill_shared<S> &shared;
    const attention_call &c;
    const attention_job &job;
    const unsigned warp = warp_index(), warpgroup = warp / WARPGROUP_WARPS;
    const int row = warp * WARP_ROWS + threadIdx.x % WARP / 4; /* The lane also has row + 8. */
    const int last[2] = {c.last_key(job.range, job.first_row + row),
                         c.last_key(job.range, job.first_row + row + 8)};
    /* KV tiles that start at this key or later need masking. */
    const int masked_from = tw_has(&c.key_mask) ? 0 : __shfl_sync(~0u, last[0], 0) + 2 - S::KEYS;
    Softmax softmax = {c.score_scale(job.kv_head) * residual_scale(c.cache.k.format)};
    float4 acc[BLOCKS] = {};

    /* Releases a stage by its saved empty barrier. Unlike consumer_release, it skips __syncwarp
     * with wgmma, where the wait for the MMAs already follows the whole warp's reads. */
    static __device__ void release(unsigned empty) {
        if (!S::WGMMA)
            __syncwarp();
        if (threadIdx.x % WARP == 0)
            mbarrier_arrive(empty);
    }

    /* Ping-pong scheduling: named barriers 1 and 2 let one warpgroup at a time issue its MMAs. In
     * FP8 they order the exponentials instead, which take longer than the MMAs there. */
    __device__ void ping_pong_wait() const {
        if constexpr (S::WGMMA)
            named_barrier_sync(1 + warpgroup, 2 * WARPGROUP_WARPS);
    }

    static __device__ void ping_pong_signal(unsigned warpgroup) {
        if constexpr (S::WGMMA)
            named_barrier_arrive(2 - warpgroup, 2 * WARPGROUP_WARPS);
    }

    /* Issues S = Q K^T, and returns the pipeline's state at that K tile. */
    __device__ prefill_shared<S> issue_qk(score_acc &scores) {
        const prefill_shared<S> k_stage = shared;
        const panels queries = shared.queries().from_row(warpgroup * WARPGROUP_WARPS * WARP_ROWS);
        P::issue_group([&] {
#pragma unroll
            for (int byte = 0; byte < S::ROW_BYTES; byte += WGMMA_BYTES)
                P::multiply(scores, P::a_operand(queries, byte), shared.stage(), byte, byte);
        });
        shared.kv_pipeline.advance();
        return k_stage;
    }

    /* Masks S, releases the K tile (and Q after the last one), and turns S into P. */
    __device__ void softmax_step(score_acc &scores, const prefill_shared<S> &k_stage, int first) {
        const bool needs_mask = first >= masked_from || softmax.scales_first;
        if (needs_mask) {
            softmax.scale_and_mask(scores, {last[0] - first, last[1] - first},
                                   tw_has(&c.key_mask) ? k_stage.visible() : nullptr);
            __syncwarp();
        }
        release(k_stage.kv_pipeline.empty());
        if (first + job.kv_stride >= job.kv_end)
            release(shared.q_pipeline.empty());
        softmax.exponentiate(scores, needs_mask, [&] {
            if constexpr (S::FP8)
                ping_pong_wait();
        });
    }

    /* Issues O += P V, and returns the empty barrier of the V tile. */
    __device__ unsigned issue_pv(const a_fragments<T, KEY_BLOCKS> &p) {
        const unsigned empty = shared.kv_pipeline.empty();
        shared.kv_pipeline.consumer_wait();
        P::add_transposed(acc, p, shared.stage());
        shared.kv_pipeline.advance();
        return empty;
    }

    /* Software-pipelined within the warpgroup: tile j's softmax overlaps P V of tile j - 1. */
    __device__ void mainloop()
        requires(!S::FP8)
    {
        score_acc scores;
        shared.kv_pipeline.consumer_wait();
        const prefill_shared<S> first_k_stage = issue_qk(scores);
        P::wait_group(scores);
        softmax_step(scores, first_k_stage, job.kv_begin);
        a_fragments<T, KEY_BLOCKS> p(scores);
#pragma unroll 1
        for (int first = job.kv_begin + job.kv_stride; first < job.kv_end; first += job.kv_stride) {
            shared.kv_pipeline.consumer_wait();
            ping_pong_wait();
            const prefill_shared<S> k_stage = issue_qk(scores);
            const unsigned v_empty = issue_pv(p);
            ping_pong_signal(warpgroup);
            P::template wait_group<true>(scores);
            softmax_step(scores, k_stage, first);
            P::wait_group(acc);
            release(v_empty);
            softmax.rescale(acc);
            p = a_fragments<T, KEY_BLOCKS>(scores);
        }
        const unsigned v_empty = issue_pv(p);
        P::wait_group(acc);
        release(v_empty);
    }

    /* Hopper accumulates FP8 products with fewer bits than float32 has, so each tile's P V starts
     * from zero, in the registers of S, and is added to O on the FMA units. A tile's first keys are
     * multiplied last, since an attention sink among them would swamp what followed it. */
    __device__ void mainloop()
        requires(S::FP8)
    {
        constexpr int PART = S::DIM == 256 ? 8 : 16;
#pragma unroll 1
        for (int first = job.kv_begin; first < job.kv_end; first += job.kv_stride) {
            score_acc scores;
            shared.kv_pipeline.consumer_wait();
            const prefill_shared<S> k_stage = issue_qk(scores);
            P::wait_group(scores);
            softmax_step(scores, k_stage, first);
            const a_fragments<T, KEY_BLOCKS> p(scores);
            ping_pong_signal(warpgroup);
            softmax.rescale(acc);
            shared.kv_pipeline.consumer_wait();
            const float4 tile_scales = {softmax.tile_scales[0], softmax.tile_scales[0],
                                        softmax.tile_scales[1], softmax.tile_scales[1]};
#pragma unroll
            for (int block = 0; block < BLOCKS; block += PART) {
                float4 part[PART];
                P::issue_group([&] {
#pragma unroll
                    for (int step = p.STEPS - 1; step >= 0; step--)
                        P::multiply(part, p.steps[step],
                                    shared.transposed_stage().from_row(8 * block),
                                    step * WGMMA_BYTES, step < p.STEPS - 1);
                });
                P::wait_group(part);
#pragma unroll
                for (int i = 0; i < PART; i++)
                    acc[block + i] = multiply_add(tile_scales, part[i], acc[block + i]);
            }
            release(shared.kv_pipeline.empty());
            shared.kv_pipeline.advance();
        }
    }

    /* The epilogue of row + 8 r. A lane stores one vec4 in every 16 columns: in FP8 it holds one
     * already, and otherwise it swaps halves with its neighbour. Returns whether the row needs
     * repair. */
    __device__ bool epilogue(int r) {
        const unsigned lane = threadIdx.x % WARP, odd = lane % 2;
        const softmax_stats stats = {softmax.stats[r].row_max,
                                     lanes_sum(softmax.stats[r].row_sum, 4)};
        const result_row to = c.find_result(job, row + 8 * r);
        const float factor =
            c.finalise_row(job, to, stats, lane % 4 == 0) * residual_scale(c.cache.v.format);
        const int first = S::FP8 ? lane % 4 * VEC4 : odd * 8 + lane % 4 / 2 * VEC4;
        const auto store_all = [&]<tw_dtype DTYPE>() {
#pragma unroll
            for (int i = 0; i < BLOCKS; i += 2) {
                const float4 x = (r ? float4{acc[i].z, acc[i].w, acc[i + 1].z, acc[i + 1].w}
                                    : float4{acc[i].x, acc[i].y, acc[i + 1].x, acc[i + 1].y}) *
                                 factor;
                store_vec4<DTYPE>(to, 8 * i + first,
                                  S::FP8 ? float4{x.x, x.z, x.y, x.w} : transpose_2x2(x));
            }
        };
        const tw_dtype dtype = job.partial >= 0 ? TW_FLOAT32 : c.out.dtype;
        if (dtype == TW_BFLOAT16)
            store_all.template operator()<TW_BFLOAT16>();
        else if (dtype == TW_FLOAT16)
            store_all.template operator()<TW_FLOAT16>();
        else
            store_all.template operator()<TW_FLOAT32>();
        float checksums[2] = {};
#pragma unroll
        for (int i = 0; i < BLOCKS; i++)
            checksums[i % 2] = r ? fmaf(acc[i].z, acc[i].w, checksums[i % 2])
                                 : fmaf(acc[i].x, acc[i].y, checksums[i % 2]);
        return to.data && needs_repair(checksums[0] + checksums[1], stats);
    }
};

/* The static tile scheduler. Later jobs are shorter, so successive waves are dealt to the blocks in
 * alternating directions, which evens out the load. */
template <typename Use>
static __device__ __forceinline__ void for_each_job_number(const attention_call &c, Use use) {
    const int count = __shfl_sync(~0u, c.job_count(), 0);
#pragma unroll 1
    for (int first = 0, offset = blockIdx.x; first + offset < count;
         first += gridDim.x, offset = gridDim.x - 1 - offset)
        use(first + offset);
}

template <typename Use>
static __device__ __forceinline__ void for_each_job(const attention_call &c, Use use) {
    for_each_job_number(c, [&](int number) {
        attention_job job = c.job_at(number);
        /* The shuffles tell the compiler that these are warp-uniform. */
        job.kv_begin = __shfl_sync(~0u, job.kv_begin, 0);
        job.kv_end = __shfl_sync(~0u, job.kv_end, 0);
        job.kv_stride = __shfl_sync(~0u, job.kv_stride, 0);
        pdl_wait_and_trigger();
        use(job);
    });
}

/* The TMA cannot leave out values that the key mask hides, and they may be NaN. So if any row needs
 * repair, the block runs its jobs a second time with those values zeroed. All of its threads,
 * producers included, must call this to vote. */
static __device__ __forceinline__ bool needs_second_pass(const attention_call &c, bool not_finite) {
    if (!tw_has(&c.key_mask))
        return false;
    unsigned any;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.or.pred p, 3, p;"
                 "  selp.u32 %0, 1, 0, p; }"
                 : "=r"(any)
                 : "r"((unsigned)not_finite)
                 : "memory");
    return __shfl_sync(~0u, any, 0);
}

template <typename S, typename Softmax>
static __global__ void __launch_bounds__((S::CONSUMER_WARPGROUPS + 1) * WARPGROUP_WARPS * WARP, 1)
    attention_prefill_kernel(const __grid_constant__ attention_call c,
                             const __grid_constant__ kv_tensor_maps maps) {
    if constexpr (IS_HOPPER || !S::WGMMA) {
        constexpr int WARPS = S::CONSUMER_WARPGROUPS * WARPGROUP_WARPS,
                      PRODUCER_REGISTERS = S::FP8 ? 40 : 56;
        prefill_shared<S> shared;
        shared.kv_pipeline.init_barriers(WARPGROUP_WARPS, WARPS);
        shared.q_pipeline.init_barriers(WARPGROUP_WARPS, WARPS);
        shared.staging_pipeline.init_barriers(WARPGROUP_WARPS, WARPGROUP_WARPS);
        if constexpr (S::WGMMA) {
            fence_mbarrier_init();
            if (maps.box_keys && threadIdx.x < 2)
                prefetch_tensor_map(&maps.k + threadIdx.x);
        }
        __syncthreads();
        /* Without a table every block has a job, and locates the first before the PDL wait. */
        if (c.list.table)
            pdl_wait_and_trigger();
        if (warp_index() >= WARPS) {
            if constexpr (S::WGMMA)
                setmaxnreg_dec<PRODUCER_REGISTERS>();
            const auto load_jobs = [&](auto producer) {
                for_each_job(c, [&](const attention_job &job) {
                    if (job.kv_begin < job.kv_end)
                        producer.load(job);
                });
                cp_async_wait_all();
                return (prefill_shared<S>)producer;
            };
            const prefill_shared<S> after_first_pass =
                load_jobs(prefill_producer<S, false>{shared, c, maps});
            if (needs_second_pass(c, false))
                load_jobs(prefill_producer<S, true>{after_first_pass, c, maps});
        } else {
            if constexpr (S::WGMMA)
                setmaxnreg_inc<(3 * 168 - PRODUCER_REGISTERS) / 2>();
            if (warp_index() >= WARPGROUP_WARPS)
                prefill_consumer<S, Softmax>::ping_pong_signal(1);
            bool not_finite;
#pragma unroll 1
            for (bool is_second = false;; is_second = true) {
                not_finite = false;
                for_each_job(c, [&](const attention_job &job) {
                    prefill_consumer<S, Softmax> consumer = {shared, c, job};
                    if (job.kv_begin < job.kv_end) {
                        shared.q_pipeline.consumer_wait();
                        consumer.mainloop();
                        shared.q_pipeline.advance();
                    }
                    not_finite |= consumer.epilogue(0);
                    not_finite |= consumer.epilogue(1);
                });
                if (is_second || !needs_second_pass(c, not_finite))
                    break;
            }
            __syncwarp();
            if (__any_sync(~0u, not_finite))
                for_each_job_number(c, [&](int number) {
                    repair_rows(c, number, warp_index() * WARP_ROWS, WARP_ROWS);
                });
        }
    }
}

template <typename S> static job_list prefill_job_list(const tw_gpu *gpu) {
    return {.tile_rows = S::ROWS,
            .wave = gpu->multiprocessors,
            .min_split_keys = 4 * S::KEYS,
            .tile_keys = S::KEYS};
}

/* Builds the TMA descriptors of K and V, unless the cache's format, pages or strides rule them
 * out. */
template <typename S>
static tw_status make_tensor_maps(kv_tensor_maps *maps, const tw_cache &cache) {
    const tw_kv_sequences &s = cache.sequences;
    const auto stack = [&](const tw_head_plane &p) {
        return tw_mapped_stack{p.data,
                               cache.dim * (int64_t)sizeof(typename S::T),
                               s.page_keys,
                               cache.heads,
                               p.row_stride,
                               p.head_stride,
                               p.page_stride ? s.pages : 1,
                               p.page_stride};
    };
    const int box_keys = tw_has(&s.page_table) ? std::gcd((int)s.page_keys, S::KEYS) : S::KEYS;
    if (!S::WGMMA || tw_layout_of(cache.k.format).bits != 8 * sizeof(typename S::T) ||
        box_keys % 8 || s.room < S::KEYS || s.pages == 0 || !tw_can_map(stack(cache.k.values)) ||
        !tw_can_map(stack(cache.v.values)))
        return TW_OK;
    maps->box_keys = box_keys;
    TW_TRY(tw_map_tiles(&maps->k, stack(cache.k.values), SWIZZLED_ROW_BYTES, box_keys, true));
    return tw_map_tiles(&maps->v, stack(cache.v.values), SWIZZLED_ROW_BYTES, box_keys, true);
}

template <typename S, typename Softmax>
static tw_status launch_prefill(const tw_gpu *gpu, const attention_call &call) {
    kv_tensor_maps maps = {};
    TW_TRY(make_tensor_maps<S>(&maps, call.cache));
    const unsigned blocks =
        tw_min(max_jobs(call.list, call.cache.sequences) * call.cache.heads, gpu->multiprocessors);
    TW_TRY(allow_shared_bytes(attention_prefill_kernel<S, Softmax>, S::BYTES));
    return launch_pdl(gpu, call.stream, attention_prefill_kernel<S, Softmax>,
                      {blocks, (S::CONSUMER_WARPGROUPS + 1) * WARPGROUP_WARPS, S::BYTES}, call,
                      maps);
}
