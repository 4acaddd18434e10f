/* The terms of one chunk of KDA that do not depend on the state. kda_prefill.c defines the symbols.
 *
 * G and P have a decay inside their sums over the channels, so neither is one GEMM. But if the
 * chunk is halved after token m, d(j, i) = d(j, m) d(m, i) for j <= m < i, and the block below the
 * diagonal is the product of the rows k_i d(m, i), or q_i d(m, i), with the rows k_j d(j, m). The
 * two diagonal blocks are halved in turn, down to leaves of 4 tokens, which take FMAs in float32.
 * Every factor is a running product of decays, so none exceeds 1 and a decay of 0 is harmless.
 *
 * A level is all the halvings of one size. Half of the chunk's tokens are in its later halves, and
 * their k and q are its A operand. The other tokens' k is its B operand. One GEMM per level
 * computes all its blocks, and the products between different blocks are dropped.
 *
 * Tokens past the end of a span have k = q = beta = 0 and a decay of 1, so they change nothing. */
#pragma once

#include "cpu/kernels/recurrent/gdn_chunk.h"
#include "cpu/kernels/recurrent/kda_gate.h"

enum {
    LEAF = 4,
    LEAVES = CHUNK / LEAF,
    LEVELS = CHUNK == 32 ? 3 : 2,
    HALF = CHUNK / 2,
    PANEL = 2 * LANES, /* The columns of microkernel_k_block's B and C. */
    DECAY_LD = TW_GDN_MAX_HEAD_DIM + 64 / sizeof(float),
    KDA_PREFETCH_CALLS = 2 * LEAVES, /* How often kda_prepare_chunk calls lookahead_fetch. */
};

_Static_assert(LEAF << LEVELS == CHUNK, "the last level halves the whole chunk");

typedef struct kda_terms {
    /* The rows of K gamma and then of Q gamma. With head.hi_lo, those of K and Q. */
    _Alignas(64) operand kq[2 * CHUNK][KEY_LD];
    union {
        /* W^T [K][CHUNK], 32 bits an element. With bfloat16 operands, an element is a high and a
         * low part, and so this is an A operand of depth 2 CHUNK. */
        operand wt[TW_GDN_MAX_HEAD_DIM * CHUNK * LANE_DEPTH];
        float decays[CHUNK * TW_GDN_MAX_HEAD_DIM]; /* With head.hi_lo, exp(g) [CHUNK][depth]. */
    };
    float decay[TW_GDN_MAX_HEAD_DIM]; /* gamma_last */
    head_terms head;
} kda_terms;

/* Temporaries that are live only while one chunk is prepared. */
typedef struct kda_workspace {
    chunk_workspace shared;        /* Its `gram` holds G and then the unscaled P. */
    float decays[CHUNK][DECAY_LD]; /* exp(g), and then W */
    /* The decay across each half of each level, as a binary heap: the leaves start at LEAVES. */
    float across[2 * LEAVES][DECAY_LD];
    operand later[LEVELS][CHUNK][KEY_LD];       /* Each level's A: HALF of k, then HALF of q. */
    operand earlier[LEVELS * HALF][KEY_LD];     /* The rows of each level's B. */
    operand panel[TW_GDN_MAX_HEAD_DIM * PANEL]; /* Some of those, packed. */
    float products[CHUNK][PANEL];
} kda_workspace;

TW_INLINE vec load_operands(const operand *from) {
    return vec_load_as(from, OPERAND_DTYPE);
}

/* A leaf's diagonal blocks of G and P, and the decay across it. */
TW_INLINE void multiply_leaf(kda_workspace *work, const kda_terms *terms, int leaf, int depth) {
    const int first = leaf * LEAF;
    vec kk[LEAF][LEAF] = {{{0}}}, qk[LEAF][LEAF] = {{{0}}};
    for (int c = 0; c < depth; c += LANES) {
        vec decayed[LEAF], across = vec_splat(1); /* k_j d(j, i) */
        TW_UNROLL
        for (int i = 0; i < LEAF; i++) {
            const vec decay = vec_load(&work->decays[first + i][c]);
            const vec k = load_operands(&terms->kq[first + i][c]);
            const vec q = load_operands(&terms->kq[CHUNK + first + i][c]);
            across *= decay;
            TW_UNROLL
            for (int j = 0; j <= i; j++) {
                decayed[j] = j == i ? k : decayed[j] * decay;
                kk[i][j] = vec_fma(k, decayed[j], kk[i][j]);
                qk[i][j] = vec_fma(q, decayed[j], qk[i][j]);
            }
        }
        vec_store(&work->across[LEAVES + leaf][c], across);
    }
    TW_UNROLL
    for (int i = 0; i < LEAF; i++) {
        const vec4 g = vec_sum_four(kk[i]), p = vec_sum_four(qk[i]);
        memcpy(&work->shared.gram[first + i][first], &g, sizeof g);
        memcpy(&work->shared.gram[CHUNK + first + i][first], &p, sizeof p);
    }
}

/* The columns of a leaf's rows that fill one vector of operands. */
typedef struct leaf_rows {
    vec at[LEAF][LANE_DEPTH];
} leaf_rows;

TW_INLINE void store_leaf(operand (*to)[KEY_LD], int column, const leaf_rows *x) {
    TW_UNROLL
    for (int i = 0; i < LEAF; i++) {
#if TW_BF16_DOT
        vec_store_two_as(&to[i][column], OPERAND_DTYPE, x->at[i][0], x->at[i][1], false);
#else
        vec_store(&to[i][column], x->at[i][0]);
#endif
    }
}

TW_INLINE void scale_leaf(leaf_rows *x, const float *factors) {
    TW_UNROLL
    for (int i = 0; i < LEAF; i++)
        for (int part = 0; part < LANE_DEPTH; part++)
            x->at[i][part] *= vec_load(&factors[part * LANES]);
}

/* An element of W in 32 bits. The high part is truncated, which the low part makes up for. */
TW_INLINE vec split_operand(vec x) {
#if TW_BF16_DOT
    const vec high = bf16x2_widen(1, x);
    return bf16x2_interleave(high, x - high);
#else
    return x;
#endif
}

/* Takes a leaf's rows up through the levels. `k` and `q` are decayed from the start of the half
 * that holds the leaf, and `w` is k decayed to its end. Each level stores the ones that it needs,
 * and extends them across the other half. At the top they are K gamma, Q gamma and W. */
TW_INLINE void decay_leaf(kda_workspace *work, kda_terms *terms, int leaf, int depth) {
    const int first = leaf * LEAF;
    for (int c = 0; c < depth; c += LANE_DEPTH * LANES) {
        leaf_rows k, q, w;
        TW_UNROLL
        for (int part = 0; part < LANE_DEPTH; part++) {
            const int column = c + part * LANES;
            vec before = vec_splat(1), after = vec_splat(1);
            TW_UNROLL
            for (int i = 0; i < LEAF; i++) {
                before *= vec_load(&work->decays[first + i][column]);
                w.at[i][part] = load_operands(&terms->kq[first + i][column]);
                k.at[i][part] = w.at[i][part] * before;
                q.at[i][part] = load_operands(&terms->kq[CHUNK + first + i][column]) * before;
            }
            TW_UNROLL
            for (int i = LEAF - 1; i > 0; i--) {
                after *= vec_load(&work->decays[first + i][column]);
                w.at[i - 1][part] *= after;
            }
        }
        TW_UNROLL
        for (int level = 0; level < LEVELS; level++) {
            const int node = (LEAVES + leaf) >> level;
            const int row = LEAF * (leaf >> (level + 1) << level | (leaf & ((1 << level) - 1)));
            const float *other_half = &work->across[node ^ 1][c];
            if (node & 1) {
                store_leaf(&work->later[level][row], c, &k);
                store_leaf(&work->later[level][HALF + row], c, &q);
                scale_leaf(&k, other_half);
                scale_leaf(&q, other_half);
            } else {
                store_leaf(&work->earlier[level * HALF + row], c, &w);
                scale_leaf(&w, other_half);
            }
        }
        store_leaf(&terms->kq[first], c, &k);
        store_leaf(&terms->kq[CHUNK + first], c, &q);
        TW_UNROLL
        for (int i = 0; i < LEAF; i++)
            for (int part = 0; part < LANE_DEPTH; part++)
                vec_store(&work->decays[first + i][c + part * LANES], split_operand(w.at[i][part]));
    }
}

/* Fills in the blocks of G and P below the leaves. */
static inline void multiply_levels(kda_workspace *work, int depth) {
    TW_UNROLL
    for (int level = 0; level < LEVELS; level++) {
        const int size = LEAF << level, first = level * HALF, column = first % PANEL;
        if (column == 0)
            pack_b_transposed(work->panel, PANEL, work->earlier[first], KEY_LD,
                              (int)tw_min(PANEL, LEVELS * HALF - first), depth);
        const k_block_args args = {
            .c = work->products[0],
            .a = work->later[level][0],
            .a_bottom = work->later[level][HALF],
            .b = &work->panel[column / LANES * LANES * LANE_DEPTH],
            .lda = KEY_LD,
            .depth = depth,
            .narrow = HALF <= TW_LANES,
        };
        microkernel_k_block(args, NO_SIDE_WORK);
        for (int row = 0; row < HALF; row++) {
            const int block = row / size * size, j = 2 * block, i = j + size + row % size;
            for (int of_q = 0; of_q < 2; of_q++)
                memcpy(&work->shared.gram[of_q * CHUNK + i][j],
                       &work->products[of_q * HALF + row][column % LANES + block],
                       (size_t)size * sizeof(float));
        }
    }
}

/* T and P from the unscaled G and P, whose upper triangles hold anything. */
static inline void scale_and_invert(head_terms *head, chunk_workspace *work) {
    for (int i = 0; i < CHUNK; i++)
        for (int j = 0; j < CHUNK; j += LANES) {
            const ivec lower = vec_lane_numbers() + j <= i;
            const vec rk = vec_load(&work->rk[j]);
            const vec g = vec_select(lower, vec_load(&work->gram[i][j]), (vec){0});
            const vec p = vec_select(lower, vec_load(&work->gram[CHUNK + i][j]), (vec){0});
            vec_store(&work->minus_a[i][j], g * rk * head->ks_scale[i]);
            vec_store(&work->square[i][j], p * rk * work->rq[i]);
        }
    round_square(head->attention, work->square[0]);
    invert_unit_lower(work->square, work->minus_a);
    round_inverse(head->inverse, work->square[0]);
}

/* Computes a chunk's terms for one value head. work->decays and terms->decay must hold what
 * load_decays gives for the rows of `k`, and terms->head.beta the betas. `depth` is the key
 * dimension rounded up to BLOCK. */
static inline void kda_prepare_chunk(kda_terms *terms, kda_workspace *work,
                                     const tw_gdn_problem *problem, const tw_matrix_view *k,
                                     const tw_matrix_view *q, int depth, lookahead *ahead) {
    chunk_workspace *shared = &work->shared;
    head_terms *head = &terms->head;
    const tw_matrix_view k_rows = operand_view(terms->kq[0], KEY_LD, CHUNK, depth);
    const tw_matrix_view q_rows = operand_view(terms->kq[CHUNK], KEY_LD, CHUNK, depth);
    copy_operands(&k_rows, k);
    copy_operands(&q_rows, q);
    for (int i = k->rows; i < CHUNK; i++)
        for (int c = 0; c < depth; c += LANES)
            vec_store(&work->decays[i][c], vec_splat(1));
    for (int leaf = 0; leaf < LEAVES; leaf++) {
        lookahead_fetch(ahead);
        multiply_leaf(work, terms, leaf, depth);
    }

    for (int i = 0; problem->l2norm && i < CHUNK; i++)
        shared->rq[i] = sum_squares(terms->kq[CHUNK + i], depth);
    invert_norms(shared, problem);
    for (int i = 0; i < CHUNK; i += LANES) {
        const vec rk = vec_load(&shared->rk[i]);
        vec_store(&head->ks_scale[i], -vec_load(&head->beta[i]) * rk);
        vec_store(&head->qs_scale[i], vec_load(&shared->rq[i]));
        vec_store(&head->update_scale[i], rk);
    }
    head->hi_lo = needs_hi_lo(head, shared);
    if (head->hi_lo) {
        for (int i = 0; i < CHUNK; i++)
            memcpy(&terms->decays[i * depth], work->decays[i], (size_t)depth * sizeof(float));
        return;
    }

    for (int node = LEAVES - 1; node > 1; node--)
        for (int c = 0; c < depth; c += LANES)
            vec_store(&work->across[node][c], vec_load(&work->across[2 * node][c]) *
                                                  vec_load(&work->across[2 * node + 1][c]));
    for (int leaf = 0; leaf < LEAVES; leaf++) {
        lookahead_fetch(ahead);
        decay_leaf(work, terms, leaf, depth);
    }
    const tw_matrix_view wt = tw_dense_view(terms->wt, TW_FLOAT32, CHUNK, depth, CHUNK);
    const tw_matrix_view w =
        tw_view_transposed(tw_dense_view(work->decays, TW_FLOAT32, DECAY_LD, CHUNK, depth));
    copy_view(&wt, &w);
    multiply_levels(work, depth);
    scale_and_invert(head, shared);
}
