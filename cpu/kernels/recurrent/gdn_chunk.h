/* The terms of one chunk of the delta rule that do not depend on the state: the Gram matrices, the
 * UT transform T = (I + A)^-1, the intra-chunk attention P and the decays. gdn_prefill.c defines
 * the symbols. Tokens past the end of a span have k = q = g = beta = 0, so they change nothing. */
#pragma once

#include "common/recurrent/stochastic.h"
#include "cpu/kernels/gemm/microkernel.h"
#include "cpu/kernels/lookahead.h"
#include "cpu/kernels/recurrent/gdn_span.h"

enum {
    CHUNK = BLOCK,
    CHUNK_VECTORS = CHUNK / LANES,
    /* Rows are an odd number of cache lines apart, so that they spread over all of L1's sets. */
    KEY_LD = TW_GDN_MAX_HEAD_DIM + 64 / sizeof(operand),
    /* How often pack_keys, gdn_prepare_keys and gdn_prepare_head call lookahead_fetch. */
    PACK_PREFETCH_CALLS = 4,
    KEY_PREFETCH_CALLS = PACK_PREFETCH_CALLS + 2,
    HEAD_PREFETCH_CALLS = 3,
};

TW_INLINE float sum_squares(const operand *row, int depth) {
    vec sum = {0};
    for (int i = 0; i < depth; i += LANES * LANE_DEPTH)
        sum = lanes_dot(vec_load(&row[i]), vec_load(&row[i]), sum);
    return vec_sum(sum);
}

/* A chunk's keys and queries as GEMM operands, shared by all the value heads of the key head. */
typedef struct key_terms {
    _Alignas(64) operand kq[2 * CHUNK][KEY_LD]; /* The rows of K and then of Q, unnormalised. */
    operand kt[TW_GDN_MAX_HEAD_DIM * CHUNK];    /* K^T */
} key_terms;

/* Temporaries that are live only while one chunk is prepared. */
typedef struct chunk_workspace {
    _Alignas(64) float gram[2 * CHUNK][CHUNK]; /* K K^T and then Q K^T */
    float rk[CHUNK], rq[CHUNK], g[CHUNK];
    float key_squares[CHUNK]; /* |k|^2, after any normalisation */
    union {
        operand kt_right[TW_GDN_MAX_HEAD_DIM * CHUNK]; /* K^T packed as a B operand */
        struct {
            /* -A, and room for P and then T before they are rounded. */
            float minus_a[CHUNK][CHUNK], square[CHUNK][CHUNK];
        };
    };
} chunk_workspace;

/* One value head's terms for a chunk, shared by all its strips. */
typedef struct head_terms {
    union {
        struct {
            _Alignas(64) operand inverse[CHUNK * CHUNK]; /* T */
            operand attention[CHUNK * CHUNK];            /* P */
        };
        struct { /* T and P in float32, if `hi_lo` is set. */
            float inverse_f32[CHUNK][CHUNK], attention_f32[CHUNK][CHUNK];
        };
    };
    float beta[CHUNK];
    float ks_scale[CHUNK];     /* -beta gamma rk, which scales the rows of K S^T */
    float qs_scale[CHUNK];     /* gamma rq, which scales the rows of Q S^T */
    float update_scale[CHUNK]; /* w, which scales the rows of U in the state's update */
    float decay;               /* gamma_last, until defer_decays folds it into the scales */
    bool hi_lo;                /* The chunk needs the precision of gdn_hi_lo.h. */
} head_terms;

/* Takes |k|^2 from the diagonal of K K^T, and with l2norm |q|^2 from rq. */
TW_INLINE void invert_norms(chunk_workspace *work, const tw_gdn_problem *problem) {
    for (int i = 0; i < CHUNK; i++)
        work->rk[i] = work->gram[i][i];
    for (int i = 0; i < CHUNK; i += LANES) {
        const vec one = vec_splat(1);
        const vec k_norm = problem->l2norm ? vec_sqrt(vec_load(&work->rk[i]) + 1e-6f) : one;
        const vec q_norm = problem->l2norm ? vec_sqrt(vec_load(&work->rq[i]) + 1e-6f) : one;
        const vec rk = 1.f / k_norm;
        vec_store(&work->key_squares[i], vec_load(&work->rk[i]) * rk * rk);
        vec_store(&work->rk[i], rk);
        vec_store(&work->rq[i], problem->scale / q_norm);
    }
}

/* Packs a chunk's K, Q and K^T. Returns K^T as a B operand. */
TW_INLINE const operand *pack_keys(key_terms *keys, chunk_workspace *work, const tw_matrix_view *k,
                                   const tw_matrix_view *q, int depth, lookahead *ahead) {
    const tw_matrix_view k_rows = operand_view(keys->kq[0], KEY_LD, CHUNK, depth);
    const tw_matrix_view q_rows = operand_view(keys->kq[CHUNK], KEY_LD, CHUNK, depth);
    lookahead_fetch(ahead);
    copy_operands(&k_rows, k);
    lookahead_fetch(ahead);
    const operand *kt =
        transpose_operand(keys->kt, BLOCK, work->kt_right, keys->kq[0], KEY_LD, depth);
    lookahead_fetch(ahead);
    copy_operands(&q_rows, q);
    lookahead_fetch(ahead);
    return kt;
}

/* Packs a chunk's keys, and computes K K^T, Q K^T and the inverse norms. `depth` is the key
 * dimension rounded up to BLOCK. */
static inline void gdn_prepare_keys(key_terms *keys, chunk_workspace *work,
                                    const tw_gdn_problem *problem, const tw_matrix_view *k,
                                    const tw_matrix_view *q, int depth, lookahead *ahead) {
    const operand *kt = pack_keys(keys, work, k, q, depth, ahead);
    if (problem->l2norm)
        for (int i = 0; i < CHUNK; i++)
            work->rq[i] = sum_squares(keys->kq[CHUNK + i], depth);
    lookahead_fetch(ahead);
    microkernel(work->gram[0], keys->kq[0], KEY_LD, kt, 2 * CHUNK, CHUNK, depth, NO_SIDE_WORK);
    lookahead_fetch(ahead);
    invert_norms(work, problem);
}

/* t = (I - n)^-1 for a strictly lower triangular n, by forward substitution: row i of t is e_i plus
 * the sum over j < i of n_ij t_j. Unlike a Neumann series, this stays accurate when keys repeat. A
 * tile of LANES x LANES is in registers at a time. */
static inline void invert_unit_lower(float (*t)[CHUNK], float (*n)[CHUNK]) {
    for (int top = 0; top < CHUNK; top += LANES)
        for (int left = 0; left < CHUNK; left += LANES) {
            vec rows[LANES];
            TW_UNROLL
            for (int i = 0; i < LANES; i++)
                rows[i] = vec_select(vec_lane_mask(top + i - left), vec_splat(1), (vec){0});
            for (int j = left; j < top; j++) {
                TW_UNROLL
                for (int i = 0; i < LANES; i++)
                    rows[i] = vec_fma(vec_splat(n[top + i][j]), vec_load(&t[j][left]), rows[i]);
            }
            if (left <= top) {
                TW_UNROLL
                for (int j = 0; j < LANES; j++) {
                    TW_UNROLL
                    for (int i = j + 1; i < LANES; i++)
                        rows[i] = vec_fma(vec_splat(n[top + i][top + j]), rows[j], rows[i]);
                }
            }
            TW_UNROLL
            for (int i = 0; i < LANES; i++)
                vec_store(&t[top + i][left], rows[i]);
        }
}

static inline void round_square(operand *to, const float *from) {
    for (int i = 0; i < CHUNK * CHUNK; i += 2 * LANES)
        vec_store_two_as(&to[i], OPERAND_DTYPE, vec_load(&from[i]), vec_load(&from[i + LANES]),
                         false);
}

/* Rounds T to the operand type. When a key repeats, T is constant along each diagonal, so 32
 * roundings to nearest would err the same way. An ordered dither over the rows makes the errors
 * cancel. The dither may lose a NaN, but that NaN also reaches the state through R. */
TW_INLINE void round_inverse(operand *to, const float *from) {
#if TW_BF16_DOT
    for (int i = 0; i < CHUNK; i++) {
        const float *row = &from[i * CHUNK];
        vec_store(&to[i * CHUNK],
                  vec_high_halves((vec)((uvec)vec_load(row) + tw_ordered_noise(i)),
                                  (vec)((uvec)vec_load(&row[LANES]) + tw_ordered_noise(i))));
    }
#else
    round_square(to, from);
#endif
}

/* Whether some token's beta |k|^2 lies outside the range in which bfloat16 operands are accurate
 * enough. */
TW_INLINE bool needs_hi_lo(const head_terms *head, const chunk_workspace *work) {
    vec outside = {0};
    for (int i = 0; TW_BF16_DOT && i < CHUNK; i += LANES) {
        const vec gain = vec_load(&head->beta[i]) * vec_load(&work->key_squares[i]);
        outside += vec_select((gain < TW_GDN_MIN_BF16_GAIN) | (gain > TW_GDN_MAX_BF16_GAIN),
                              vec_splat(1), (vec){0});
    }
    return TW_BF16_DOT && vec_sum(outside) > 0;
}

/* Computes one value head's T, P and row scales. gdn_prepare_keys must have filled `work`, and
 * load_gates work->g and head->beta. */
static inline void gdn_prepare_head(head_terms *head, chunk_workspace *work, lookahead *ahead) {
    const float *g = work->g;
    _Alignas(64) float token_decay[CHUNK], log_gamma[CHUNK], row_scale[CHUNK];

    lookahead_fetch(ahead);
    for (int i = 0; i < CHUNK; i += LANES) {
        vec_store(&token_decay[i], vec_exp(vec_load(&g[i])));
        vec_store(&row_scale[i], -vec_load(&head->beta[i]) * vec_load(&work->rk[i]));
    }

    /* Row i of E is row i - 1 times exp(g_i), with rk_i joining on the diagonal. A running product,
     * unlike a ratio of exponentials or a difference of cumulative sums, survives a decay of zero.
     * Each row of E gives a row of -A and of P, and the last row is w. */
    vec e[CHUNK_VECTORS] = {{0}};
    float sum = 0;
    TW_UNROLL
    for (int i = 0; i < CHUNK; i++) {
        log_gamma[i] = sum += g[i];
        TW_UNROLL
        for (int part = 0; part < CHUNK_VECTORS; part++) {
            const int j = part * LANES;
            if (j > i) {
                vec_store(&work->square[i][j], (vec){0});
                continue;
            }
            e[part] =
                vec_select(vec_lane_mask(i - j), vec_load(&work->rk[j]), e[part] * token_decay[i]);
            vec_store(&work->minus_a[i][j], e[part] * vec_load(&work->gram[i][j]) * row_scale[i]);
            vec_store(&work->square[i][j],
                      e[part] * vec_load(&work->gram[CHUNK + i][j]) * work->rq[i]);
        }
    }
    head->hi_lo = needs_hi_lo(head, work);
    if (head->hi_lo)
        memcpy(head->attention_f32, work->square, sizeof work->square);
    else
        round_square(head->attention, work->square[0]);
    lookahead_fetch(ahead);
    invert_unit_lower(head->hi_lo ? head->inverse_f32 : work->square, work->minus_a);
    lookahead_fetch(ahead);
    if (!head->hi_lo)
        round_inverse(head->inverse, work->square[0]);

    for (int part = 0; part < CHUNK_VECTORS; part++) {
        const int i = part * LANES;
        const vec gamma = vec_exp(vec_load(&log_gamma[i]));
        vec_store(&head->ks_scale[i], gamma * vec_load(&row_scale[i]));
        vec_store(&head->qs_scale[i], gamma * vec_load(&work->rq[i]));
        vec_store(&head->update_scale[i], e[part]);
        head->decay = gamma[LANES - 1];
    }
}

/* Lazy decay, which spares most chunks a pass over the state to multiply it by gamma_last. The true
 * state is `deferred` times the stored one, so reads of the state are multiplied by that factor and
 * updates are divided by it. The factor is applied to the state at the span's last chunk, or
 * earlier if the stored state could grow out of range. */
static inline void defer_decays(head_terms *terms, int chunks) {
    float deferred = 1;
    for (head_terms *head = terms; head < terms + chunks; head++) {
        const float before = deferred, total = deferred * head->decay;
        const bool defer = total > 0x1p-40f && head + 1 < terms + chunks;
        head->decay = defer ? 1 : total;
        deferred = defer ? total : 1;
        for (int i = 0; i < CHUNK; i += LANES) {
            vec_store(&head->ks_scale[i], vec_load(&head->ks_scale[i]) * before);
            vec_store(&head->qs_scale[i], vec_load(&head->qs_scale[i]) * before);
            vec_store(&head->update_scale[i], vec_load(&head->update_scale[i]) * (1 / deferred));
        }
    }
}
