/* A block's shared memory, and the warpgroup that fills it. It holds a job's queries, and a ring of
 * stages. Each stage is one tile of keys or of values, in the order in which they are used. */
#pragma once

#include "cuda/attention/operands.cuh"
#include "cuda/hopper.cuh"
#include "cuda/panels.cuh"

/* Without WGMMA, a block must fit the 99 KiB of the smallest GPUs, and cannot trade registers. */
template <typename Operand, int DIM_, bool WGMMA_> struct tile_shape {
    using T = Operand;
    static constexpr bool WGMMA = WGMMA_, FP8 = sizeof(T) == 1;
    static constexpr int DIM = DIM_, ROW_BYTES = DIM * sizeof(T);
    static constexpr int GROUPS = !WGMMA && DIM == 256 ? 1 : 2,
                         ROWS = GROUPS * GROUP_WARPS * WARP_ROWS;
    static constexpr int KEYS = ROW_BYTES == 512 ? (WGMMA ? 80 : 32) : WGMMA ? 128 : 64;
    static constexpr int STAGE = KEYS * ROW_BYTES;
    /* FP8 values wait in two more stages to be transposed. */
    static constexpr int QUERY_BYTES = ROWS * ROW_BYTES, RING_AT = QUERY_BYTES + 2 * FP8 * STAGE;
    static constexpr int STAGES = tw_min((((WGMMA ? 224 : 96) << 10) - RING_AT) / STAGE, 6);
    static constexpr int MASKS_AT = RING_AT + STAGES * STAGE,
                         BARRIERS_AT = MASKS_AT + STAGES * sizeof(uint4);
    static constexpr int BYTES = BARRIERS_AT + stage_ring<STAGES>::BYTES + stage_ring<1>::BYTES;
};

/* The TMA brings whole tiles that need no decoding, in boxes that stay within a page. */
struct cache_maps {
    CUtensorMap k, v;
    int box_keys; /* 0 if there are no maps. */
};

template <typename S> struct tile_memory {
    char *const memory = dynamic_shared();
    const unsigned base = shared_address(memory);
    stage_ring<S::STAGES> ring = {base + S::BARRIERS_AT};
    stage_ring<1> query_ring = {ring.barriers + ring.BYTES};

    __device__ panels queries() const { return {base, S::ROWS * SWIZZLED_ROW_BYTES}; }
    __device__ panels stage() const {
        return {base + S::RING_AT + ring.place * S::STAGE, S::KEYS * SWIZZLED_ROW_BYTES};
    }

    /* With a key mask, a bit for each of the stage's keys. */
    __device__ uint4 &shown() const { return ((uint4 *)(memory + S::MASKS_AT))[ring.place]; }
};

/* Each warp takes a quarter of the rows, and lane i finds the i-th of those. */
template <typename S> struct tile_loader : tile_memory<S> {
    using tile_memory<S>::ring, tile_memory<S>::query_ring, tile_memory<S>::stage;
    using T = typename S::T;
    static constexpr int SHARE = S::KEYS / GROUP_WARPS, PANELS = S::ROW_BYTES / SWIZZLED_ROW_BYTES;

    const attention_call &c;
    const cache_maps &maps;
    const unsigned lane = threadIdx.x % WARP, warp = own_warp() % GROUP_WARPS;

    /* The warp's COUNT rows. Those from `rows` on become zeros. */
    template <int COUNT> __device__ void copy_rows(panels to, const char *own, int rows) const {
        constexpr int PIECES = S::ROW_BYTES / PIECE_BYTES;
        const int byte = lane % PIECES * PIECE_BYTES,
                  limit = byte < c.cache.dim * (int)sizeof(T) ? rows : 0;
#pragma unroll 4
        for (int i = 0; i < COUNT; i += WARP / PIECES) {
            const int row = i + lane / PIECES;
            copy_async_up_to<PIECE_BYTES>(to.at(warp * COUNT + row, byte),
                                          row_of_lane({own}, row).values + byte,
                                          (int)warp * COUNT + row < limit ? PIECE_BYTES : 0);
        }
    }

    template <tw_format FORMAT>
    __device__ void decode_rows(panels to, tw_weight_row own, int rows) const {
        constexpr int COLUMNS = plain_piece<FORMAT>::COLUMNS, PIECES = S::DIM / COLUMNS,
                      AT_ONCE = WARP / PIECES;
        constexpr int LOADS = SHARE / AT_ONCE, BATCH = LOADS % 5 == 0 ? 5 : tw_min(LOADS, 4);
        const int column = lane % PIECES * COLUMNS, limit = column < c.cache.dim ? rows : 0;
#pragma unroll 1
        for (int first = lane / PIECES; first < SHARE; first += BATCH * AT_ONCE) {
            cached_run<FORMAT> runs[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                runs[i].load(row_of_lane(own, first + i * AT_ONCE), column,
                             (int)warp * SHARE + first + i * AT_ONCE < limit);
#pragma unroll
            for (int i = 0; i < BATCH; i++)
#pragma unroll
                for (int o = 0; o < COLUMNS / OCTET; o++)
                    store_shared(
                        to.at(warp * SHARE + first + i * AT_ONCE, 2 * (column + o * OCTET)),
                        runs[i].octet(o));
        }
    }

    /* wgmma sees the warp's stores and copies only after a fence, which has to wait for them. */
    __device__ void hand_over(unsigned full, bool has_written) const {
        if constexpr (S::WGMMA) {
            if (has_written) {
                wait_for_all_copies();
                publish_to_tma();
            }
        } else {
            barrier_wait_also_for_copies(full);
        }
        __syncwarp();
        if (lane == 0)
            barrier_arrive(full);
    }

    __device__ void load_queries(const attention_job &job) {
        constexpr int COUNT = S::ROWS / GROUP_WARPS, OCTETS = S::DIM / OCTET;
        const char *own = c.row_in(c.q.values, job, min((int)(warp * COUNT + lane), job.rows - 1));
        query_ring.wait_until_empty();
        if (S::FP8 || c.q.format == (std::is_same_v<T, half> ? TW_FORMAT_FP16 : TW_FORMAT_BF16)) {
            copy_rows<COUNT>(this->queries(), own, job.rows);
        } else if constexpr (!S::FP8) {
#pragma unroll 1
            for (int i = lane; i < COUNT * OCTETS; i += WARP) {
                const int row = warp * COUNT + i / OCTETS, column = i % OCTETS * OCTET;
                store_shared(this->queries().at(row, 2 * column),
                             query_octet<T>(row_of_lane({own}, i / OCTETS).values, c.q.format,
                                            column, row < job.rows && column < c.cache.dim));
            }
        }
        hand_over(query_ring.full(), true);
        query_ring.advance();
    }

    __device__ tw_weight_row find_row(const tw_head_rows &rows, const attention_job &job,
                                      int first) const {
        const int key = min(first + (int)(warp * SHARE + lane), job.to - 1);
        return cached_row(rows, tw_place_key(&c.cache.sequences, &job.span, key), job.head);
    }

    /* A thread for each box. */
    __device__ void copy_boxes(const attention_job &job, int first, bool values) const {
        const int thread = warp * WARP + lane, row = thread / PANELS * maps.box_keys,
                  panel = thread % PANELS;
        const tw_key_place at =
            tw_place_key(&c.cache.sequences, &job.span, first + (row < S::KEYS ? row : 0));
        ring.wait_until_empty();
        if (thread == 0)
            barrier_expect(ring.full(), S::STAGE);
        const tw_head_plane &plane = (values ? c.cache.v : c.cache.k).values;
        if (row < S::KEYS)
            copy_box(
                stage().at(row, panel * SWIZZLED_ROW_BYTES), values ? &maps.v : &maps.k,
                int4{panel * SWIZZLED_ROW_BYTES, at.row, job.head, plane.page_stride ? at.page : 0},
                ring.full());
    }

    __device__ void load_tile(const attention_job &job, int first, bool values) {
        const bool in_boxes = S::WGMMA && maps.box_keys && first + S::KEYS <= job.span.keys;
        const tw_head_rows &rows = values ? c.cache.v : c.cache.k;
        if (in_boxes) {
            if constexpr (S::WGMMA)
                copy_boxes(job, first, values);
        } else {
            const tw_weight_row own = find_row(rows, job, first);
            ring.wait_until_empty();
            if constexpr (!std::is_same_v<T, nv_bfloat16>)
                copy_rows<SHARE>(stage(), own.values, job.to - first);
            else if (rows.format == TW_FORMAT_BF16)
                copy_rows<SHARE>(stage(), own.values, job.to - first);
            else if (rows.format == TW_FORMAT_FP8)
                decode_rows<TW_FORMAT_FP8>(stage(), own, job.to - first);
            else
                decode_rows<TW_FORMAT_NVFP4>(stage(), own, job.to - first);
        }
        if (!values && tw_has(&c.key_mask))
            (&this->shown().x)[warp] = __ballot_sync(~0u, c.shows(job, first + warp * WARP + lane));
        hand_over(ring.full(), !in_boxes);
        ring.advance();
    }

    __device__ panels waiting_values(int first) const {
        return {this->base + S::QUERY_BYTES + first / S::KEYS % 2 * S::STAGE,
                S::KEYS * SWIZZLED_ROW_BYTES};
    }

    __device__ void fetch_values(const attention_job &job, int first) const {
        if (first < job.to)
            copy_rows<SHARE>(waiting_values(first), find_row(c.cache.v, job, first).values,
                             job.to - first);
        end_copy_group();
    }

    /* FP8 cannot be a turned operand, so the stage gets a row for each column. Keys come in the
     * order of `left_operand`. Of each 16 columns the even ones come first, which avoids bank
     * conflicts. */
    __device__ void transpose_values(int first) {
        wait_for_copies<1>();
        __syncwarp();
        ring.wait_until_empty();
#pragma unroll 4
        for (int column = 0; column < S::DIM; column += 16) {
            const uint4 m =
                load_matrices_turned(waiting_values(first).at(warp * SHARE + lane, column));
            store_matrices(stage().at(column + lane % 16, warp * SHARE + lane / 16 * 16),
                           uint4{pick_bytes(m.x, m.y, 0x6420), pick_bytes(m.x, m.y, 0x7531),
                                 pick_bytes(m.z, m.w, 0x6420), pick_bytes(m.z, m.w, 0x7531)});
        }
        publish_to_tma();
        hand_over(ring.full(), false);
        ring.advance();
    }

    /* A tile's keys come before the values of the tile before it, except in FP8. */
    __device__ void load(const attention_job &job) {
        if constexpr (S::FP8)
            fetch_values(job, job.from);
#pragma unroll 1
        for (int first = job.from; first < job.to + (S::FP8 ? 0 : S::KEYS); first += S::KEYS) {
            if constexpr (S::FP8) {
                load_tile(job, first, false);
                if (first == job.from)
                    load_queries(job);
                fetch_values(job, first + S::KEYS);
                transpose_values(first);
            } else {
#pragma unroll 1
                for (int values = first >= job.to; values < 2; values++)
                    if (values && first == job.from)
                        load_queries(job);
                    else
                        load_tile(job, first - values * S::KEYS, values);
            }
        }
    }
};
