#include "cpu/ops/rowwise/rows.h"

enum { JOB_ELEMENTS = 16384 };

typedef struct rows_plan {
    const tw_kernels *kernels;
    tw_rows_task *task;
    const void *problem;
    int64_t rows, job_rows;
    int64_t inner_rows; /* The size of the innermost leading axis. */
} rows_plan;

int64_t tw_count_rows(const tw_tensor *tensor) {
    int64_t rows = 1;
    for (int axis = 0; axis < tensor->rank - 1; axis++)
        rows *= tensor->shape[axis];
    return rows;
}

tw_matrix_view tw_rows_from(const tw_tensor *tensor, int64_t first, int64_t most) {
    const int last = tensor->rank - 1;
    tw_matrix_view view = {
        tensor->data, tensor->dtype, 0, tw_byte_stride(tensor, last), 1, (int)tensor->shape[last]};
    if (last > 0) {
        view.row_stride = tw_byte_stride(tensor, last - 1);
        view.rows = (int)tw_min(most, tensor->shape[last - 1] - first % tensor->shape[last - 1]);
    }
    for (int axis = last - 1; axis >= 0; first /= tensor->shape[axis--])
        view.data += first % tensor->shape[axis] * tw_byte_stride(tensor, axis);
    return view;
}

static void rows_task(void *shared, tw_worker *worker) {
    const rows_plan *plan = shared;
    for (int64_t row; (row = tw_claim_job(worker) * plan->job_rows) < plan->rows;)
        for (const int64_t end = tw_min(row + plan->job_rows, plan->rows); row < end;) {
            const int count = (int)tw_min(end - row, plan->inner_rows - row % plan->inner_rows);
            plan->task(plan->kernels, plan->problem, row, count);
            row += count;
        }
}

void tw_for_rows(const tw_cpu *cpu, const tw_tensor *tensor, tw_rows_task *task,
                 const void *problem) {
    const int last = tensor->rank - 1;
    rows_plan plan = {.kernels = cpu->choice.isa->kernels,
                      .task = task,
                      .problem = problem,
                      .rows = tw_count_rows(tensor),
                      .job_rows =
                          tw_ceil_div(tw_job_grain(&cpu->team, JOB_ELEMENTS), tensor->shape[last]),
                      .inner_rows = last ? tensor->shape[last - 1] : 1};
    tw_parallel(&cpu->team, tw_ceil_div(plan.rows, plan.job_rows), rows_task, &plan);
}
