/* The gated delta rule and the whole Gated DeltaNet layer on the GPU. This file chooses the kernels
 * and launches them in this order. gdn_chunk.cuh has the maths.
 *
 *     batch.cu           checks the index tensors, if any, and writes a table of the sequences
 *     conv.cu            the layer's convolution, or a copy that aligns q, k and v
 *     gdn_prepare.cu     chunked form: T and P of every chunk, in parallel
 *     gdn_scan.cu        chunked form: the loop over a sequence's chunks
 *     gdn_join.cu        chains the segments of long sequences, and the scan then runs again
 *     gdn_recurrent.cu   recurrent form: token by token, in float32
 *     gdn_norm.cu        the layer's gated RMSNorm
 *
 * The chunked form needs bfloat16, K from 16 to 128 and no `precise`. It takes sequences of more
 * than one token, or of more than 6 in the layer. The host does not read the sequences' lengths, so
 * both forms may be launched, and each skips the other's sequences. The layer's decode takes only
 * two launches: batch.cu also convolves, and gdn_recurrent.cu also applies the norm. */
#include "cuda/recurrent/gdn_chunk.cuh"
#include "cuda/scratch.cuh"

/* Whether the batch looks like decoding, or like speculative drafts. If so the recurrent form takes
 * all of it, even any long sequences. */
static bool is_all_short(const tw_sequences &s, int max_tokens) {
    if (s.tokens <= max_tokens || s.phase == TW_PHASE_DECODE)
        return true;
    return s.phase == TW_PHASE_FROM_SIZES &&
           s.tokens <= s.count * (tw_has(&s.checkpoints) ? max_tokens : 1);
}

static bool is_vec8_aligned(const tw_heads &h, int width) {
    return h.column_stride == sizeof(nv_bfloat16) && width % VEC8 == 0 &&
           offsets_of(h) % VEC8_BYTES == 0;
}

/* The layer's q, k and v reach scratch through the convolution. Without the layer they are copied
 * there if the chunked form needs them aligned. A token's row holds q, k and v in turn, with each
 * head padded to whole vec8s. */
struct staging {
    convolution conv;
    int64_t token_bytes;

    staging(const gdn_call &c, tw_dtype dtype) : conv{.taps = 1}, token_bytes(0) {
        const int K = c.key_dim, V = c.value_dim, keys = c.key_heads * K;
        conv.parts[0] = {c.q, 1, K, 0, K};
        conv.parts[1] = {c.k, 1, K, keys, K};
        conv.parts[2] = {c.v, c.members, V, 2 * keys, c.key_head_step * V, c.member_step * V};
        for (conv_part &part : conv.parts) {
            part.padded_width = (int)tw_round_up(part.width, VEC8);
            part.vec4s = c.key_heads * part.members * part.padded_width / VEC4;
            token_bytes += part.vec4s * VEC4 * tw_dtype_bytes(dtype);
            part.to.dtype = dtype;
        }
        if (c.op == TW_GDN_LAYER)
            set_filter(&conv, c.conv);
    }

    /* Lays the three out in `scratch`, and makes the call read them from there. */
    void place(char *scratch, gdn_call *c) {
        for (conv_part &part : conv.parts) {
            const int64_t size = tw_dtype_bytes(part.to.dtype), head = part.padded_width * size;
            part.to = {scratch, part.to.dtype, token_bytes, part.members * head, head, size};
            scratch += part.vec4s * VEC4 * size;
        }
        c->q = conv.parts[0].to;
        c->k = conv.parts[1].to;
        c->v = conv.parts[2].to;
    }
};

/* Copies the outputs from c.out, which is v's place in scratch, to `to`. */
static tw_status copy_values(const tw_gpu *gpu, const gdn_call &c, const tw_heads &to) {
    const int vec4s = c.value_heads * (int)tw_ceil_div(c.value_dim, VEC4);
    const convolution copy = {.parts = {{.from = c.out,
                                         .members = c.members,
                                         .width = c.value_dim,
                                         .to = to,
                                         .padded_width = c.value_dim,
                                         .vec4s = vec4s}},
                              .taps = 1};
    return tw_convolve_batch(gpu, c.stream, c.batch, copy, false);
}

static tw_status run_chunks(const tw_gpu *gpu, const chunked_call &c) {
    TW_TRY(tw_gdn_prepare_chunks(gpu, c));
    TW_TRY(tw_gdn_scan_chunks(gpu, c, false));
    if (!c.transitions)
        return TW_OK;
    TW_TRY(tw_gdn_join_segments(gpu, c));
    return tw_gdn_scan_chunks(gpu, c, true);
}

/* The output that a refusal fills with NaN. */
static refused_output output_of(const tw_gdn_problem &p) {
    const tw_heads &out = p.out;
    return {out.data,
            out.dtype,
            {p.sequences.tokens, p.key_heads, p.value_heads / p.key_heads, p.value_dim},
            {out.token_stride, out.key_head_stride, out.member_stride, out.column_stride}};
}

/* `inputs` is NULL unless q, k and v are staged in scratch. */
static tw_status launch(const tw_gpu *gpu, chunked_call &c, const convolution *inputs,
                        bool all_short, const refused_output &if_refused) {
    const bool layer = c.op == TW_GDN_LAYER;
    if (layer && all_short) {
        TW_TRY(tw_begin_batch(gpu, c.stream, c.batch, inputs, if_refused));
        return tw_gdn_recurrent(gpu, c, inputs, true);
    }
    const tw_heads out = c.out;
    const bool overwrites_v = c.prepared && !is_vec8_aligned(out, c.value_dim);
    if (overwrites_v)
        c.out = c.v;
    TW_TRY(tw_begin_batch(gpu, c.stream, c.batch, nullptr, if_refused));
    if (inputs)
        TW_TRY(tw_convolve_batch(gpu, c.stream, c.batch, *inputs, layer));
    if (c.prepared)
        TW_TRY(run_chunks(gpu, c));
    if (!c.prepared || c.batch.table)
        TW_TRY(tw_gdn_recurrent(gpu, c, nullptr, false));
    return layer          ? tw_gdn_gated_rmsnorm(gpu, c, out)
           : overwrites_v ? copy_values(gpu, c, out)
                          : TW_OK;
}

static void plan_chunks(const tw_gpu *gpu, chunked_call *c, int max_recurrent_tokens) {
    gpu_batch &b = c->batch;
    b.max_recurrent_tokens = max_recurrent_tokens;
    b.segment_tokens = tw_gdn_segment_tokens(gpu, *c);
    c->max_segments = (int)(tw_min(b.count, b.tokens / (max_recurrent_tokens + 1)) +
                            (b.tokens - 1) / b.segment_tokens);
}

tw_status tw_cuda_gdn(const tw_gpu *gpu, const tw_gdn_problem *p) {
    chunked_call c = {{*p, batch_without_chunks(p->sequences), pool_of(p->state),
                       tw_matrix_of(p->a_log), tw_matrix_of(p->dt_bias),
                       p->value_heads / p->key_heads, tw_gdn_value_head(p, 1, 0),
                       tw_gdn_value_head(p, 0, 1)}};
    const gpu_batch &b = c.batch;
    if (sequence_count(b) == 0)
        return TW_OK;
    const bool layer = p->op == TW_GDN_LAYER, rounds = tw_gdn_may_round(p);
    const int max_recurrent_tokens = layer ? TW_GDN_MOST_RECURRENT_TOKENS : 1;
    const bool all_short = p->op == TW_GDN_DECODE || is_all_short(b, max_recurrent_tokens);
    const bool chunks = rounds && !all_short && p->key_dim <= PADDED_K && b.count > 0;
    if (chunks)
        plan_chunks(gpu, &c, max_recurrent_tokens);
    const bool aligned = is_vec8_aligned(c.q, c.key_dim) && is_vec8_aligned(c.k, c.key_dim) &&
                         is_vec8_aligned(c.v, c.value_dim) && is_vec8_aligned(c.out, c.value_dim);
    const bool stages = layer || (chunks && !aligned);
    staging staged(c, rounds ? TW_BFLOAT16 : TW_FLOAT32);

    char *inputs;
    const int64_t list_bytes = sizeof(segment_list) + c.max_segments * sizeof(segment);
    const int64_t transition_bytes =
        c.value_heads * (c.value_dim + PADDED_K) * PADDED_K * sizeof(float);
    return tw_with_scratch(
        gpu, p->stream,
        {{(char **)&c.batch.table, table_bytes(b)},
         {(char **)&c.batch.segments, chunks && has_indices(b) ? list_bytes : 0},
         {(char **)&c.prepared,
          chunks ? b.tokens * c.value_heads * (int64_t)sizeof(prepared_row) : 0},
         {(char **)&c.transitions, (b.tokens - 1) / b.segment_tokens * transition_bytes},
         {&inputs, stages ? b.tokens * staged.token_bytes : 0}},
        [&] {
            if (stages)
                staged.place(inputs, &c);
            return launch(gpu, c, stages ? &staged.conv : nullptr, all_short, output_of(*p));
        });
}
