/* Samples a token from each row of logits, by the rules in common/dense/sample.h. A block takes one
 * row of any dtype and stride, and reads it again in each pass.
 *
 * Top-k and top-p are one weighted radix select, in three passes of 11 bits with a histogram in
 * shared memory. Top-k gives every logit a weight of 1. Weights are in fixed point, so their sums
 * do not depend on the order of the atomics. The draw is a 32-way search, in which each warp sums
 * one part of the range that is left.
 *
 * A second kernel stores the tokens once every row is known to have one. */
#include "cuda/device/block_scan.cuh"
#include "cuda/device/elements.cuh"
#include "cuda/device/ptx.cuh"
#include "cuda/fault.cuh"
#include "cuda/launch.cuh"
#include "cuda/scratch.cuh"

#include "common/dense/sample.h"

constexpr int WARPS = WARP, THREADS = WARPS * WARP;
constexpr int DIGIT_BITS = 11, BUCKETS = 1 << DIGIT_BITS;
static_assert(BUCKETS == 2 * THREADS);

using mass = unsigned long long;
constexpr float LARGEST_WEIGHT = 0x1p39f; /* The largest vocabulary's mass then fits in 64 bits. */

/* Inside radix_select, each instantiation would have a copy of its own. */
static __shared__ mass histogram[BUCKETS];

static __device__ float logit(const tw_sample_problem &p, int column) {
    return load_float(tw_matrix_at(&p.logits, blockIdx.x, column), p.logits.dtype);
}

/* Gives every thread the `value` of the one thread that is `chosen`. */
template <typename T> static __device__ T broadcast(bool chosen, T value) {
    __shared__ T slot;
    __syncthreads();
    if (chosen)
        slot = value;
    __syncthreads();
    return slot;
}

/* Shared memory has no native 64-bit atomic add, so the carry is added separately. */
static __device__ void add_mass(mass *sum, mass x) {
    unsigned *words = (unsigned *)sum;
    const unsigned low = (unsigned)x, old = atomicAdd(&words[0], low);
    if (const unsigned high = (unsigned)(x >> 32) + (old + low < old))
        atomicAdd(&words[1], high);
}

/* Returns the largest key such that it and the larger ones weigh at least a target. Keys below
 * `floor` are ignored. `target_of` takes the weight of all the others, and returns a target from 1
 * to that weight. `for_each` visits the thread's logits. */
template <typename Each, typename Weight, typename Target>
static __device__ uint32_t radix_select(uint32_t floor, Each for_each, Weight weight_of,
                                        Target target_of) {
    struct progress {
        mass prefix, target;
    } found = {};
    /* A thread has this bucket and the one below, so the scan runs from the largest key down. */
    const int upper = BUCKETS - 1 - 2 * (int)threadIdx.x;
#pragma unroll 1
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        histogram[upper] = histogram[upper - 1] = 0;
        __syncthreads();
        for_each([&](float x) {
            const uint32_t key = tw_logit_key(x);
            if (key >= floor && key >> shift >> DIGIT_BITS == found.prefix)
                add_mass(&histogram[(key >> shift) % BUCKETS], weight_of(x));
        });
        __syncthreads();
        const mass first = histogram[upper], both = first + histogram[upper - 1];
        mass total = 0;
        const mass before = block_exclusive_scan<WARPS>(both, total);
        const mass target = shift == 2 * DIGIT_BITS ? target_of(total) : found.target;
        const mass rest = target - before;
        const bool in_second = rest > first;
        found = broadcast(
            before < target && rest <= both,
            progress{found.prefix * BUCKETS + upper - in_second, in_second ? rest - first : rest});
    }
    return (uint32_t)found.prefix;
}

/* Returns the first column at which the running sum of weights exceeds `uniform` times their total.
 * `weight_at` gives a column's weight, which is 0 if it is not kept. */
template <typename Weight>
static __device__ int draw(int columns, double uniform, Weight weight_at) {
    struct range {
        int first, count;
        mass rest; /* The mass to skip within the range, which has more. */
    } left = {0, columns, 0};
#pragma unroll 1
    while (left.count > 1) {
        const int each = (left.count + WARPS - 1) / WARPS, skipped = (int)warp_index() * each;
        const int first = left.first + skipped, count = min(each, left.count - skipped);
        mass own = 0;
        for (int i = threadIdx.x % WARP; i < count; i += WARP)
            own += weight_at(first + i);
        mass total = 0;
        const mass before = block_exclusive_scan<WARPS>(own, total);
        const mass rest =
            left.count == columns ? min((mass)(uniform * (double)total), total - 1) : left.rest;
        const mass earlier_warps = __shfl_sync(~0u, before, 0);
        left = broadcast(before <= rest && rest - before < own,
                         range{first, count, rest - earlier_warps});
    }
    return left.first;
}

/* Returns the row's token, or a negative number as in common/dense/sample.h. */
static __device__ int32_t sample_row(const tw_sample_problem &p) {
    /* A rank orders by logit and then by the lower column. A NaN ranks as +inf. */
    __shared__ unsigned long long warp_ranks[WARPS];
    unsigned long long rank = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < p.vocabulary; i += THREADS) {
        const float x = logit(p, i);
        rank =
            max(rank, (unsigned long long)tw_logit_key(x == x ? x : INFINITY) << 32 | ~(uint32_t)i);
    }
    const float own_largest = rank ? tw_logit_of_key((uint32_t)(rank >> 32)) : -INFINITY;
    rank = lanes_max(rank, WARP);
    if (threadIdx.x % WARP == 0)
        warp_ranks[threadIdx.x / WARP] = rank;
    __syncthreads();
    rank = lanes_max(warp_ranks[threadIdx.x % WARP], WARP);
    const float largest = tw_logit_of_key((uint32_t)(rank >> 32));
    const int best = (int)~(uint32_t)rank;
    if (largest == -INFINITY)
        return TW_NO_FINITE_LOGIT;
    if (largest == INFINITY)
        return TW_FIRST_BAD_LOGIT - best;
    if (p.greedy)
        return best;

    const auto each_logit = [&](auto visit) {
#pragma unroll 4
        for (int i = threadIdx.x; i < p.vocabulary; i += THREADS)
            visit(logit(p, i));
    };
    const auto one = [](float) { return (mass)1; };
    const auto weight = [&](float x) {
        return __float2ull_rn(exp2f((x - largest) * p.scale) * LARGEST_WEIGHT);
    };
    uint32_t threshold = tw_logit_key(tw_logit_threshold(largest, p.negligible_gap));
    if (p.top_k) {
        const auto top_k = [&](mass total) { return min(total, (mass)p.top_k); };
        /* The k-th of the threads' maxima is a lower bound, which saves most of the atomics. */
        if (p.top_k <= THREADS)
            threshold = max(threshold,
                            radix_select(0, [&](auto visit) { visit(own_largest); }, one, top_k));
        threshold = radix_select(threshold, each_logit, one, top_k);
    }
    if (p.top_p < 1)
        threshold = radix_select(threshold, each_logit, weight, [&](mass total) {
            return min(total, __double2ull_ru((double)p.top_p * (double)total));
        });
    threshold = max(threshold, tw_logit_key(tw_logit_threshold(largest, p.min_p_gap)));
    return draw(p.vocabulary, tw_sample_uniform(&p, blockIdx.x), [&](int column) {
        const float x = logit(p, column);
        return tw_logit_key(x) >= threshold ? weight(x) : 0;
    });
}

static __global__ void __launch_bounds__(THREADS)
    sample_kernel(const __grid_constant__ tw_sample_problem p, int32_t *results) {
    pdl_wait_and_trigger();
    const int32_t result = sample_row(p);
    if (threadIdx.x == 0)
        results[blockIdx.x] = result;
}

/* Unless the fault record is watched, a refused call's tokens are all -1. */
static __global__ void __launch_bounds__(THREADS)
    sample_store_kernel(const __grid_constant__ tw_sample_problem p, const int32_t *results,
                        const __grid_constant__ fault_target faults) {
    pdl_wait_and_trigger();
    tw_batch_fault fault = {};
    for (int row = threadIdx.x; row < p.rows && !fault.kind; row += THREADS)
        fault = tw_sample_fault(row, results[row]);
    const bool refuses = __syncthreads_or(fault.kind);
    if (refuses)
        record_lowest(faults, fault);
    if (refuses && faults.record->is_watched)
        return;
    for (int row = threadIdx.x; row < p.rows; row += THREADS)
        tw_store_token(&p, row, refuses ? -1 : results[row]);
}

tw_status tw_cuda_sample(const tw_gpu *gpu, const tw_sample_problem *p) {
    fault_target faults;
    TW_TRY(tw_find_fault_target(&faults));
    char *results;
    return tw_with_scratch(gpu, p->stream, {{&results, p->rows * (int64_t)sizeof(int32_t)}}, [&] {
        TW_TRY(launch_pdl(gpu, p->stream, sample_kernel, {(unsigned)p->rows, WARPS}, *p,
                          (int32_t *)results));
        return launch_pdl(gpu, p->stream, sample_store_kernel, {1, WARPS}, *p, (int32_t *)results,
                          faults);
    });
}
