/* The stages of shared memory through which chunks reach the scan, and the warps that fill them. */
#pragma once

#include "cuda/async.cuh"
#include "cuda/gdn/chunk.cuh"

constexpr int WARP_ROWS = 16, MOST_SCANNERS = 4, LOADERS = 2, MOST_STAGES = 4;

/* Rows are padded to an odd number of pieces. Those past the chunk's end are zeros. */
struct scan_stage {
    nv_bfloat16 k[CHUNK][DEPTH + 8], q[CHUNK][DEPTH + 8];
    nv_bfloat16 v[CHUNK][MOST_SCANNERS * WARP_ROWS + 8];
    token_terms terms[CHUNK];
};

/* What a block does for one segment. */
struct scan_job {
    tw_placement own;
    int head;
    int from, to;  /* Positions in the sequence. */
    int first_row; /* Of the state, or with `identity` of M. */
    bool outputs;  /* Or else it only finds its rows of the segment's map. */
    bool identity;
};

/* Each warp keeps its own place in the ring. */
struct scan_ring {
    char *memory; /* The stages, and then a full and an empty barrier for each. */
    int stages;
    int place = 0;
    unsigned parity = 0;

    static constexpr int bytes(int stages) {
        return stages * (sizeof(scan_stage) + 2 * BARRIER_BYTES);
    }

    __device__ scan_stage &stage() const { return ((scan_stage *)memory)[place]; }

    __device__ unsigned full(int i) const {
        return shared_address(memory) + stages * sizeof(scan_stage) + 2 * i * BARRIER_BYTES;
    }

    __device__ unsigned empty(int i) const { return full(i) + BARRIER_BYTES; }

    __device__ void initialise(int scanners) const {
        if ((int)threadIdx.x < stages) {
            barrier_init(full(threadIdx.x), LOADERS * WARP);
            barrier_init(empty(threadIdx.x), scanners);
        }
        __syncthreads();
    }

    __device__ void advance() {
        if (++place == stages) {
            place = 0;
            parity ^= 1;
        }
    }
};

/* CHUNK rows of COLUMNS and some padding, of which `tokens` rows of `columns` exist. */
template <int COLUMNS, int PITCH>
static __device__ __forceinline__ void load_rows(nv_bfloat16 (&to)[CHUNK][PITCH], const char *from,
                                                 int64_t stride, int tokens, int columns,
                                                 int thread) {
    constexpr int PIECES = COLUMNS * sizeof(nv_bfloat16) / PIECE, AT_ONCE = LOADERS * WARP / PIECES;
    const int row = thread / PIECES, byte = thread % PIECES * PIECE;
    const int rows_left = byte < columns * (int)sizeof(nv_bfloat16) ? tokens - row : 0;
    const unsigned own = shared_address(to[row]) + byte;
    from += row * stride + byte;
#pragma unroll
    for (int i = 0; i < CHUNK; i += AT_ONCE, from += AT_ONCE * stride)
        copy_async_up_to<PIECE>(own + i * sizeof to[0], from, i < rows_left ? PIECE : 0);
}

/* By the loading warps, whose threads are numbered by `thread`. */
static __device__ __forceinline__ void load_chunks(scan_ring &ring, const chunked_call &c,
                                                   const scan_job &job, int rows, int thread) {
    constexpr int THREADS = LOADERS * WARP, STRIP = MOST_SCANNERS * WARP_ROWS;
    const head_place head = c.place(job.head), key_head = {head.key_head};
    const int values = job.identity ? 0 : min(c.value_dim - job.first_row, rows);
#pragma unroll 1
    for (int from = job.from, tokens; from < job.to; from += tokens, ring.advance()) {
        tokens = chunk_tokens(c.batch, job.own, from);
        const int token = job.own.first_token + from;
        const char *terms = (const char *)c.terms_at(job.head, token);
        scan_stage &stage = ring.stage();
        barrier_wait(ring.empty(ring.place), ring.parity ^ 1);
        load_rows<DEPTH>(stage.k, head_row(c.k, key_head, token, 0).data, c.k.token_stride, tokens,
                         c.key_dim, thread);
        if (job.outputs)
            load_rows<DEPTH>(stage.q, head_row(c.q, key_head, token, 0).data, c.q.token_stride,
                             tokens, c.key_dim, thread);
        load_rows<STRIP>(stage.v,
                         head_row(c.v, head, token, 0).data + job.first_row * sizeof(nv_bfloat16),
                         c.v.token_stride, tokens, values, thread);
#pragma unroll
        for (int first = 0; first < (int)sizeof stage.terms; first += THREADS * PIECE)
            if (const int byte = first + thread * PIECE; byte < (int)sizeof stage.terms)
                copy_async_up_to<PIECE>(shared_address(stage.terms) + byte, terms + byte,
                                        tokens * (int)sizeof(token_terms) - byte);
        barrier_arrive_after_copies(ring.full(ring.place));
    }
}
