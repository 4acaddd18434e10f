#include "cpu/ops/gemm/gemm.h"

#include "cpu/kernels/dequant/staged.h"
#include "cpu/runtime/prefetch.h"

/* Whether the API lets operands be rounded to bfloat16 or int16, as tw_linear_args describes. */
static bool may_round(const tw_cpu *cpu, const tw_weight_view *view, tw_dtype x) {
    const tw_format_layout layout = tw_layout_of(view->format);
    return tw_is_gguf(view->format) || view->format == TW_FORMAT_INT4 ||
           (tw_widened(x) == TW_BFLOAT16 && (layout.values == TW_BFLOAT16 || layout.bits <= 8)) ||
           (tw_rounds_to_bfloat16(cpu) && view->format != TW_FORMAT_FP32);
}

/* The int16 kernels need a format that opts in to them, stored densely. */
static bool has_int16_kernels(const tw_weight_view *view) {
    return tw_is_staged(view) ||
           (tw_layout_of(view->format).cpu == TW_CPU_INT16 && view->values.column_stride == 1);
}

/* The int16 GEMV whose packed tokens serve both matrices, or NULL. */
static const tw_gemm_kernel *int16_gemv(const tw_kernels *kernels, const tw_weight_view *gate,
                                        const tw_weight_view *up) {
    if (!has_int16_kernels(gate) || !has_int16_kernels(up))
        return NULL;
    if (gate->format == TW_FORMAT_INT4 || up->format == TW_FORMAT_INT4)
        return gate->format == up->format ? kernels->gemv_int4 : NULL;
    return tw_has_grid(gate->format) || tw_has_grid(up->format) ? kernels->gemv_grid
                                                                : kernels->gemv_int16;
}

static bool takes_int8(const tw_cpu *cpu, const tw_weight_view *gate, const tw_weight_view *up) {
    const tw_kernels *kernels = cpu->choice.isa->kernels;
    return cpu->round_activations & TW_ROUND_TO_INT8 && kernels->gemv_int8 &&
           kernels->gains_from_int8(gate->format) && kernels->gains_from_int8(up->format);
}

static bool takes_int8_gemm(const tw_cpu *cpu, const tw_weight_view *view) {
    const tw_kernels *kernels = cpu->choice.isa->kernels;
    return cpu->round_activations & TW_ROUND_TO_INT8 && kernels->gemm_int8 &&
           has_int16_kernels(view) && kernels->has_int8_gemm(view);
}

static bool takes_w8a8(const tw_cpu *cpu, const tw_weight_view *view, tw_dtype x) {
    return cpu->choice.isa->kernels->gemm_w8a8 && view->format == TW_FORMAT_INT8 &&
           (x == TW_INT8 || view->int8_activations) && view->columns <= TW_W8A8_COLUMNS;
}

/* The crossover from the GEMV, which dequantises the weights again for every 4 tokens, to the GEMM,
 * which dequantises them once but passes them through memory. Against a matrix unit, only formats
 * with integer group scales, such as the K-quants, stay on the GEMV for 2 more tokens. The grid
 * types cost the most to dequantise, so they leave it sooner. */
static int max_gemv_tokens(const tw_kernels *kernels, const tw_weight_view *view, bool int16) {
    if (kernels->gemm->on_matrix_unit)
        return int16 && tw_has_group_scales(view->format) ? 6 : 4;
    if (int16 && tw_has_grid(view->format))
        return 12;
    return int16 ? 32 : kernels->gemm->token_block * 3 / 4;
}

tw_gemm_choice tw_choose_gemm_kernels(const tw_cpu *cpu, const tw_weight_view *weights,
                                      const tw_weight_view *up, tw_dtype x,
                                      tw_product_kernel kernel, bool precise) {
    up = up ? up : weights;
    const bool rounds = !precise && may_round(cpu, weights, x) && may_round(cpu, up, x);
    const tw_kernels *kernels =
        rounds ? cpu->choice.isa->kernels : cpu->choice.isa->float32_kernels;
    const tw_gemm_kernel *int16 = rounds ? int16_gemv(kernels, weights, up) : NULL;
    tw_gemm_choice choice = {int16 ? int16 : kernels->gemv,
                             int16 && kernels->gemm_int16 ? kernels->gemm_int16 : kernels->gemm,
                             max_gemv_tokens(kernels, weights, int16 != NULL)};
    if (int16 && takes_int8(cpu, weights, up))
        choice.gemv = kernels->gemv_int8;
    if (rounds && takes_int8_gemm(cpu, weights) && takes_int8_gemm(cpu, up))
        choice.gemm = kernels->gemm_int8;
    if (!precise && takes_w8a8(cpu, weights, x) && takes_w8a8(cpu, up, x))
        choice.gemm = cpu->choice.isa->kernels->gemm_w8a8;
    if (choice.gemm->max_gemv_tokens)
        choice.max_gemv_tokens = choice.gemm->max_gemv_tokens;
    if (kernel == TW_KERNEL_GEMV || kernel == TW_KERNEL_TILES)
        choice.max_gemv_tokens = kernel == TW_KERNEL_GEMV ? TW_MAX_TOKENS : 0;
    return choice;
}

void tw_explain_gemm_choice(tw_kernel_choice *to, const tw_gemm_choice *choice,
                            tw_product_kernel kernel) {
    const bool named = choice->max_gemv_tokens == 0 || choice->max_gemv_tokens == TW_MAX_TOKENS;
    TW_EXPLAIN(to, kernel, kernel != TW_KERNEL_GEMV && choice->gemm->on_matrix_unit,
               named ? "asked for by name"
                     : "a matrix takes the GEMV up to %d tokens, and tiles with more",
               choice->max_gemv_tokens);
}

/* A part is one block of tokens by TW_PACK_COLUMNS columns, and a job is some consecutive parts. */
typedef struct pack_plan {
    const tw_token_group *groups;
    int count;
    int64_t parts, job_parts;
} pack_plan;

static int64_t column_parts(const tw_token_group *group) {
    return group->kernel->is_w8a8 ? 1 : tw_ceil_div(group->x.view.columns, TW_PACK_COLUMNS);
}

static int64_t parts_of(const tw_token_group *group) {
    return tw_ceil_div(group->x.count, group->kernel->token_block) * column_parts(group);
}

/* A single token has just been written by other cores, and they have read the last packed one. */
static void prefetch_token(const tw_token_group *group, int64_t part, int64_t end) {
    const tw_matrix_view x =
        tw_view_columns(tw_token_row(&group->x, 0), (int)part * TW_PACK_COLUMNS,
                        (int)(end - part) * TW_PACK_COLUMNS);
    const int64_t part_bytes = group->kernel->packed_bytes(TW_PACK_COLUMNS);
    if (tw_view_has_dense_rows(&x))
        tw_prefetch_to_read(x.data, x.columns * x.column_stride, CACHE_LINE);
    tw_prefetch_to_write(group->packed + part * part_bytes, (end - part) * part_bytes, CACHE_LINE);
}

/* Packs a group's parts from `part` up to `end`. */
static void pack_parts(const tw_token_group *group, int64_t part, int64_t end) {
    const tw_gemm_kernel *kernel = group->kernel;
    if (group->x.count == 1 && kernel->token_block == 1 && part < end)
        prefetch_token(group, part, end);
    while (part < end) {
        const int64_t across = column_parts(group);
        const int first = (int)(part / across) * kernel->token_block;
        const tw_token_rows x = tw_slice_tokens(group->x, first, kernel->token_block);
        char *packed = group->packed + tw_packed_bytes(kernel, first, x.view.columns);
        for (int64_t i = part % across; i < across && part < end; i++, part++)
            kernel->pack(packed, &x, (int)i * TW_PACK_COLUMNS);
    }
}

static void pack_tokens_task(void *shared, tw_worker *worker) {
    const pack_plan *plan = shared;
    const tw_token_group *group = plan->groups;
    for (int64_t part; (part = tw_claim_job(worker) * plan->job_parts) < plan->parts;)
        for (const int64_t end = tw_min(part + plan->job_parts, plan->parts); part < end;) {
            while (group + 1 < plan->groups + plan->count && part >= group[1].first_part)
                group++;
            const int64_t stop = tw_min(end, group->first_part + parts_of(group));
            pack_parts(group, part - group->first_part, stop - group->first_part);
            part = stop;
        }
}

int64_t tw_place_groups(tw_token_group *groups, int count, char *packed) {
    int64_t bytes = 0;
    for (tw_token_group *group = groups; group < groups + count; group++) {
        group->packed = packed + bytes;
        bytes += tw_packed_bytes(group->kernel, group->x.count, group->x.view.columns);
    }
    return bytes;
}

void tw_pack_groups(const tw_team *team, tw_token_group *groups, int count, char *packed) {
    enum { BYTES_WORTH_A_REGION = 40 << 10, BYTES_WORTH_A_STAGE = 20 << 10, MOST_JOB_PARTS = 8 };
    const bool is_serial = tw_place_groups(groups, count, packed) <
                           (team->spinning ? BYTES_WORTH_A_STAGE : BYTES_WORTH_A_REGION);
    pack_plan plan = {groups, count};
    for (tw_token_group *group = groups; group < groups + count; group++) {
        group->first_part = plan.parts;
        plan.parts += parts_of(group);
    }
    plan.job_parts = tw_max(
        is_serial ? plan.parts : tw_min(tw_ceil_div(plan.parts, team->threads), MOST_JOB_PARTS), 1);
    tw_parallel(team, tw_ceil_div(plan.parts, plan.job_parts), pack_tokens_task, &plan);
}

void tw_pack_group_locally(const tw_token_group *group) {
    pack_parts(group, 0, parts_of(group));
}

/* Memory-bound jobs are small so that the threads finish together, yet long enough for prefetching
 * to get going. A compute-bound job reads many packed tokens, so it takes up to a whole panel. */
int tw_job_rows(const tw_team *team, const tw_gemm_kernel *kernel, const tw_weight_rows *rows,
                int64_t tokens, int64_t parts) {
    enum { ROW_MULTIPLE = 32, FEWEST_BYTES = 64 << 10, MOST_BYTES = 4 << 20, JOBS_PER_THREAD = 16 };
    const int matrices = tw_matrices_in(rows),
              multiple = tokens > 4 ? ROW_MULTIPLE : ROW_MULTIPLE / matrices;
    const int64_t thread_rows = tw_ceil_div(rows->count * parts, team->threads);
    if (!tw_tokens_stay_in_l2(team, kernel, tokens, rows->views[0]->columns)) {
        const int panel = kernel->on_matrix_unit ? TW_MATRIX_UNIT_PANEL : TW_VECTOR_PANEL;
        const int64_t waves = tw_ceil_div(thread_rows, panel / matrices);
        return (int)tw_round_up(tw_ceil_div(thread_rows, waves), multiple);
    }
    const int64_t row_bytes =
        matrices * tw_value_bytes(rows->views[0]->format, rows->views[0]->columns);
    const int64_t wanted = tw_max(tw_min(thread_rows / JOBS_PER_THREAD, MOST_BYTES / row_bytes),
                                  tw_ceil_div(FEWEST_BYTES, row_bytes));
    return (int)tw_min(tw_round_up(tw_min(wanted, thread_rows), multiple), TW_JOB_ROWS);
}
