/* The GEMM of gemm.h on int8 tokens and the weights' own codes, for ISAs without VNNI. VPMADDUBSW
 * multiplies twice as many operands as VPMADDWD, but its sums are int16, so it takes only GGUF's
 * formats of up to 6 bits. No weight is rounded. With g running over the groups of 16 or 32 weights
 * that share a scale, and the tokens' scales s r_g (pack_int8.h):
 *
 *     C += s sum_g r_g (d scale_g (q . x) - min_g sum x)
 *
 * A holds the unsigned codes q + centre. The int16 sums of a group start from -centre sum x. They
 * may wrap around on the way, but end as those of q, which fit: each has 16 products with |q| up to
 * 16, or 8 with |q| up to 32. A row's factors follow its codes in A.
 *
 * 32 columns cost 19 to 21 instructions, where gemm_int16.c takes 32. It is chosen in a context
 * that allows TW_ROUND_TO_INT8. */
#if TW_LANES >= 8 && !TW_INT16_DOT
#define TW_INT_OPERANDS 8
#include "cpu/kernels/gemm/pack_int8.h"
#include "cpu/kernels/kernels.h"

/* What the microkernel is specialised for. */
typedef struct code_shape {
    int group, centre;
    bool has_group_scales; /* Otherwise each group has its own d. */
} code_shape;

TW_TRAIT bool has_short_codes(tw_format format) {
    return tw_layout_of(format).cpu == TW_CPU_INT16 && code_bits(format) <= 6 &&
           tw_d_columns(format) >= INT8_BLOCK;
}

/* Q4_K's sums fit as they are, which saves an addition. */
TW_TRAIT code_shape shape_of(tw_format format) {
    if (!tw_has_group_scales(format))
        return (code_shape){32, 16};
    if (tw_layout_of(format).groups.columns == 16)
        return (code_shape){16, 32, true};
    return (code_shape){32, code_bits(format) > 4 ? 16 : 0, true};
}

/* A q of 0 to 31 is taken as q - 16, and the mins make up for that. */
TW_TRAIT int q_shift(tw_format format) {
    return tw_has_mins(format) && code_bits(format) == 5 ? 16 : 0;
}

bool TW_PER_ISA(tw_has_int8_gemm)(const tw_weight_view *view) {
    return has_short_codes(view->format) && vector_columns(view) == view->columns;
}

typedef struct packed_group {
    int8_tokens tokens;
    /* For groups of 32 and then of 16: -centre sum x as pairs of int16, and r_g sum x. */
    uint32_t offsets[3 * INT8_BLOCKS][VEC_PAIR];
    float sums[3 * INT8_BLOCKS][VEC_PAIR];
} packed_group;

TW_TRAIT int first_group(int columns) {
    return columns == 16 ? INT8_BLOCKS : 0;
}

static int64_t packed_bytes(int columns) {
    return tw_ceil_div(columns, QUANT_GROUP) * (int64_t)sizeof(packed_group);
}

TW_INLINE void store_sums(packed_group *to, int columns, int g, int token, acc_vec pairs) {
    const vec scales = vec_load(&to->tokens.block_scales[g * columns / INT8_BLOCK][token]);
    const ivec sums = i16_madd((i16vec)pairs, (i16vec){0} + 1);
    g += first_group(columns);
    vec_store(&to->offsets[g][token], (vec)(-(u16vec)pairs << (columns == 16 ? 5 : 4)));
    vec_store(&to->sums[g][token], __builtin_convertvector(sums, vec) * scales);
}

static void gemm_pack_int8(char *packed, const tw_token_rows *x, int first) {
    packed_group *group = (packed_group *)packed + first / QUANT_GROUP;
    pack_int8_tokens(&group->tokens, x, first);
    for (int t = 0; t < staged_tokens(x); t += LANES)
        for (int b = 0; b < INT8_BLOCKS; b++) {
            const operand *block = &group->tokens.x[b * INT8_BLOCK * VEC_PAIR + t * LANE_DEPTH];
            acc_vec halves[2] = {{0}};
            TW_UNROLL
            for (int k = 0; k < INT8_BLOCK; k += LANE_DEPTH)
                halves[k / 16] = lanes_dot((vec)((u8vec){0} + 1), vec_load(&block[k * VEC_PAIR]),
                                           halves[k / 16]);
            store_sums(group, 16, 2 * b, t, halves[0]);
            store_sums(group, 16, 2 * b + 1, t, halves[1]);
            store_sums(group, 32, b, t, (acc_vec)((u16vec)halves[0] + (u16vec)halves[1]));
        }
}

/* Without group scales, `factors.scales` has the bits of each group's d. */
typedef struct code_row {
    operand codes[QUANT_GROUP];
    group_factors factors;
} code_row;

_Static_assert(sizeof(code_row) == QUANT_GROUP + K_BLOCK_PADDING, "It is a row of A.");

TW_INLINE void unpack_super_block(tw_format format, code_row *to, tw_weight_row row, int column) {
    const tw_format_layout layout = tw_layout_of(format);
    const char *block = row.values + tw_value_bytes(format, column);
    const uint8_t added = (uint8_t)(shape_of(format).centre - q_shift(format) - layout.bias);
    unpack_group_scales(format, row, column, &to->factors);
    UNROLL_VEC_PAIRS
    for (int c = 0; c < SUPER_BLOCK; c += 4 * LANES)
        vec_store(&to->codes[c], (vec)(load_code_bytes(format, block, c) + added));
    const float shift = (float)q_shift(format) * splat_d(format, block, 0)[0];
    for (int g = 0; q_shift(format) && g < INT8_BLOCKS; g++)
        to->factors.mins[min_index(format, 32 * g)] -= shift * (float)(to->factors.scales[g] >> 16);
}

/* A block of 32 weights, with the first 16 in the low nibbles and perhaps a fifth bit for each. */
TW_INLINE void unpack_short_block(tw_format format, code_row *to, const char *block, int g) {
    const tw_format_layout layout = tw_layout_of(format);
    const ivec lanes = vec_lane_numbers() % 8;
    const uvec nibbles = (uvec)repeat_bytes(block + layout.low.at, 16) >> (uvec)(lanes & 4);
    const uint8_t added = (uint8_t)(shape_of(format).centre - q_shift(format));
    REQUIRE_TRAIT(layout.block_columns == 32 && layout.low.width == 16);
    u8vec codes = u8_shuffle(u8_repeat(nibble_codebook(format)) + added, (u8vec)nibbles & 15);
    if (layout.high.bits) {
        const u8vec bits = (u8vec)(((uvec){0} + 0x08040201) << (uvec)(lanes % 2 * 4));
        const u8vec bytes =
            u8_shuffle(repeat_bytes(block + layout.high.at, 4), (u8vec)(lanes / 2 * 0x01010101));
        codes += (u8vec)((bytes & bits) == bits) & 16;
    }
    memcpy(&to->codes[32 * g], &codes, 32);
    const float d = splat_d(format, block, 0)[0];
    memcpy(&to->factors.scales[g], &d, sizeof d);
    if (tw_has_mins(format))
        to->factors.mins[min_index(format, 32 * g)] =
            -vec_splat_f16(block + layout.dmin_at)[0] - (float)q_shift(format) * d;
}

TW_INLINE void unpack_group_as(tw_format format, const group_k_block *given) {
    const group_k_block g = *given;
    code_row *to = (code_row *)g.to;
    for (int i = 0; has_short_codes(format) && i < g.group.count; i++) {
        const tw_weight_row row = stored_row(format, &g.group, i);
        const char *first = row.values + tw_value_bytes(format, g.column);
        if (tw_has_group_scales(format)) {
            unpack_super_block(format, &to[i], row, g.column);
            g.scales[i] = splat_d(format, first, 0)[0];
        } else {
            for (int b = 0; b < g.depth / 32; b++)
                unpack_short_block(format, &to[i], first + tw_value_bytes(format, 32 * b), b);
        }
        if (g.ahead)
            streams_advance(g.ahead);
    }
    for (int i = g.group.count; i < GROUP; i++)
        to[i].factors = (group_factors){0};
}

static void fill_group(const group_k_block *g){
    WITH_FORMAT(INT16_CASES, g -> group.views[0]->format, unpack_group_as, g)}

/* Adds block b of a register tile, without d and the mins, to `sums`. */
TW_INLINE void add_block(code_shape shape, int rows, int vectors, const code_row *a,
                         const packed_group *x, int b, vec sums[][2]) {
    const int groups = INT8_BLOCK / shape.group;
    ivec wholes[8][2];
    TW_UNROLL
    for (int part = 0; part < groups; part++) {
        const int g = b * groups + part;
        const uint32_t *offsets = x->offsets[first_group(shape.group) + g];
        acc_vec pairs[8][2];
        TW_UNROLL
        for (int n = 0; n < rows * vectors; n++)
            pairs[n / vectors][n % vectors] =
                shape.centre ? (acc_vec)vec_load(&offsets[n % vectors * LANES]) : (acc_vec){0};
        TW_UNROLL
        for (int k = 0; k < shape.group; k += LANE_DEPTH)
            add_outer_product(rows, vectors, pairs, &a->codes[g * shape.group + k], sizeof *a,
                              &x->tokens.x[(g * shape.group + k) * VEC_PAIR]);
        TW_UNROLL
        for (int n = 0; n < rows * vectors; n++) {
            const int i = n / vectors, j = n % vectors;
            const vec scale = vec_broadcast(&a[i].factors.scales[g]);
            const ivec dot = i16_madd((i16vec)pairs[i][j],
                                      shape.has_group_scales ? (i16vec)scale : (i16vec){0} + 1);
            wholes[i][j] = part ? wholes[i][j] + dot : dot;
            if (part + 1 < groups)
                continue;
            const vec floats = __builtin_convertvector(wholes[i][j], vec);
            sums[i][j] = vec_fma(shape.has_group_scales ? floats : floats * scale,
                                 vec_load(&x->tokens.block_scales[b][j * LANES]), sums[i][j]);
        }
    }
}

/* The register tile, of `rows` rows from `first` by `vectors` vectors of tokens. The mins are a
 * small float32 product of their own. */
TW_INLINE void code_tile(code_shape shape, int first, int rows, int vectors,
                         const k_block_args *args, filled_rows filled) {
    const packed_group *x = args->b;
    const code_row *a = (const code_row *)args->a + first;
    vec sums[8][2];
    TW_UNROLL
    for (int n = 0; n < rows * vectors; n++)
        sums[n / vectors][n % vectors] = (vec){0};
#pragma GCC unroll 1
    for (int b = 0; b < args->depth / INT8_BLOCK; b++)
        add_block(shape, rows, vectors, a, x, b, sums);
    TW_UNROLL
    for (int n = 0; n < rows * vectors; n++)
        sums[n / vectors][n % vectors] *=
            shape.has_group_scales ? filled.scales[first + n / vectors] : 1;
    const int mins = tw_has_mins(filled.format) ? args->depth / shape.group : 0;
#pragma GCC unroll 1
    for (int g = 0; g < mins; g++) {
        TW_UNROLL
        for (int n = 0; n < rows * vectors; n++) {
            const int i = n / vectors, j = n % vectors;
            sums[i][j] = vec_fma(
                -vec_broadcast(&a[i].factors.mins[INT8_BLOCKS - first_group(shape.group) + g]),
                vec_load(&x->sums[first_group(shape.group) + g][j * LANES]), sums[i][j]);
        }
    }
    TW_UNROLL
    for (int n = 0; n < rows * vectors; n++)
        add_to_c(args, first + n / vectors, n % vectors * LANES, sums[n / vectors][n % vectors]);
}

/* A tile keeps both its int16 and its float32 sums in registers, which is a tenth faster than a
 * larger one that spills them. */
TW_INLINE void multiply_vectors(code_shape shape, int vectors, const k_block_args *args,
                                filled_rows filled) {
    const bool is_tight = VEC_REGISTERS == 16 && vectors == 2;
    const int rows = is_tight ? 3 : 5; /* The last tile has one more. */
#pragma GCC unroll 1
    for (int first = 0; first + rows + 1 < BLOCK; first += rows)
        code_tile(shape, first, rows, vectors, args, filled);
    code_tile(shape, BLOCK - rows - 1, rows + 1, vectors, args, filled);
}

TW_INLINE void multiply_as(code_shape shape, const k_block_args *args, filled_rows filled) {
    if (args->narrow)
        multiply_vectors(shape, 1, args, filled);
    else
        multiply_vectors(shape, 2, args, filled);
}

TW_INLINE void multiply_k_block(k_block_args args, filled_rows filled, side_work side) {
    const code_shape shape = shape_of(filled.format);
    drain_side_work(side);
    if (!shape.has_group_scales)
        multiply_as(shape_of(TW_FORMAT_Q4_0), &args, filled);
    else if (shape.group == 16)
        multiply_as(shape_of(TW_FORMAT_Q6_K), &args, filled);
    else if (shape.centre)
        multiply_as(shape_of(TW_FORMAT_Q5_K), &args, filled);
    else
        multiply_as(shape_of(TW_FORMAT_Q4_K), &args, filled);
}

const tw_gemm_kernel TW_PER_ISA(tw_gemm_int8) = {GEMM_KERNEL(gemm_pack_int8),
                                                 .max_gemv_tokens = VEC_PAIR * 3 / 4};
#endif
