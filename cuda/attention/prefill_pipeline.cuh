/* The prefill attention kernel's tile shapes, shared memory and producer warpgroup.
 *
 * Shared memory holds one Q tile and a pipeline of stages, with full and empty mbarriers. A stage
 * is one K tile or one V tile, in 128-byte swizzled panels, and stages are filled in the order in
 * which the consumers use them. Whole tiles come by TMA where possible, and others by cp.async or
 * through registers, where a quantised cache is dequantised. */
#pragma once

#include "cuda/attention/operands.cuh"
#include "cuda/device/hopper.cuh"
#include "cuda/device/panels.cuh"
#include "cuda/device/pipeline.cuh"

/* The Q tile is ROWS x DIM and a KV tile is KEYS x DIM. Without WGMMA, a block must fit the 99 KiB
 * of the smallest GPUs, and has no setmaxnreg. With it, the producer has so few registers that the
 * code to dequantise would spill, so that is compiled only with DEQUANTISES. */
template <typename Operand, int DIM_, bool WGMMA_, bool DEQUANTISES_ = false> struct prefill_shape {
    using T = Operand;
    static constexpr bool WGMMA = WGMMA_, DEQUANTISES = DEQUANTISES_, FP8 = sizeof(T) == 1;
    static constexpr int DIM = DIM_, ROW_BYTES = DIM * sizeof(T);
    static constexpr int CONSUMER_WARPGROUPS = !WGMMA && DIM == 256 ? 1 : 2,
                         ROWS = CONSUMER_WARPGROUPS * WARPGROUP_WARPS * WARP_ROWS;
    static constexpr int KEYS = ROW_BYTES == 512    ? (WGMMA ? 80 : 32)
                                : !WGMMA            ? 64
                                : FP8 && DIM == 128 ? 256
                                                    : 128;
    /* Without the TMA, the producer loads a tile in passes of at most one key per thread. */
    static constexpr int PASS_KEYS = tw_min(KEYS, WARPGROUP_WARPS *WARP), PASSES = KEYS / PASS_KEYS;
    static constexpr int STAGE = KEYS * ROW_BYTES;
    /* FP8 V tiles pass through two staging buffers, from which they are transposed. */
    static constexpr int QUERY_BYTES = ROWS * ROW_BYTES, STAGES_AT = QUERY_BYTES + 2 * FP8 * STAGE;
    static constexpr int STAGES = tw_min((((WGMMA ? 224 : 96) << 10) - STAGES_AT) / STAGE, 6);
    static constexpr int MASKS_AT = STAGES_AT + STAGES * STAGE,
                         BARRIERS_AT = MASKS_AT + STAGES * PASSES * sizeof(uint4);
    static constexpr int BYTES = BARRIERS_AT + pipeline_state<STAGES>::BYTES +
                                 pipeline_state<1>::BYTES + pipeline_state<2>::BYTES;
    static_assert(BYTES <= (WGMMA ? 227 : 99) << 10);
};

/* The TMA loads whole tiles that need no dequantisation, in boxes that do not cross a page. */
struct kv_tensor_maps {
    CUtensorMap k, v;
    int box_keys; /* 0 if there are no maps. */
};

/* The layout of shared memory, and one thread's state in each of its three pipelines. */
template <typename S> struct prefill_shared {
    char *const memory = dynamic_shared();
    const unsigned base = shared_address(memory);
    pipeline_state<S::STAGES> kv_pipeline = {base + S::BARRIERS_AT};
    pipeline_state<1> q_pipeline = {kv_pipeline.barriers + kv_pipeline.BYTES};
    pipeline_state<2> staging_pipeline = {q_pipeline.barriers + q_pipeline.BYTES};

    __device__ panels queries() const { return {base, S::ROWS * SWIZZLED_ROW_BYTES}; }
    __device__ panels stage() const {
        return {base + S::STAGES_AT + kv_pipeline.stage * S::STAGE, S::KEYS * SWIZZLED_ROW_BYTES};
    }

    __device__ panels transposed_stage() const {
        return {stage().address, S::DIM * SWIZZLED_ROW_BYTES};
    }

    __device__ panels staging_tile() const {
        return {base + S::QUERY_BYTES + staging_pipeline.stage * S::STAGE,
                S::KEYS * SWIZZLED_ROW_BYTES};
    }

    /* The key mask's bits for the current K tile. */
    __device__ uint32_t *visible() const {
        return (uint32_t *)(memory + S::MASKS_AT) + kv_pipeline.stage * S::PASSES * WARPGROUP_WARPS;
    }
};

/* Each warp copies a quarter of a tile's rows, and its lane i looks up the address of the i-th.
 * With ZERO_MASKED, a masked key has a NULL row and is filled with zeros, so V cannot use the
 * TMA. */
template <typename S, bool ZERO_MASKED> struct prefill_producer : prefill_shared<S> {
    using prefill_shared<S>::kv_pipeline, prefill_shared<S>::q_pipeline,
        prefill_shared<S>::staging_pipeline;
    using prefill_shared<S>::stage, prefill_shared<S>::staging_tile;
    using T = typename S::T;
    static constexpr int WARP_KEYS = S::PASS_KEYS / WARPGROUP_WARPS,
                         PANELS = S::ROW_BYTES / SWIZZLED_ROW_BYTES;

    const attention_call &c;
    const kv_tensor_maps &maps;
    const unsigned lane = threadIdx.x % WARP, warp = warp_index() % WARPGROUP_WARPS;

    /* Copies the warp's COUNT rows with cp.async. The tile's rows from `rows` on become zeros. */
    template <int COUNT>
    __device__ void copy_rows(panels to, const char *lane_row, int rows) const {
        constexpr int FRAGMENTS = S::ROW_BYTES / FRAGMENT_BYTES;
        const int byte = lane % FRAGMENTS * FRAGMENT_BYTES,
                  limit = byte < c.cache.dim * (int)sizeof(T) ? rows : 0;
#pragma unroll 4
        for (int i = 0; i < COUNT; i += WARP / FRAGMENTS) {
            const int row = i + lane / FRAGMENTS;
            const char *from = row_of_lane({lane_row}, row).values;
            const bool exists = (int)warp * COUNT + row < limit && (!ZERO_MASKED || from);
            cp_async_up_to<FRAGMENT_BYTES>(to.at(warp * COUNT + row, byte), from + byte,
                                           exists ? FRAGMENT_BYTES : 0);
        }
    }

    template <tw_format FORMAT>
    __device__ void dequantise_rows(panels to, tw_weight_row lane_row, int rows) const {
        constexpr int COLUMNS = KV_FRAGMENT_COLUMNS<FORMAT>, FRAGMENTS = S::DIM / COLUMNS,
                      ROWS_PER_LOAD = WARP / FRAGMENTS;
        constexpr int LOADS = WARP_KEYS / ROWS_PER_LOAD, BATCH = FORMAT == TW_FORMAT_Q8_0 ? 2
                                                                 : LOADS % 5 == 0
                                                                     ? 5
                                                                     : tw_min(LOADS, 4);
        /* Otherwise every format's offsets would stay in the producer's few registers. */
        const unsigned lane = fresh_lane();
        if (FORMAT != TW_FORMAT_NVFP4)
            lane_row.scales = nullptr;
        const int column = lane % FRAGMENTS * COLUMNS, limit = column < c.cache.dim ? rows : 0;
#pragma unroll 1
        for (int first = lane / FRAGMENTS; first < WARP_KEYS; first += BATCH * ROWS_PER_LOAD) {
            kv_fragment<FORMAT> fragments[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                const tw_weight_row from = row_of_lane(lane_row, first + i * ROWS_PER_LOAD);
                fragments[i].load(from, column,
                                  (int)warp * WARP_KEYS + first + i * ROWS_PER_LOAD < limit &&
                                      (!ZERO_MASKED || from.values));
            }
#pragma unroll
            for (int i = 0; i < BATCH; i++)
#pragma unroll
                for (int o = 0; o < COLUMNS / VEC8; o++)
                    store_shared(to.at(warp * WARP_KEYS + first + i * ROWS_PER_LOAD,
                                       2 * (column + o * VEC8)),
                                 fragments[i].template vec8_in_order<T>(o));
        }
    }

    /* Arrives at a stage's full barrier. wgmma sees the warp's stores and cp.async copies only
     * after a proxy fence, which must first wait for them. */
    template <typename Pipeline>
    __device__ void commit(const Pipeline &pipeline, bool has_written) const {
        if constexpr (S::WGMMA) {
            if (has_written) {
                cp_async_wait_all();
                fence_proxy_async();
            }
        } else {
            mbarrier_track_cp_async(pipeline.full());
        }
        __syncwarp();
        if (lane == 0)
            pipeline.producer_commit();
    }

    __device__ void load_queries(const attention_job &job) {
        constexpr int COUNT = S::ROWS / WARPGROUP_WARPS, VEC8S = S::DIM / VEC8;
        const char *lane_row =
            c.row_in(c.q.values, job, min((int)(warp * COUNT + lane), job.rows - 1));
        q_pipeline.producer_acquire();
        if (S::FP8 || c.q.format == OPERAND_FORMAT<T>) {
            copy_rows<COUNT>(this->queries(), lane_row, job.rows);
        } else if constexpr (!S::FP8) {
#pragma unroll 1
            for (int i = lane; i < COUNT * VEC8S; i += WARP) {
                const int row = warp * COUNT + i / VEC8S, column = i % VEC8S * VEC8;
                store_shared(
                    this->queries().at(row, 2 * column),
                    widen_query_vec8<T>(load_query_vec8(row_of_lane({lane_row}, i / VEC8S).values,
                                                        c.q.format, column,
                                                        row < job.rows && column < c.cache.dim),
                                        c.q.format));
            }
        }
        commit(q_pipeline, true);
        q_pipeline.advance();
    }

    __device__ tw_weight_row find_row(const tw_head_rows &rows, const attention_job &job,
                                      int first) const {
        const int key = min(first + (int)(warp * WARP_KEYS + lane), job.kv_end - 1);
        if (ZERO_MASKED && !c.key_is_visible(job, key))
            return {};
        return kv_row(rows, tw_place_key(&c.cache.sequences, &job.range, key), job.kv_head);
    }

    /* Loads a tile by TMA, with one thread for each box. A warp issues its lanes' copies one by
     * one, so the boxes are spread over all four warps. */
    template <typename Pipeline>
    __device__ void tma_load_tile(const Pipeline &pipeline, panels to, const attention_job &job,
                                  int first, bool is_value) const {
        const int thread = lane * WARPGROUP_WARPS + warp, row = thread / PANELS * maps.box_keys,
                  panel = thread % PANELS;
        const tw_key_place at =
            tw_place_key(&c.cache.sequences, &job.range, first + (row < S::KEYS ? row : 0));
        pipeline.producer_acquire();
        if (thread == 0)
            mbarrier_expect_tx(pipeline.full(), S::STAGE);
        const tw_head_plane &plane = (is_value ? c.cache.v : c.cache.k).values;
        if (row < S::KEYS)
            tma_load(to.at(row, panel * SWIZZLED_ROW_BYTES), is_value ? &maps.v : &maps.k,
                     int4{panel * SWIZZLED_ROW_BYTES, at.row, job.kv_head,
                          plane.page_stride ? at.page : 0},
                     pipeline.full());
    }

    template <typename Pipeline>
    __device__ void load_tile(Pipeline &pipeline, panels to, const attention_job &job, int first,
                              bool is_value) {
        const bool uses_tma = S::WGMMA && !(ZERO_MASKED && is_value) && maps.box_keys &&
                              first + S::KEYS <= job.range.keys;
        const tw_head_rows &rows = is_value ? c.cache.v : c.cache.k;
        if (uses_tma) {
            if constexpr (S::WGMMA)
                tma_load_tile(pipeline, to, job, first, is_value);
        } else {
#pragma unroll 1
            for (int key = 0; key < S::KEYS; key += S::PASS_KEYS) {
                const tw_weight_row lane_row = find_row(rows, job, first + key);
                const int left = job.kv_end - first - key;
                pipeline.producer_acquire();
                if constexpr (!S::DEQUANTISES)
                    copy_rows<WARP_KEYS>(to.from_row(key), lane_row.values, left);
                else if (!S::WGMMA && rows.format == OPERAND_FORMAT<T>)
                    copy_rows<WARP_KEYS>(to.from_row(key), lane_row.values, left);
                else if (rows.format == TW_FORMAT_FP8)
                    dequantise_rows<TW_FORMAT_FP8>(to.from_row(key), lane_row, left);
                else if (rows.format == TW_FORMAT_Q8_0)
                    dequantise_rows<TW_FORMAT_Q8_0>(to.from_row(key), lane_row, left);
                else
                    dequantise_rows<TW_FORMAT_NVFP4>(to.from_row(key), lane_row, left);
            }
        }
        if (!is_value && tw_has(&c.key_mask))
#pragma unroll 1
            for (int word = warp; word < S::PASSES * WARPGROUP_WARPS; word += WARPGROUP_WARPS)
                this->visible()[word] =
                    __ballot_sync(~0u, c.key_is_visible(job, first + word * WARP + lane));
        commit(pipeline, !uses_tma);
        pipeline.advance();
    }

    /* wgmma cannot transpose an FP8 operand, so this writes V^T from a staging buffer into a stage.
     * Keys are permuted into the order of `a_fragments`. Of each 16 columns the even ones come
     * first, which avoids bank conflicts. */
    __device__ void transpose_values(const prefill_shared<S> &staged) {
        constexpr int BATCH = 4;
        staged.staging_pipeline.consumer_wait();
        kv_pipeline.producer_acquire();
        const panels from = staged.staging_tile(), to = this->transposed_stage();
        const unsigned key_address = from.at(warp * WARP_KEYS + lane, 0),
                       column_address = to.at(lane % 16, warp * WARP_KEYS + lane / 16 * 16);
#pragma unroll
        for (int first = 0; first < S::PASSES * S::DIM; first += 16 * BATCH) {
            const int key = first / S::DIM * S::PASS_KEYS, column = first % S::DIM;
            uint4 m[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                m[i] = ldmatrix_trans((key_address ^ (column + 16 * i) % SWIZZLED_ROW_BYTES) +
                                      key * SWIZZLED_ROW_BYTES +
                                      column / SWIZZLED_ROW_BYTES * from.panel_bytes);
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                stmatrix(column_address + (column + 16 * i) * SWIZZLED_ROW_BYTES +
                             to.offset_of(key),
                         uint4{prmt(m[i].x, m[i].y, 0x6420), prmt(m[i].x, m[i].y, 0x7531),
                               prmt(m[i].z, m[i].w, 0x6420), prmt(m[i].z, m[i].w, 0x7531)});
        }
        fence_proxy_async();
        commit(kv_pipeline, false);
        if (lane == 0)
            mbarrier_arrive(staged.staging_pipeline.empty());
        kv_pipeline.advance();
    }

    /* Loads one job in the order K0, Q, K1, V0, K2, V1, ..., to match the consumers' main loop. */
    __device__ void load(const attention_job &job)
        requires(!S::FP8)
    {
#pragma unroll 1
        for (int first = job.kv_begin; first - job.kv_stride < job.kv_end; first += job.kv_stride)
#pragma unroll 1
            for (int is_value = first >= job.kv_end; is_value < 2; is_value++)
                if (is_value && first == job.kv_begin)
                    load_queries(job);
                else
                    load_tile(kv_pipeline, stage(), job, first - is_value * job.kv_stride,
                              is_value);
    }

    /* In FP8 the consumers take K0, V0, K1, V1, ..., and each V tile is loaded into a staging
     * buffer one iteration before it is transposed. */
    __device__ void load(const attention_job &job)
        requires(S::FP8)
    {
        prefill_shared<S> earlier = *this;
#pragma unroll 1
        for (int first = job.kv_begin; first - job.kv_stride < job.kv_end; first += job.kv_stride) {
            const pipeline_state<2> current = staging_pipeline;
            if (first < job.kv_end)
                load_tile(staging_pipeline, staging_tile(), job, first, true);
            if (first > job.kv_begin)
                transpose_values(earlier);
            if (first < job.kv_end)
                load_tile(kv_pipeline, stage(), job, first, false);
            if (first == job.kv_begin)
                load_queries(job);
            earlier.staging_pipeline = current;
        }
    }
};
