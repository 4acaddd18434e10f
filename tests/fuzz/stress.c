/* Concurrent callers for ThreadSanitizer:
 *
 *     stress SEED ROUNDS
 *     stress race team|spinning|callers    has a data race there, which must be reported
 *
 * In each round new threads run random calls on shared contexts, directly, through a doorbell
 * of the context's listener and its spinning team, or in a program, while another releases the
 * scratch. Every call must give the bits that it gives on one thread. The test's own atomics are
 * relaxed where they can be, since any order that they made could hide a race. */
#include <pthread.h>
#include <unistd.h>

#include "common/backend.h"
#include "config.h"
#include "cpu/backend.h"
#include "cpu/runtime/preemption.h"
#include "tests/c/allocator.h"
#include "tests/fuzz/call.h"

enum { CALLERS = 3, CONTEXTS = 4, THREADS = 3, LARGE_CALLS = 3, CALLS = 30 };

/* This program has the plain allocator, whose calls always go through. */
void refuse_allocation_after(long granted) {
    (void)granted;
}

typedef struct part {
    void (*work)(void *job, int32_t i);
    void *job;
    int32_t number;
    pthread_t thread;
} part;

static void *run_part(void *own) {
    const part *p = own;
    p->work(p->job, p->number);
    return NULL;
}

static void run_on_new_threads(void *data, void (*work)(void *, int32_t), void *job,
                               int32_t count) {
    (void)data;
    part parts[THREADS];
    for (int i = 0; i < count; i++) {
        parts[i] = (part){work, job, i};
        CHECK(pthread_create(&parts[i].thread, NULL, run_part, &parts[i]) == 0);
    }
    for (int i = 0; i < count; i++)
        pthread_join(parts[i].thread, NULL);
}

static tw_context *contexts[CONTEXTS]; /* The first has one thread. */

static tw_team *team_of(const tw_context *context) {
    return &((tw_cpu *)context->self)->team;
}

static void create_contexts(void) {
    tw_context_options options[CONTEXTS] = {
        {.threads = 1},
        {.threads = THREADS},
        {.threads = THREADS + 1, .pin_threads = TW_HAVE_HWLOC},
        {.threads = THREADS, .executor = run_on_new_threads},
    };
    for (int i = 0; i < CONTEXTS; i++) {
        options[i].size = sizeof options[i];
        CHECK(tw_context_create(&options[i], &contexts[i]) == TW_OK);
    }
    team_of(contexts[1])->topology.cpus = THREADS + 1; /* So all spin, on any machine. */
}

typedef struct task {
    fuzz_call *call;
    tw_context *context;
    bool rings, replays;
    tw_status status;
    uint64_t expected;
} task;

static void invoke(void *own) {
    task *t = own;
    const fuzz_call *c = t->call;
    size_t answer[128] = {c->answer.size};
    CHECK(c->answer.size <= sizeof answer);
    if (c->args.fields)
        *(size_t *)c->args.fields = c->args.size;
    t->status = c->op->invoke(&(invocation){c, t->context, c->args.fields, answer});
}

static void ring_for(tw_context *host, void (*work)(void *), void *job) {
    int32_t rung = 0;
    tw_doorbell doorbell = {&rung, work, job};
    CHECK(host->backend->listen(host->self, &doorbell) == TW_OK);
    __atomic_store_n(&rung, 1, __ATOMIC_RELEASE);
    while (__atomic_load_n(&rung, __ATOMIC_ACQUIRE))
        usleep(100);
    host->backend->stop_listening(host->self, &doorbell);
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's name
bool __wrap_tw_was_preempted(tw_preemption *own, int64_t now);

/* Threads step out often, and pass the lead on. */
bool __wrap_tw_was_preempted(tw_preemption *own, int64_t now) {
    (void)own;
    return now % 4 == 0;
}
// NOLINTEND(bugprone-reserved-identifier)

/* The call comes after some that read one another's results. The program runs twice, since its team
 * keeps its state from one replay to the next. */
static void replay(task *t) {
    enum { ROWS = 24, COLUMNS = 4096 };
    tw_context *context = t->context;
    tw_program *program;
    CHECK(tw_program_create(context, &program) == TW_OK);
    t->context = tw_program_recorder(program);
    void *rows = calloc(ROWS, COLUMNS * sizeof(float));
    const tw_tensor x = tw_dense_tensor(rows, TW_FLOAT32, 2, (int64_t[]){ROWS, COLUMNS});
    for (int i = 0; i < 4; i++)
        CHECK(tw_softmax(t->context,
                         &(tw_softmax_args){sizeof(tw_softmax_args), .x = x, .out = x}) == TW_OK);
    invoke(t);
    t->context = context;
    if (t->status == TW_UNSUPPORTED) { /* Split experts. */
        invoke(t);
    } else {
        CHECK(tw_program_run(program, NULL) == TW_OK);
        restore_memory(t->call);
        t->status = tw_program_run(program, NULL);
    }
    tw_program_destroy(program);
    free(rows);
}

static uint64_t run_task(task *t) {
    restore_memory(t->call);
    CHECK(make_handles(t->call, t->context) == TW_OK);
    if (t->rings)
        ring_for(t->context, invoke, t);
    else if (t->replays)
        replay(t);
    else
        invoke(t);
    destroy_handles(t->call);
    return digest_memory(t->call);
}

static task draw_task(int number, int *large_calls) {
    task t = {.context = contexts[0]};
    do {
        if (t.call)
            free_call(t.call);
        t.call = number < LARGE_CALLS ? draw_large_call((*large_calls)++)
                                      : draw_call(&fuzz_ops[between(0, fuzz_op_count - 1)]);
        give_memory(t.call);
    } while (t.call->oversized || t.call->may_be_unsupported);
    t.expected = run_task(&t);
    CHECK(t.status == TW_OK);
    t.context = contexts[between(number < LARGE_CALLS, CONTEXTS - 1)];
    /* Only ops: destroying split experts waits for the listener, so it cannot run there. */
    t.rings = one_in(4) && t.call->op->is_op;
    t.replays = t.call->op->is_op && one_in(2);
    return t;
}

static _Atomic int callers_left;

static void *run_tasks(void *tasks) {
    for (task *t = tasks; t < (task *)tasks + CALLS; t++) {
        CHECK(run_task(t) == t->expected && t->status == TW_OK);
        free_call(t->call);
    }
    atomic_fetch_sub_explicit(&callers_left, 1, memory_order_relaxed);
    return NULL;
}

static void run_round(int *large_calls) {
    static task tasks[CALLERS][CALLS];
    pthread_t callers[CALLERS];
    for (int i = 0; i < CALLERS * CALLS; i++)
        tasks[i / CALLS][i % CALLS] = draw_task(i % CALLS, large_calls);
    callers_left = CALLERS;
    for (int i = 0; i < CALLERS; i++)
        CHECK(pthread_create(&callers[i], NULL, run_tasks, tasks[i]) == 0);
    for (int i = 0; atomic_load_explicit(&callers_left, memory_order_relaxed); i++) {
        CHECK(tw_release_scratch(contexts[i % CONTEXTS], NULL) == TW_OK);
        usleep(5000);
    }
    for (int i = 0; i < CALLERS; i++)
        pthread_join(callers[i], NULL);
}

static int contested;
static _Atomic int contestants, turns;

/* Each waits for another, so one thread of a spinning team does not claim every worker. They
 * write in turn, since the sanitizer can miss two writes at the same instant. */
static void contest(void *shared, tw_worker *worker) {
    (void)shared, (void)worker;
    const int turn = atomic_fetch_add_explicit(&contestants, 1, memory_order_relaxed);
    while (atomic_load_explicit(&contestants, memory_order_relaxed) < 2 ||
           atomic_load_explicit(&turns, memory_order_relaxed) < turn)
        sched_yield();
    contested++;
    atomic_fetch_add_explicit(&turns, 1, memory_order_relaxed);
}

static void race_in_team(void *context) {
    tw_parallel(team_of(context), THREADS, contest, NULL);
}

static void race_as_caller(void *context, int32_t i) {
    (void)i;
    tw_parallel(team_of(context), 1, contest, NULL);
}

static void race(const char *where) {
    if (strcmp(where, "team") == 0)
        race_in_team(contexts[1]);
    else if (strcmp(where, "spinning") == 0)
        ring_for(contexts[1], race_in_team, contexts[1]);
    else if (strcmp(where, "callers") == 0)
        run_on_new_threads(NULL, race_as_caller, contexts[1], 2);
    CHECK(contested > 0);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    create_contexts();
    if (strcmp(argv[1], "race") == 0) {
        race(argv[2]);
    } else {
        /* This doorbell keeps one listener up, so that the others come and go while it reads. */
        int32_t silent = 0;
        tw_doorbell keeper = {&silent};
        CHECK(contexts[1]->backend->listen(contexts[1]->self, &keeper) == TW_OK);
        int large_calls = 0;
        for (long round = 0; round < strtol(argv[2], NULL, 10); round++) {
            seed_random(strtoull(argv[1], NULL, 10), (uint64_t)round);
            run_round(&large_calls);
        }
        contexts[1]->backend->stop_listening(contexts[1]->self, &keeper);
    }
    for (int i = 0; i < CONTEXTS; i++)
        tw_context_destroy(contexts[i]);
    return EXIT_SUCCESS;
}
