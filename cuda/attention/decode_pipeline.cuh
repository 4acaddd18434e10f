/* One decode warp's multistage cp.async pipeline. A stage holds 16 keys and their values in the
 * cache's format. The warp is both producer and consumer, so it needs no mbarriers. Loads into
 * registers could not run ahead like this, because they are all waited for together. */
#pragma once

#include "cuda/attention/operands.cuh"
#include "cuda/device/async.cuh"

constexpr int WARP_TILE_KEYS = 16;

template <tw_format FORMAT, int DIM, int STAGES> struct decode_pipeline {
    /* ROW_BYTES leaves out q8_0's d. */
    static constexpr int ROW_BYTES = DIM * tw_layout_of(FORMAT).bits / 8,
                         SCALE_BYTES = FORMAT == TW_FORMAT_NVFP4 ? DIM / 16 : 0;
    /* Rows are copied in chunks of their alignment. With its d, a q8_0 row is 17 chunks. They go
     * through L1, since two copies often share a sector. */
    static constexpr bool IS_Q8_0 = FORMAT == TW_FORMAT_Q8_0;
    static constexpr int CHUNK = kv_row_alignment(FORMAT, DIM);
    static constexpr int LINE = 8 * CHUNK, ROW_LANES = tw_min(ROW_BYTES, LINE) / CHUNK;

    /* The padding avoids bank conflicts in the reads of mma_decode_warp. */
    struct alignas(16) stage {
        char keys[WARP_TILE_KEYS][ROW_BYTES + (IS_Q8_0 ? 16 : (ROW_BYTES >= LINE) * 64)];
        char values[WARP_TILE_KEYS][ROW_BYTES + 16];
        char scales[tw_max(2 * WARP_TILE_KEYS * SCALE_BYTES, 1)];
    };
    typedef stage stages[STAGES];

    const attention_call &c;
    const attention_job &job;
    stages &memory;
    const unsigned lane = threadIdx.x % WARP;
    stage *current = memory;
    int next_key; /* The first key of the next tile to copy */
    /* The rows of the last tile copied: lanes 0 to 15 hold its keys, and 16 to 31 its values. */
    tw_weight_row rows = {};

    __device__ tw_weight_row key(int i) const {
        return {current->keys[i], current->scales + i * SCALE_BYTES};
    }
    __device__ tw_weight_row value(int i) const {
        return {current->values[i], current->scales + (WARP_TILE_KEYS + i) * SCALE_BYTES};
    }

    __device__ const tw_head_rows &lane_tensor() const {
        return lane < WARP_TILE_KEYS ? c.cache.k : c.cache.v;
    }

    /* Keys past the job's end read the last key's row. */
    __device__ void find_rows() {
        const int key = min(next_key + (int)lane % WARP_TILE_KEYS, job.kv_end - 1);
        rows =
            kv_row(lane_tensor(), tw_place_key(&c.cache.sequences, &job.range, key), job.kv_head);
    }

    __device__ void find_next_rows() {
        if (tw_has(&c.cache.sequences.page_table) || next_key + WARP_TILE_KEYS > job.kv_end) {
            find_rows();
        } else {
            rows.values += job.kv_stride * lane_tensor().values.row_stride;
            rows.scales += job.kv_stride * lane_tensor().block_scales.row_stride;
        }
    }

    /* Columns past the head dimension are filled with zeros. q8_0 has none. */
    __device__ void copy_rows() const {
        const int byte = lane % ROW_LANES * CHUNK;
#pragma unroll
        for (int first = 0; first < 2 * WARP_TILE_KEYS; first += WARP / ROW_LANES) {
            const int row = first % WARP_TILE_KEYS + lane / ROW_LANES;
            const char *from = row_of_lane({rows.values}, first + lane / ROW_LANES).values + byte;
            const unsigned to =
                shared_address((first < WARP_TILE_KEYS ? key(row) : value(row)).values) + byte;
#pragma unroll
            for (int i = 0; i < ROW_BYTES; i += LINE)
                cp_async_if<CHUNK, !IS_Q8_0>(
                    IS_Q8_0 || (byte + i) / CHUNK * KV_FRAGMENT_COLUMNS<FORMAT> < c.cache.dim,
                    to + i, from + i);
        }
        if constexpr (IS_Q8_0) {
            const int row = lane % WARP_TILE_KEYS;
            const unsigned to =
                shared_address((lane < WARP_TILE_KEYS ? key(row) : value(row)).values);
            cp_async_if<CHUNK, false>(true, to + ROW_BYTES, rows.values + ROW_BYTES);
        }
#pragma unroll
        for (int i = 0; i < SCALE_BYTES; i += 4)
            cp_async_if<4>(16 * i < c.cache.dim, shared_address(key(lane).scales) + i,
                           rows.scales + i);
    }

    /* Zeroes masked values, since P = 0 would not cancel a NaN. `visible` holds the tile's 16 bits
     * twice, and two lanes share a row. In NVFP4 and q8_0 only the scales can be NaN. */
    __device__ void zero_masked_values(unsigned visible) const {
        if (!(visible >> lane & 1)) {
            const tw_weight_row row = value(lane % WARP_TILE_KEYS);
            const unsigned side = lane / WARP_TILE_KEYS;
            if constexpr (FORMAT == TW_FORMAT_NVFP4) {
#pragma unroll
                for (int i = 0; i < SCALE_BYTES / 4; i++)
                    ((uint16_t *)row.scales)[2 * i + side] = 0;
            } else if constexpr (IS_Q8_0) {
#pragma unroll
                for (int i = 0; i < DIM / TW_Q8_0_COLUMNS / 2; i++)
                    *(uint16_t *)&row.values[(2 * i + side) * TW_Q8_0_BYTES] = 0;
            } else {
#pragma unroll
                for (int i = 0; i < ROW_BYTES / FRAGMENT_BYTES / 2; i++)
                    ((uint4 *)row.values)[2 * i + side] = {};
            }
        }
        __syncwarp();
    }

    /* Starts the next tile's copy into the current stage, and advances to the following stage. */
    __device__ void refill(bool is_first = false) {
        __syncwarp();
        if (next_key < job.kv_end) {
            if (!is_first)
                find_next_rows();
            copy_rows();
        }
        cp_async_commit();
        next_key += job.kv_stride;
        current = current == memory + STAGES - 1 ? memory : current + 1;
    }

    /* This reads no memory but a page table, so it can precede the PDL wait. */
    __device__ void start_at(int first) {
        next_key = first;
        if (next_key < job.kv_end)
            find_rows();
        pin(rows.values), pin(rows.scales);
    }

    __device__ void prologue() {
#pragma unroll 1
        for (int i = 0; i < STAGES; i++)
            refill(i == 0);
    }

    __device__ void consumer_wait() const {
        cp_async_wait<STAGES - 1>();
        __syncwarp();
    }
};
