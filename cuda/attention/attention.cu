/* Attention on the GPU: O = softmax(scale Q K^T + mask) V. This file chooses the kernels and
 * launches them in this order. jobs.cuh defines rows, Q tiles and jobs.
 *
 *     schedule.cu   checks the index tensors, if any, and lists the jobs
 *     decode.cu     sequences of up to 8 rows, or 32 with a quantised cache
 *     prefill.cuh   longer sequences
 *     merge.cu      follows either of the two, if it may have split the keys
 *
 * The host does not read cu_seqlens, so with it both kernels may be launched, and each takes the
 * sequences in its own range of rows. The decode kernel takes all of them if the tensors do not
 * suit the tensor cores, or if the batch has no more tokens than sequences and a GQA group is
 * within its limit of rows. */
#include "cuda/attention/call.cuh"
#include "cuda/scratch.cuh"

static bool is_dense(const tw_head_plane &plane, int64_t row_bytes, int alignment) {
    return plane.column_stride == tw_dtype_bytes(plane.dtype) &&
           ((intptr_t)plane.data | plane.page_stride | plane.row_stride | plane.head_stride |
            row_bytes) %
                   alignment ==
               0;
}

/* Both operands of each MMA must be exact in one 16-bit type, but for q8_0, which is rounded to it.
 * Rows must be dense and aligned. */
static bool suits_tensor_cores(const tw_attention_problem &p) {
    const tw_format q = p.q.format, kv = p.cache.k.format;
    const int dim = p.cache.dim, bits = tw_layout_of(kv).bits;
    if (q == TW_FORMAT_FP32 || bits == 32 || (bits == 16 && q != kv && q != TW_FORMAT_FP8))
        return false;
    if (kv == TW_FORMAT_Q8_0 && dim != 64 && dim != 128 && dim != 256)
        return false;
    for (const tw_head_rows *rows : {&p.q, &p.cache.k, &p.cache.v})
        if (!is_dense(rows->values, tw_value_bytes(rows->format, dim),
                      kv_row_alignment(rows->format, dim)) ||
            (rows->block_scales.data && !is_dense(rows->block_scales, dim / 16, 4)))
            return false;
    return is_dense(p.out, 0, 16);
}

/* With a quantised cache, several decode jobs are faster than one prefill job that dequantises. */
static int max_decode_rows(const tw_attention_problem &p) {
    return tw_layout_of(p.cache.k.format).bits < 16 ? 32 : 8;
}

tw_status tw_cuda_attention(const tw_gpu *gpu, const tw_attention_problem *p) {
    TW_TRY(check_head_sizes(p->cache, "q", "v"));
    if (p->window || p->softcap != 0 || tw_has(&p->sinks))
        return TW_FAIL(TW_UNSUPPORTED, "%s: is not supported on a GPU",
                       p->window         ? "window"
                       : p->softcap != 0 ? "softcap"
                                         : "sinks");
    const tw_kv_sequences &s = p->cache.sequences;
    if (s.tokens == 0 || (s.paged_tokens && s.count == 0))
        return TW_OK;
    const bool general = !suits_tensor_cores(*p), is_uniform = !tw_has(&s.cu_seqlens);
    const int max_rows =
        (int)(is_uniform && !s.paged_tokens ? s.tokens / s.count : s.tokens) * p->group;
    const bool looks_like_decoding =
        !is_uniform && s.tokens <= s.count && p->group <= max_decode_rows(*p);
    const int decode_rows =
        general || looks_like_decoding ? max_rows : min(max_decode_rows(*p), max_rows);
    const bool has_prefill = decode_rows < max_rows,
               has_decode = !has_prefill || (!is_uniform && p->group <= decode_rows);

    job_list lists[2];
    schedule_request request = {p->cache, false, 0, lists};
    request.out = {
        p->out.data,
        p->out.dtype,
        {s.paged_tokens ? s.count : 1, s.tokens, p->cache.heads * p->group, p->cache.dim},
        {p->out.page_stride, p->out.row_stride, p->out.head_stride, p->out.column_stride}};
    const auto add = [&](job_list list, int low, int high) {
        list.gqa_group = p->group, list.min_rows = low, list.max_rows = high;
        list.wave /= p->cache.heads;
        lists[request.count++] = list;
    };
    if (has_decode)
        add(tw_decode_job_list(gpu, *p, general), 1, decode_rows);
    if (has_prefill)
        add(tw_prefill_job_list(gpu, *p), has_decode ? decode_rows + 1 : 1, max_rows);
    const int64_t table_bytes = tw_size_job_lists(request);

    attention_call call = {*p};
    const auto partial_bytes = [&](const job_list &list) {
        const bool may_split =
            table_bytes
                ? list.wave > 1 && s.room >= 2 * list.min_split_keys && s.count > 0 &&
                      (!is_uniform || tw_ceil_div(max_rows, list.tile_rows) <= list.wave / 2)
                : list.uniform.splits > 1;
        return may_split * (int64_t)list.wave * p->cache.heads * list.tile_rows *
               call.partial_floats() * (int64_t)sizeof(float);
    };
    char *tables;
    return tw_with_scratch(
        gpu, p->stream,
        {{&tables, table_bytes},
         {(char **)&call.partials,
          tw_max(partial_bytes(lists[0]), partial_bytes(lists[request.count - 1]))}},
        [&] {
            TW_TRY(tw_write_job_lists(gpu, p->stream, request, tables));
            for (int i = 0; i < request.count; i++) {
                call.list = lists[i];
                TW_TRY(has_decode && i == 0 ? tw_launch_attention_decode(gpu, call, general)
                                            : tw_launch_attention_prefill(gpu, call));
                if (partial_bytes(call.list))
                    TW_TRY(tw_launch_attention_merge(gpu, call));
            }
            return TW_OK;
        });
}
