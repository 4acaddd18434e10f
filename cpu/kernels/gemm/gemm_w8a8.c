/* The GEMM of gemm.h on int8 weights and int8 tokens (W8A8), with VNNI or the matrix unit. A row
 * and a token each have one scale, so the sums stay in int32 for the whole of K, and are exact.
 *
 * Tokens that come as int8 are packed as they are. Float ones are quantised while they are packed,
 * each by its own largest magnitude over 127, which is why a call packs whole rows. */
#if TW_INT16_DOT
#define TW_INT_OPERANDS 8
#define FINISH_SUMS finish_sums
#include "cpu/kernels/gemm/gemm.h"
#include "cpu/kernels/gemm/quantise_int8.h"

typedef struct packed_block {
    _Alignas(64) float scales[VEC_PAIR];
    uint32_t offsets[VEC_PAIR]; /* A_BIAS times each token's sum */
    operand x[];                /* B [K][VEC_PAIR] */
} packed_block;

static int64_t packed_bytes(int columns) {
    return (int64_t)sizeof(packed_block) + tw_round_up(columns, QUANT_GROUP) * VEC_PAIR;
}

/* Copies `count` bytes plus `bias`, and pads them to `depth`. */
TW_INLINE void copy_bytes(operand *to, int depth, const char *from, int64_t stride, int count,
                          uint8_t bias) {
    int i = 0;
    for (; stride == 1 && i + 4 * LANES <= count; i += 4 * LANES)
        vec_store(&to[i], (vec)((u8vec)vec_load(&from[i]) + bias));
    for (; i < depth; i++)
        to[i] = (operand)((i < count ? from[i * stride] : 0) + bias);
}

static float largest_in_token(const tw_token_rows *x, int token) {
    magnitude_search search = {0};
    for (int first = 0; first < x->view.columns; first += QUANT_GROUP) {
        _Alignas(64) float staged[QUANT_GROUP];
        const tw_matrix_view from = token_columns(x, token, first);
        search_magnitudes(&search, stage_row(staged, QUANT_GROUP, &from), QUANT_GROUP);
    }
    return largest_found(&search);
}

static void gemm_pack_w8a8(char *packed, const tw_token_rows *x, int first) {
    packed_block *block = (packed_block *)packed;
    const int columns = x->view.columns, count = staged_tokens(x);
    const bool is_int8 = x->view.dtype == TW_INT8;
    float factors[VEC_PAIR];
    for (int t = 0; t < count; t++) {
        const float largest = is_int8 || t >= x->count ? LARGEST_INT8 : largest_in_token(x, t);
        factors[t] = LARGEST_INT8 / largest;
        block->scales[t] = largest / LARGEST_INT8;
    }
    uvec offsets[2] = {{0}};
    for (; first < columns; first += QUANT_GROUP) {
        const int depth = padded_depth(first, columns, QUANT_GROUP);
        operand *b = &block->x[first * VEC_PAIR];
        _Alignas(64) operand rows[VEC_PAIR][STAGED_LD];
        for (int t = 0; t < count; t++) {
            const tw_matrix_view from = token_columns(x, t, first);
            _Alignas(64) float staged[QUANT_GROUP];
            prefetch_for_packing(x, t, from, b, depth);
            if (is_int8)
                copy_bytes(rows[t], depth, from.data, from.column_stride, from.columns, 0);
            else
                round_to_int8(rows[t], stage_row(staged, QUANT_GROUP, &from), QUANT_GROUP,
                              factors[t], 0);
        }
        pack_b_transposed(b, VEC_PAIR, rows[0], STAGED_LD, count, depth);
        for (int t = 0; t < count; t += LANES)
            offsets[t / LANES] += (uvec)bias_products(&b[t * LANE_DEPTH], VEC_PAIR, depth);
    }
    memcpy(block->offsets, offsets, sizeof offsets);
}

static void fill_group(const group_k_block *g) {
    const tw_weight_view *view = g->group.views[0];
    const int64_t stride = view->values.column_stride;
    const int count = (int)tw_min(g->depth, view->columns - g->column);
    for (int i = 0; i < g->group.count; i++) {
        const char *row = stored_row(TW_FORMAT_INT8, &g->group, i).values;
        copy_bytes(&g->to[i * g->ld], g->depth, row + g->column * stride, stride, count, A_BIAS);
        if (g->ahead)
            streams_advance(g->ahead);
    }
}

TW_INLINE void multiply_k_block(k_block_args args, filled_rows filled, side_work side) {
    (void)filled;
    args.b = (const char *)args.b + sizeof(packed_block);
    microkernel_k_block(args, side);
}

/* The biased sums may have wrapped around. The true ones fit, up to TW_W8A8_COLUMNS. */
TW_INLINE void finish_sums(float *acc, int rows, const char *block, int token) {
    const packed_block *own = (const packed_block *)block;
    const uvec offsets = A_BIAS ? (uvec)vec_load(&own->offsets[token]) : (uvec){0};
    const vec scales = vec_load(&own->scales[token]);
#pragma GCC unroll 4
    for (int at = 0; at < rows * VEC_PAIR; at += VEC_PAIR) {
        const ivec sums = (ivec)((uvec)vec_load(&acc[at]) - offsets);
        vec_store(&acc[at], __builtin_convertvector(sums, vec) * scales);
    }
}

const tw_gemm_kernel TW_PER_ISA(tw_gemm_w8a8) = {GEMM_KERNEL(gemm_pack_w8a8), .is_w8a8 = true,
                                                 .max_gemv_tokens = TW_GEMV_TOKENS};
#endif
