/* Advances a GDN job by one span: finds the span's operands, and runs the recurrent or the chunked
 * form of the delta rule on them.
 *
 * For tw_gdn_layer this also fuses the convolution and the gated RMS norm, through buffers that
 * stay in L2. The convolution writes q, k and v there just before the delta rule, and the norm
 * reads the output from there just after. */
#include "cpu/kernels/recurrent/gdn_span.h"

/* One head's rows, from the job's next token to the sequence's last. */
static tw_matrix_view rows_of(const tw_gdn_job *job, const tw_heads *heads, int member,
                              int columns) {
    const tw_matrix_view all = tw_head_view(heads, job->sequence, job->key_head, member, columns);
    return tw_view_rows(all, job->tokens_done, all.rows);
}

static void locate_operands(gdn_span *span, const tw_gdn_job *job) {
    const tw_gdn_problem *p = job->problem;
    const int strips_per_head = (int)tw_ceil_div(p->value_dim, STRIP);
    span->job = job;
    span->stream_output = job->stream_output;
    span->q = rows_of(job, &p->q, 0, p->key_dim);
    span->k = rows_of(job, &p->k, 0, p->key_dim);
    span->head_count = 0;
    for (int i = 0; i < job->strips; i++) {
        const int member = (job->first_strip + i) / strips_per_head;
        const int row = (job->first_strip + i) % strips_per_head * STRIP;
        if (i == 0 || row == 0)
            span->heads[span->head_count++] = (struct span_head){
                member, tw_gdn_value_head(p, job->key_head, member),
                rows_of(job, &p->g, member, p->rule == TW_RULE_KDA ? p->key_dim : 1),
                rows_of(job, &p->beta, member, 1)};
        span->strips[i] = (struct span_strip){
            span->head_count - 1, row,
            tw_view_columns(rows_of(job, &p->v, member, p->value_dim), row, STRIP),
            tw_view_columns(rows_of(job, &p->out, member, p->value_dim), row, STRIP)};
    }
}

/* The chunked form has a state to save only at the end of a span, so its span stops at the next
 * checkpoint. */
static void choose_span_length(gdn_span *span, const tw_gdn_job *job) {
    const tw_checkpoint *all = job->sequence->checkpoints;
    span->checkpoints = span->checkpoints_end = all + job->checkpoints_done;
    const int end = job->recurrent ? job->sequence->tokens : span->checkpoints->tokens;
    span->tokens = (int)tw_min(job->recurrent ? RECURRENT_SPAN_TOKENS : CHUNKED_SPAN_TOKENS,
                               end - job->tokens_done);
    while (span->checkpoints_end < all + job->sequence->checkpoint_count &&
           span->checkpoints_end->tokens <= job->tokens_done + span->tokens)
        span->checkpoints_end++;
}

/* Takes [tokens][columns] from the front of a buffer. Rows are an odd number of cache lines apart,
 * to avoid cache set conflicts. */
static tw_matrix_view take_buffer(char **buffer, tw_dtype dtype, int tokens, int columns) {
    const int64_t bytes = tw_dtype_bytes(dtype),
                  stride = (tw_ceil_div(columns * bytes, 64) | 1) * 64;
    const tw_matrix_view taken = {*buffer, dtype, stride, bytes, tokens, columns};
    *buffer += tokens * stride;
    return taken;
}

/* Convolves the span's tokens for some columns of q, k or v into the buffer, and returns the
 * result. */
static tw_matrix_view convolved(const gdn_span *span, char **buffer, tw_conv_part part, int first,
                                int columns) {
    const tw_matrix_view to = take_buffer(buffer, span->job->inner_dtype, span->tokens, columns);
    for (int done = 0; done < columns; done += TW_CONV_CHANNELS) {
        const tw_matrix_view some = tw_view_columns(to, done, TW_CONV_CHANNELS);
        const tw_conv_part columns_part = tw_conv_columns(part, first + done, some.columns);
        TW_PER_ISA(tw_convolve)(&columns_part, &some, span->job->tokens_done);
    }
    return to;
}

/* Convolves q, k and v, and points the span at the results. If the job applies the norm too, the
 * delta rule's output is redirected to `outputs`, a buffer for each head that reuses v's if the
 * dtypes match. */
static void convolve_inputs(gdn_span *span, tw_matrix_view outputs[]) {
    const tw_gdn_job *job = span->job;
    const tw_gdn_problem *p = job->problem;
    char *buffer = job->buffers;
    span->q = convolved(span, &buffer, tw_gdn_conv_part(p, job->sequence, job->key_head, 0), 0,
                        p->key_dim);
    span->k = convolved(span, &buffer, tw_gdn_conv_part(p, job->sequence, job->key_head, 1), 0,
                        p->key_dim);
    struct span_strip *strip = span->strips;
    for (int h = 0; h < span->head_count; h++) {
        const int first = strip->row;
        const int columns =
            (int)tw_min(p->value_dim - first, (span->strips + job->strips - strip) * STRIP);
        const tw_conv_part part =
            tw_gdn_conv_part(p, job->sequence, job->key_head, 2 + span->heads[h].member);
        const tw_matrix_view v = convolved(span, &buffer, part, first, columns);
        outputs[h] =
            v.dtype == p->out.dtype ? v : take_buffer(&buffer, p->out.dtype, span->tokens, columns);
        for (int done = 0; done < columns; done += STRIP, strip++) {
            strip->v = tw_view_columns(v, done, STRIP);
            if (job->with_norm)
                strip->out = tw_view_columns(outputs[h], done, STRIP);
        }
    }
    span->stream_output = false;
}

static void normalise_outputs(const gdn_span *span, const tw_matrix_view outputs[]) {
    const tw_gdn_job *job = span->job;
    const tw_gdn_problem *p = job->problem;
    for (int h = 0; h < span->head_count; h++) {
        const int member = span->heads[h].member;
        const tw_matrix_view out =
            tw_view_rows(rows_of(job, &p->out, member, p->value_dim), 0, span->tokens);
        const tw_matrix_view z = rows_of(job, &p->z, member, p->value_dim);
        TW_PER_ISA(tw_rmsnorm)(&p->norm, &out, &outputs[h], &z, job->stream_output);
    }
}

/* Prefetches the start of `count` elements that are `stride` bytes apart. */
TW_INLINE void prefetch_start(const char *first, int64_t count, int64_t stride) {
    enum { MOST_BYTES = 2048 };
    for (int64_t at = 0; at < tw_min(count * stride, MOST_BYTES); at += CACHE_LINE)
        __builtin_prefetch(first + at);
}

/* A decode job of the layer begins with a dozen small, cold operands. Their misses overlap if all
 * are fetched at once. This must be inlined, since gcc drops a call that only prefetches. */
TW_INLINE void prefetch_operands(const gdn_span *span) {
    const tw_gdn_job *job = span->job;
    const tw_gdn_problem *p = job->problem;
    const int64_t slot = job->sequence->initial_slot;
    const tw_tensor *weight = p->conv.weight, *windows = p->conv.state;
    for (int i = 0; i < 2 + span->head_count; i++) {
        const tw_conv_part part = tw_gdn_conv_part(p, job->sequence, job->key_head,
                                                   i < 2 ? i : 2 + span->heads[i - 2].member);
        const int64_t weight_step = tw_byte_stride(weight, weight->rank - 2),
                      window_step = tw_byte_stride(windows, 1);
        prefetch_start(part.x.data, part.x.columns, part.x.column_stride);
        prefetch_start((char *)weight->data + part.channel * weight_step, part.x.columns,
                       weight_step);
        if (windows->shape[2] > 0)
            prefetch_start(tw_element(windows, slot) + part.channel * window_step, part.x.columns,
                           window_step);
    }
    const tw_matrix_view state = strip_state(span, span->strips, slot);
    prefetch_start(state.data, state.rows, state.row_stride);
}

void TW_PER_ISA(tw_gdn_run_span)(tw_gdn_job *job, void *scratch) {
    gdn_span span;
    locate_operands(&span, job);
    if (job->sequence->slot < 0) {
        for (int i = 0; i < job->strips; i++)
            copy_view(&span.strips[i].out, &tw_empty_view);
        job->tokens_done = job->sequence->tokens;
        return;
    }
    choose_span_length(&span, job);
    tw_matrix_view outputs[TW_GDN_JOB_HEADS];
    if (job->problem->op == TW_GDN_LAYER) {
        if (job->recurrent && job->sequence->initial_slot >= 0)
            prefetch_operands(&span);
        convolve_inputs(&span, outputs);
    }
    if (job->recurrent)
        TW_PER_ISA(tw_gdn_recurrent)(&span, scratch);
    else if (job->problem->rule == TW_RULE_KDA)
        TW_PER_ISA(tw_kda_chunked)(&span, scratch);
    else if (job->problem->rule == TW_RULE_MAMBA2)
        TW_PER_ISA(tw_mamba2_chunked)(&span, scratch);
    else
        TW_PER_ISA(tw_gdn_chunked)(&span, scratch);
    if (job->with_norm)
        normalise_outputs(&span, outputs);
    job->tokens_done += span.tokens;
    job->checkpoints_done += (int)(span.checkpoints_end - span.checkpoints);
}
