/* The parts of a replay that results alone do not show: who runs which rows, stages and steps. The
 * linker lets this file say when a thread has been preempted. */
#include <fenv.h>
#include <pthread.h>

#include "config.h"
#include "cpu/ops/gemm/row_ranges.h"
#include "cpu/ops/moe/node_jobs.h"
#include "cpu/runtime/clock.h"
#include "cpu/runtime/preemption.h"
#include "cpu/runtime/spinning_team.h"
#include "tests/c/allocator.h"
#include "tests/c/check.h"
#include "tests/fuzz/random.h"

enum { THREADS = 4, MOST_ROWS = 3000 };

static int place_nodes[THREADS] = {0, 0, 1, 1};
static const tw_team two_nodes = {
    {.cpus = THREADS, .numa_nodes = 2, .place_nodes = place_nodes}, THREADS, .pinned = true};

static int draw_projections(tw_linear_problem *projections) {
    const tw_format formats[] = {TW_FORMAT_FP32, TW_FORMAT_BF16, TW_FORMAT_Q4_K, TW_FORMAT_Q6_K};
    const int count = (int)between(1, TW_MAX_PROJECTIONS), columns = 256 * (int)between(1, 16);
    const int64_t tokens = between(1, 8);
    for (int i = 0; i < count; i++) {
        const tw_weight_view view = {.format = formats[between(0, TW_COUNT(formats) - 1)],
                                     .rows = (int)between(1, one_in(2) ? 40 : MOST_ROWS),
                                     .columns = columns};
        projections[i] = (tw_linear_problem){
            .weights = view, .up = view, .tokens = tokens, .gated = count == 1 && one_in(2)};
    }
    return count;
}

static int owner_of(const tw_row_partition *partition, int matrix, int row) {
    for (int range = 0; range < partition->ranges; range++) {
        const tw_weight_rows own = tw_rows_in_range(partition, range, matrix);
        if (row >= own.first && row < own.first + own.count)
            return range;
    }
    return -1;
}

/* Some of the threads claim in a random order. Each row must be claimed once, and each thread must
 * take its own rows, then its node's, and only then the other node's. */
static void check_ranges(void) {
    tw_linear_problem projections[TW_MAX_PROJECTIONS];
    const int count = draw_projections(projections), working = (int)between(1, THREADS);
    tw_row_partition partition;
    tw_row_range ranges[THREADS];
    CHECK(tw_partition_rows(projections, count, THREADS, &partition));
    tw_reset_ranges(&partition, ranges);

    tw_range_cursor cursors[THREADS];
    for (int thread = 0; thread < THREADS; thread++)
        cursors[thread] = (tw_range_cursor){&partition, ranges, &two_nodes, thread};
    char claims[TW_MAX_PROJECTIONS][MOST_ROWS] = {{0}};
    int distances[THREADS] = {0};
    for (;;) {
        const int thread = (int)between(0, working - 1);
        tw_weight_rows rows, next;
        const int matrix = tw_claim_rows(&cursors[thread], &rows, &next);
        if (matrix < 0)
            break;
        const int owner = owner_of(&partition, matrix, rows.first);
        CHECK(owner >= 0 && owner == owner_of(&partition, matrix, rows.first + rows.count - 1));
        const int distance = (owner != thread) + (place_nodes[owner] != place_nodes[thread]);
        CHECK(distance >= distances[thread] && rows.count > 0 && rows.count <= TW_JOB_ROWS);
        CHECK(next.first >= 0 && next.count >= 0 &&
              next.first + next.count <= projections[matrix].weights.rows);
        distances[thread] = distance;
        for (int row = rows.first; row < rows.first + rows.count; row++)
            claims[matrix][row]++;
    }
    for (int matrix = 0; matrix < count; matrix++)
        for (int row = 0; row < MOST_ROWS; row++)
            CHECK(claims[matrix][row] == (row < projections[matrix].weights.rows));
}

/* The jobs are matrices of 7 rows, one row at a time. */
static int node_of_job(const void *team, int64_t job) {
    return tw_node_of_row(team, job % 7, 7);
}

/* Likewise for jobs that are claimed by node. */
static void check_node_jobs(void) {
    tw_node_jobs jobs = {&two_nodes, between(0, 100), node_of_job, &two_nodes};
    tw_reset_node_jobs(&jobs);
    _Atomic int64_t later_jobs = 0;
    tw_worker workers[THREADS];
    tw_job_cursor cursors[THREADS];
    for (int thread = 0; thread < THREADS; thread++) {
        workers[thread] = (tw_worker){thread, THREADS, .claims = &later_jobs};
        cursors[thread] = (tw_job_cursor){&jobs, &workers[thread]};
    }
    const int working = (int)between(1, THREADS);
    bool claimed[100] = {0}, has_stolen[THREADS] = {0};
    for (int64_t left = jobs.count; left > 0; left--) {
        const int thread = (int)between(0, working - 1);
        const int64_t job = tw_claim_near_job(&cursors[thread]);
        CHECK(job < jobs.count && !claimed[job]);
        const bool steals = node_of_job(&two_nodes, job) != place_nodes[thread];
        CHECK(steals || !has_stolen[thread]);
        has_stolen[thread] = steals;
        claimed[job] = true;
    }
    CHECK(tw_claim_near_job(&cursors[1]) == jobs.count + 1);
}

static _Thread_local bool has_just_led;
static _Atomic bool is_crowded;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's name
bool __wrap_tw_was_preempted(tw_preemption *own, int64_t now);

bool __wrap_tw_was_preempted(tw_preemption *own, int64_t now) {
    (void)own, (void)now;
    const bool was_preempted = has_just_led || is_crowded;
    has_just_led = false;
    return was_preempted;
}
// NOLINTEND(bugprone-reserved-identifier)

typedef struct relay {
    tw_team team;
    int64_t steps;
    int handovers, wanted_handovers;
    pthread_t leader;
    int runs[THREADS]; /* Of each part, in this stage. */
} relay;

static void count_run(void *shared, tw_worker *worker) {
    ((relay *)shared)->runs[worker->thread]++;
}

/* Whoever leads is disturbed until it has passed the lead on. */
static bool relay_step(void *job, int64_t number) {
    relay *r = job;
    CHECK(number == r->steps++);
    r->handovers += number > 0 && !pthread_equal(r->leader, pthread_self());
    r->leader = pthread_self();
    has_just_led = true;
    const int parts = 1 + (int)(number % THREADS);
    memset(r->runs, 0, sizeof r->runs);
    tw_parallel(&r->team, parts, count_run, r);
    for (int part = 0; part < THREADS; part++)
        CHECK(r->runs[part] == (part < parts));
    return number < 100 || r->handovers < r->wanted_handovers;
}

/* Returns how often the lead passed in the second of two regions. */
static int run_relay(tw_executor *executor, int handovers) {
    tw_team team;
    const tw_context_options options = {.threads = THREADS, .executor = executor};
    CHECK(tw_team_init(&team, &options) == TW_OK);
    relay r = {team, .wanted_handovers = handovers};
    CHECK((r.team.spinning = tw_spinning_team_create(&team, THREADS)));
    for (int region = 0; region < 2; region++) {
        r.steps = r.handovers = 0;
        tw_run_steps(r.team.spinning, &(tw_steps){relay_step, NULL, &r});
    }
    free(r.team.spinning);
    tw_team_free(&team);
    return r.handovers;
}

struct part {
    void (*work)(void *job, int32_t i);
    void *job;
    int32_t number;
};

static void *run_part(void *own) {
    const struct part *part = own;
    part->work(part->job, part->number);
    return NULL;
}

/* `data` receives the number of parts. */
static void execute_at_once(void *data, void (*work)(void *, int32_t), void *job, int32_t count) {
    struct part parts[THREADS];
    pthread_t threads[THREADS];
    *(int *)data = count;
    for (int i = 0; i < count; i++) {
        parts[i] = (struct part){work, job, i};
        CHECK(pthread_create(&threads[i], NULL, run_part, &parts[i]) == 0);
    }
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}

/* The last part starts when the others have finished, and a time slice later. */
static void execute_last_late(void *data, void (*work)(void *, int32_t), void *job, int32_t count) {
    execute_at_once(data, work, job, count - 1);
    nanosleep(&(struct timespec){0, 4000000}, NULL);
    work(job, count - 1);
}

static bool do_nothing(void *job, int64_t number) {
    (void)job, (void)number;
    return false;
}

/* A thread that misses every stage still delays the join, so it must be left out. */
static void check_late_thread(void) {
    tw_team team;
    const tw_context_options options = {
        .threads = THREADS, .executor = execute_last_late, .executor_data = &(int){0}};
    CHECK(tw_team_init(&team, &options) == TW_OK);
    tw_spinning_team *spinning = tw_spinning_team_create(&team, THREADS);
    CHECK(spinning);
    for (int region = 0; tw_choose_spinning_threads(spinning) == THREADS; region++) {
        CHECK(region < 100);
        tw_run_steps(spinning, &(tw_steps){do_nothing});
    }
    free(spinning);
    tw_team_free(&team);
}

/* Threads that keep being preempted are left out of the team, and later come back. Each replay must
 * give the same bits meanwhile. */
static void check_smaller_teams(void) {
    enum { SIZE = 512, OPS = 50 };
    static float values[SIZE][SIZE], x[SIZE], out[OPS][SIZE], expected[SIZE];
    for (int i = 0; i < SIZE * SIZE; i++)
        x[i % SIZE] = values[i / SIZE][i % SIZE] = (float)between(-100, 100) / 7;
    int parts = 0;
    tw_context *context;
    tw_program *program;
    tw_weights *weights;
    const tw_context_options options = {sizeof options, .threads = THREADS,
                                        .executor = execute_at_once, .executor_data = &parts};
    const tw_weights_options matrix = {
        sizeof matrix, tw_dense_tensor(values, TW_FLOAT32, 2, (int64_t[]){SIZE, SIZE})};
    CHECK(tw_context_create(&options, &context) == TW_OK);
    CHECK(tw_program_create(context, &program) == TW_OK);
    CHECK(tw_weights_create(context, &matrix, &weights) == TW_OK);
    tw_linear_args args = {sizeof args,
                           .x = tw_dense_tensor(x, TW_FLOAT32, 2, (int64_t[]){1, SIZE}),
                           .weights = weights};
    args.out = args.x;
    for (int op = 0; op <= OPS; op++) {
        args.out.data = op < OPS ? out[op] : expected;
        CHECK(tw_linear(op < OPS ? tw_program_recorder(program) : context, &args) == TW_OK);
    }
    for (is_crowded = true; is_crowded || parts < THREADS;
         is_crowded = is_crowded && parts == THREADS) {
        memset(out, 0, sizeof out);
        parts = 1; /* A team of one needs no executor. */
        CHECK(tw_program_run(program, NULL) == TW_OK);
        for (int op = 0; op < OPS; op++)
            CHECK(memcmp((char *)out[op], (char *)expected, sizeof expected) == 0);
    }
    tw_program_destroy(program);
    tw_weights_destroy(weights);
    tw_context_destroy(context);
}

static void execute_in_turn(void *data, void (*work)(void *, int32_t), void *job, int32_t count) {
    (void)data;
    for (int32_t i = 0; i < count; i++)
        work(job, (i + 1) % count);
}

/* Long sequences have partial results, whose size depends on the lengths. */
static void check_attention_allocates_nothing(void) {
    enum { N = 3, H = 6, KEYS = 40000, D = 4 };
    static float q[N][H][D], out[N][H][D], keys[KEYS][D];
    int32_t lengths[N] = {0};
    tw_attention_args args = {
        sizeof args, .q = tw_dense_tensor(q, TW_FLOAT32, 3, (int64_t[]){N, H, D}),
        .out = tw_dense_tensor(out, TW_FLOAT32, 3, (int64_t[]){N, H, D}),
        .cache = {tw_dense_tensor(keys, TW_FLOAT32, 4, (int64_t[]){N, KEYS, 1, D}),
                  .lengths = tw_dense_tensor(lengths, TW_INT32, 1, (int64_t[]){N})}};
    args.cache.k.strides[0] = 0;
    args.cache.v = args.cache.k;
    tw_context *context;
    tw_program *program;
    CHECK(tw_context_create(NULL, &context) == TW_OK);
    CHECK(tw_program_create(context, &program) == TW_OK);
    CHECK(tw_attention(tw_program_recorder(program), &args) == TW_OK);
    const long requests = allocator.requests;
    for (int run = 0; run < 12; run++) {
        for (int i = 0; i < N; i++)
            lengths[i] = (int32_t)between(0, KEYS >> between(0, 3));
        CHECK(tw_program_run(program, NULL) == TW_OK && allocator.requests == requests);
    }
    tw_program_destroy(program);
    tw_context_destroy(context);
}

/* A replay runs all of an op in the kernels' float mode, and a separate call runs its serial part
 * in the caller's. The threads share this softmax's one row, whose segments are merged serially. */
static void check_callers_rounding_mode(void) {
    enum { COLUMNS = 100000 };
    static float x[COLUMNS], replayed[COLUMNS], separate[COLUMNS];
    for (int i = 0; i < COLUMNS; i++)
        x[i] = (float)between(-100000, 100000) / 7000;
    tw_context *context;
    tw_program *program;
    const tw_context_options options = {sizeof options, .threads = THREADS,
                                        .executor = execute_in_turn};
    tw_softmax_args args = {sizeof args,
                            .x = tw_dense_tensor(x, TW_FLOAT32, 1, (int64_t[]){COLUMNS}),
                            .out = tw_dense_tensor(replayed, TW_FLOAT32, 1, (int64_t[]){COLUMNS})};
    CHECK(tw_context_create(&options, &context) == TW_OK);
    CHECK(tw_program_create(context, &program) == TW_OK);
    CHECK(tw_softmax(tw_program_recorder(program), &args) == TW_OK);
    args.out.data = separate;
    const int modes[] = {FE_UPWARD, FE_DOWNWARD, FE_TONEAREST};
    for (int i = 0; i < TW_COUNT(modes); i++) {
        fesetround(modes[i]);
        CHECK(tw_program_run(program, NULL) == TW_OK && tw_softmax(context, &args) == TW_OK);
        CHECK(memcmp((char *)replayed, (char *)separate, sizeof separate) == 0);
    }
    tw_program_destroy(program);
    tw_context_destroy(context);
}

static void check_backoff(void) {
    tw_preemption own = {0};
    int64_t now = tw_microseconds(), first = 0, last = 0;
    for (int retry = 0; retry < 20; retry++, now = own.back_at + 4000) {
        tw_back_off(&own, THREADS, now);
        CHECK(own.back_at - now >= last);
        last = own.back_at - now;
        first = retry ? first : last;
    }
    CHECK(last > 50 * first && last < 1000000);
    own.worked = 1000000;
    tw_back_off(&own, THREADS, now);
    CHECK(own.back_at - now == first);
}

int main(void) {
    for (uint64_t draw = 0; draw < 500; draw++) {
        seed_random(1, draw);
        check_ranges();
        check_node_jobs();
    }
    check_attention_allocates_nothing();
    check_callers_rounding_mode();
    check_backoff();
    check_smaller_teams();
    check_late_thread();
    CHECK(run_relay(execute_in_turn, 0) == 0);
    CHECK(!TW_HAVE_OPENMP || run_relay(NULL, 3) >= 3);
    return EXIT_SUCCESS;
}
