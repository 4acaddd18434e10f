/* Replays a program on the CPU, as one parallel region of a spinning team
 * (cpu/runtime/spinning_team.h). The leader calls each op's ordinary tw_cpu_<op>, so plans and
 * index checks are redone, and the bits are those of separate calls. The op's regions become
 * stages. The leader may be any of the threads and is in the kernels' float mode, so an op's serial
 * code must not depend on either.
 *
 * The ops run on the program's own copy of the context. It points to the spinning team, and has a
 * scratch pool that no other call can take from, which is filled while recording.
 *
 * oneDNN opens OpenMP regions of its own. So the team ends before an op that may go to it, that op
 * runs as a separate call, and a new region starts after it. */
#include <stdio.h>
#include <stdlib.h>

#include "common/error.h"
#include "config.h"
#include "cpu/backend.h"
#include "cpu/onednn.h"
#include "cpu/program_weights.h"
#include "cpu/runtime/clock.h"
#include "cpu/runtime/spinning_team.h"

typedef struct op_plan {
    bool runs_outside;    /* Of the team. */
    int64_t first_target; /* The number of earlier ops that have prefetch targets. */
} op_plan;

/* How far a thread has prefetched. */
typedef struct prefetch_cursor {
    _Alignas(128) int64_t target;
    int64_t done;
} prefetch_cursor;

typedef struct cpu_program {
    tw_cpu *context;
    tw_cpu own;
    op_plan *plans;
    tw_prefetch_target *targets; /* [target_count][threads] */
    int64_t count, target_count, capacity;
    int threads; /* That the targets were found for. The team may leave some out. */
    prefetch_cursor cursors[];
} cpu_program;

tw_status tw_cpu_create_program(void *self, void **state) {
    tw_cpu *cpu = self;
    const size_t bytes = sizeof(cpu_program) + (size_t)cpu->team.threads * sizeof(prefetch_cursor);
    cpu_program *program = aligned_alloc(_Alignof(cpu_program), bytes);
    tw_spinning_team *spinning = tw_spinning_team_create(&cpu->team, cpu->team.threads);
    if (!program || !spinning) {
        free(program);
        free(spinning);
        return TW_FAIL(TW_OUT_OF_MEMORY, "program: out of memory");
    }
    memset(program, 0, bytes);
    program->context = cpu;
    program->threads = cpu->team.threads;
    program->own.choice = cpu->choice;
    program->own.round_activations = cpu->round_activations;
    program->own.team = cpu->team;
    program->own.team.spinning = spinning;
    *state = program;
    return TW_OK;
}

void tw_cpu_destroy_program(void *state) {
    cpu_program *program = state;
    tw_scratch_release(&program->own.scratch);
    free(program->own.team.spinning);
    free(program->plans);
    free(program->targets);
    free(program);
}

static tw_status make_room(cpu_program *program) {
    if (program->count < program->capacity)
        return TW_OK;
    const size_t capacity = (size_t)tw_max(2 * program->capacity, 16);
    const size_t target_bytes = (size_t)program->own.team.threads * sizeof(tw_prefetch_target);
    op_plan *plans = malloc(capacity * sizeof *plans);
    tw_prefetch_target *targets = malloc(capacity * target_bytes);
    if (!plans || !targets) {
        free(plans);
        free(targets);
        return TW_FAIL(TW_OUT_OF_MEMORY, "program: out of memory");
    }
    if (program->count) {
        memcpy(plans, program->plans, (size_t)program->count * sizeof *plans);
        memcpy(targets, program->targets, (size_t)program->target_count * target_bytes);
    }
    free(program->plans);
    free(program->targets);
    program->plans = plans;
    program->targets = targets;
    program->capacity = (int64_t)capacity;
    return TW_OK;
}

static bool may_go_to_onednn(const tw_recorded_op *op) {
    const tw_linear_problem *p;
    bool may = false;
    for (int i = tw_projections_in(op, &p) - 1; i >= 0; i--)
        may |= p[i].kernel == TW_KERNEL_LIBRARY ||
               (p[i].kernel == TW_KERNEL_AUTOMATIC && tw_onednn_is_faster(&p[i]));
    return TW_HAVE_ONEDNN && may;
}

static int64_t scratch_for(const tw_cpu *cpu, const tw_recorded_op *op) {
#define SCRATCH_FOR(name, problem_type)                                                            \
    if (op->kind == TW_OP_##name)                                                                  \
        return tw_cpu_##name##_scratch(cpu, op->problem);
    TW_OPS_WITH_SCRATCH(SCRATCH_FOR)
    return 0;
}

static void find_targets(cpu_program *program, const tw_recorded_op *op, op_plan plan) {
    tw_find_prefetch_targets(op, program->threads,
                             &program->targets[plan.first_target * program->own.team.threads]);
}

tw_status tw_cpu_prepare_op(void *state, const tw_recorded_op *op) {
    cpu_program *program = state;
    const int threads = program->own.team.threads;
    const op_plan plan = {may_go_to_onednn(op), program->target_count};
    TW_TRY(make_room(program));
    if (!plan.runs_outside) {
        TW_TRY(tw_scratch_reserve(&program->own.scratch, scratch_for(&program->own, op)));
        program->target_count += tw_has_prefetch_targets(op, threads);
        find_targets(program, op, plan);
    }
    program->plans[program->count++] = plan;
    return TW_OK;
}

static tw_status dispatch(tw_cpu *cpu, const tw_recorded_op *op) {
#define DISPATCH(name, problem_type)                                                               \
    if (op->kind == TW_OP_##name)                                                                  \
        return tw_cpu_##name(cpu, op->problem);
    TW_OP_LIST(DISPATCH)
    __builtin_unreachable();
}

static tw_status run_op(tw_cpu *cpu, tw_replay *replay, int64_t number) {
    const int64_t start = replay->times ? tw_nanoseconds() : 0;
    const tw_status status = dispatch(cpu, &replay->ops[number]);
    if (status != TW_OK)
        replay->failed = number;
    else if (replay->times)
        replay->times[number].seconds = 1e-9 * (double)(tw_nanoseconds() - start);
    return status;
}

/* Consecutive ops that run in one region. */
typedef struct segment {
    cpu_program *program;
    tw_replay *replay;
    int64_t first, end, first_target;
    tw_status status;
    char message[TW_MESSAGE_BYTES]; /* The leader may not be the caller's thread. */
} segment;

/* A token's weights push everything else out of the caches, so the next problem is prefetched. */
static bool run_step(void *job, int64_t step) {
    enum { PROBLEM_BYTES = 512 };
    segment *s = job;
    const int64_t number = s->first + step;
    for (uintptr_t at = 0; number + 1 < s->end && at < PROBLEM_BYTES; at += CACHE_LINE)
        __builtin_prefetch((const char *)((uintptr_t)s->replay->ops[number + 1].problem + at));
    const tw_status status = run_op(&s->program->own, s->replay, number);
    if (status != TW_OK) {
        s->status = status;
        snprintf(s->message, sizeof s->message, "%s", tw_last_error());
    }
    return status == TW_OK && number + 1 < s->end;
}

static bool prefetch_weights(void *job, int thread, int64_t products_begun) {
    const segment *s = job;
    cpu_program *program = s->program;
    prefetch_cursor *cursor = &program->cursors[thread];
    const int64_t target = s->first_target + products_begun;
    if (cursor->target != target)
        *cursor = (prefetch_cursor){target};
    return target < program->target_count &&
           tw_prefetch_burst(&program->targets[target * program->own.team.threads + thread],
                             &cursor->done);
}

static tw_status run_segment(cpu_program *program, tw_replay *replay, int64_t first, int64_t end) {
    segment s = {program, replay, first, end, program->plans[first].first_target};
    tw_run_steps(program->own.team.spinning, &(tw_steps){run_step, prefetch_weights, &s});
    return s.status == TW_OK ? TW_OK : TW_FAIL(s.status, "%s", s.message);
}

tw_status tw_cpu_run_program(void *state, tw_replay *replay) {
    cpu_program *program = state;
    const int threads = tw_choose_spinning_threads(program->own.team.spinning);
    if (threads != program->threads) {
        program->threads = threads;
        for (int64_t i = 0; i < program->count; i++)
            if (!program->plans[i].runs_outside)
                find_targets(program, &replay->ops[i], program->plans[i]);
    }
    for (int64_t first = 0, end; first < replay->count; first = end) {
        end = first + 1;
        if (program->plans[first].runs_outside) {
            TW_TRY(run_op(program->context, replay, first));
            continue;
        }
        while (end < replay->count && !program->plans[end].runs_outside)
            end++;
        TW_TRY(run_segment(program, replay, first, end));
    }
    return TW_OK;
}

tw_status tw_cpu_place_weights(void *state, tw_replay *replay) {
    const tw_team *team = &((cpu_program *)state)->own.team;
    if (team->topology.numa_nodes < 2)
        return TW_OK;
    if (!team->pinned)
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "program: expected a context with pin_threads, since a thread that is not "
                       "pinned has no node of its own");
    for (int64_t i = 0; i < replay->count; i++) {
        replay->failed = i;
        TW_TRY(tw_place_weights(team, &replay->ops[i]));
    }
    return TW_OK;
}
