/* Tests the CPU runtime. The first six commands print what the library finds on a simulated
 * machine.
 *
 *     system quota ROOT        the default threads on 64 cores, given ROOT/proc and ROOT/sys
 *     system places CPU...     cores, NUMA nodes and the order of places, for HWLOC_SYNTHETIC
 *     system near BUS_ID       the node mask and places of a context near that GPU
 *     system bind MASK MIB     what binding some memory to those nodes asks of hwloc
 *     system place [un]pinned  what placing a program's weights asks of it
 *     system refuse-amx        the ISA and its reason when the kernel refuses the tiles
 *     system work-stealing     fails unless an idle thread is given work, and then leaves
 *     system float-mode        fails unless workers flush denormals and the caller's mode survives
 *     system executor          fails unless an executor's parts claim each job once, on its thread
 *     system small-stacks      fails unless an executor's small threads get the stack of a kernel
 *     system release           fails unless scratch that a release finds borrowed is freed later
 *     system listener          fails unless each ring is answered once, and no thread is left over
 *     system onednn            fails unless oneDNN keeps to OpenMP and leaves its settings alone
 */
#include <errno.h>
#include <fenv.h>
#include <float.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/stack.h"
#include "config.h"
#include "cpu/backend.h"
#include "cpu/runtime/work_stealing.h"
#include "tests/c/check.h"

static void print_default_threads(const char *root) {
    tw_team team = {.topology = {.cpus = 128, .cores = 64}};
    tw_choose_thread_count(&team, root);
    printf("%d", team.threads);
}

static tw_steal_slot slots[3];
static int stolen;

static void *steal(void *received) {
    while (tw_await_work(slots, TW_COUNT(slots), &slots[2]))
        *(int *)received += stolen;
    return NULL;
}

/* The thief goes to the larger offer, and leaves once both are withdrawn. */
static void test_work_stealing(void) {
    int received = 0;
    pthread_t thread;
    CHECK(!tw_offer_work(&slots[0], 5) && !tw_offer_work(&slots[1], 9));
    CHECK(pthread_create(&thread, NULL, steal, &received) == 0);
    tw_steal_slot *thief;
    while (!(thief = tw_offer_work(&slots[1], 9)))
        CHECK(!slots[0].thief);
    CHECK(thief == &slots[2]);
    stolen = 7;
    tw_deliver_work(thief, 0);
    CHECK(!tw_offer_work(&slots[0], 0) && !tw_offer_work(&slots[1], 0));
    CHECK(pthread_join(thread, NULL) == 0 && received == 7);
}

static void print_places(char **cpus) {
    tw_cpu_mask allowed = {0};
    for (; *cpus; cpus++)
        CPU_SET_S(strtol(*cpus, NULL, 10), sizeof allowed, allowed.sets);
    tw_topology topology;
    CHECK(tw_topology_read(&allowed, (tw_node_choice){0}, &topology) == TW_OK);
    printf("%d %d", topology.cores, topology.numa_nodes);
    for (int i = 0; i < topology.cpus; i++)
        printf(" %d", topology.places[i]);
    tw_topology_free(&topology);
}

static const char *own_name(const void *self) {
    return self;
}

static void print_nodes_near(char *bus_id) {
    const tw_context gpu = {&(tw_backend){.bus_id = own_name}, bus_id, {TW_DEVICE_CUDA}};
    tw_team team;
    if (tw_team_init(&team, &(tw_context_options){.near = &gpu}) != TW_OK)
        printf("%s", tw_last_error());
    else
        printf("%d %d", (int)team.topology.node_mask, team.topology.places[0]);
    tw_team_free(&team);
}

#if TW_HAVE_HWLOC
#include <hwloc.h>

/* Stands in for hwloc's, which does nothing on a machine that is simulated. */
int hwloc_set_area_membind(hwloc_topology_t topology, const void *addr, size_t len,
                           hwloc_const_bitmap_t set, hwloc_membind_policy_t policy, int flags) {
    CHECK(topology && flags & HWLOC_MEMBIND_MIGRATE);
    printf("%zu+%zu:%lu%s ", (size_t)addr >> 20, len >> 20, hwloc_bitmap_to_ulong(set),
           policy == HWLOC_MEMBIND_INTERLEAVE ? "i" : "");
    return 0;
}
#endif

static void print_bindings(const char *mask, const char *mebibytes) {
    tw_context *context;
    const tw_context_options options = {sizeof options, .node_mask = strtoul(mask, NULL, 10)};
    CHECK(tw_context_create(&options, &context) == TW_OK);
    CHECK(tw_bind_memory(context, (void *)(1 << 20), strtoul(mebibytes, NULL, 10) << 20) == TW_OK);
    tw_context_destroy(context);
}

/* Places a linear's 8 MiB of weights, a GLU's 2 x 4 MiB and two experts' 3 x 4 MiB. Nothing reads
 * the made-up addresses. */
static void print_placements(bool pinned) {
    const struct {
        uintptr_t mebibyte;
        int32_t rank;
        int64_t shape[3];
    } matrices[] = {{8, 2, {4096, 1024}},
                    {16, 2, {4096, 1024}},
                    {32, 3, {2, 1024, 1024}},
                    {36, 3, {2, 1024, 1024}},
                    {40, 3, {2, 1024, 1024}}};
    tw_context *context;
    tw_program *program;
    tw_weights *w[TW_COUNT(matrices)];
    const tw_context_options options = {sizeof options, .threads = 2, .pin_threads = pinned};
    CHECK(tw_context_create(&options, &context) == TW_OK);
    CHECK(tw_program_create(context, &program) == TW_OK);
    for (int i = 0; i < TW_COUNT(matrices); i++) {
        const tw_tensor data = tw_dense_tensor((void *)(matrices[i].mebibyte << 20), TW_BFLOAT16,
                                               matrices[i].rank, matrices[i].shape);
        CHECK(tw_weights_create(context, &(tw_weights_options){sizeof(tw_weights_options), data},
                                &w[i]) == TW_OK);
    }
    static float x[1024], out[4096], share;
    static int32_t expert;
#define ROW(data, dtype, columns) tw_dense_tensor(data, dtype, 2, (int64_t[]){1, columns})
    const tw_linear_args linear = {sizeof linear, .x = ROW(x, TW_FLOAT32, 1024),
                                   .out = ROW(out, TW_FLOAT32, 4096), .weights = w[0]};
    const tw_glu_args glu = {sizeof glu, .x = linear.x, .out = ROW(out, TW_FLOAT32, 2048),
                             .gate = w[1]};
    const tw_moe_args moe = {sizeof moe,
                             .x = linear.x,
                             .ids = ROW(&expert, TW_INT32, 1),
                             .weights = ROW(&share, TW_FLOAT32, 1),
                             .out = linear.x,
                             .experts = {w[2], w[3], w[4]}};
    tw_context *recorder = tw_program_recorder(program);
    CHECK(tw_linear(recorder, &linear) == TW_OK && tw_glu(recorder, &glu) == TW_OK &&
          tw_moe(recorder, &moe) == TW_OK);
    if (tw_program_place_weights(program) != TW_OK)
        puts(tw_last_error());
    tw_program_destroy(program);
    for (int i = 0; i < TW_COUNT(matrices); i++)
        tw_weights_destroy(w[i]);
    tw_context_destroy(context);
}

static void print_isa_without_permission(void) {
#ifdef SYS_arch_prctl
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_arch_prctl, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    const struct sock_fprog program = {TW_COUNT(filter), filter};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
#endif
    tw_isa_choice choice;
    CHECK(tw_choose_isa("amx", &choice) == TW_UNSUPPORTED);
    CHECK(tw_choose_isa(NULL, &choice) == TW_OK);
    printf("%s: %s", choice.isa->name, choice.reason);
}

static bool flushes_denormals(void) {
    volatile float smallest = FLT_MIN;
    return smallest / 2 == 0;
}

static bool rounds_upward(void) {
    volatile float tiny = 1e-20f;
    return 1 + tiny > 1;
}

static void check_kernel_mode(void *runs, tw_worker *worker) {
    (void)worker;
    CHECK(flushes_denormals() && !rounds_upward());
    ++*(_Atomic int *)runs;
}

static void test_float_mode(void) {
    tw_team team;
    _Atomic int runs = 0;
    CHECK(tw_team_init(&team, &(tw_context_options){0}) == TW_OK);
    fesetround(FE_UPWARD);
    tw_parallel(&team, 2, check_kernel_mode, &runs);
    CHECK(runs == team.threads && rounds_upward() && !flushes_denormals());
    tw_team_free(&team);
}

enum { JOBS = 9 };

static void run_backwards(void *data, void (*work)(void *job, int32_t i), void *job,
                          int32_t count) {
    (void)data;
    while (count > 0)
        work(job, --count);
}

static void count_claims(void *claims, tw_worker *worker) {
    for (int64_t job; (job = tw_claim_job(worker)) < JOBS;)
        ((int *)claims)[job]++;
}

static nlink_t count_threads(void) {
    struct stat tasks; /* A link for each thread, and two more. */
    CHECK(stat("/proc/self/task", &tasks) == 0);
    return tasks.st_nlink - 2;
}

static void test_executor(void) {
    const nlink_t threads_before = count_threads(); /* An emulator has some of its own. */
    for (int threads = 1; threads < 2 * JOBS; threads++) {
        tw_team team;
        int claims[JOBS] = {0};
        const tw_context_options options = {.threads = threads, .executor = run_backwards};
        CHECK(tw_team_init(&team, &options) == TW_OK);
        tw_parallel(&team, JOBS, count_claims, claims);
        for (int job = 0; job < JOBS; job++)
            CHECK(claims[job] == 1);
        tw_team_free(&team);
    }
    CHECK(count_threads() == threads_before);
}

enum { SMALL_THREADS = 4 };

typedef struct part {
    void (*work)(void *job, int32_t i);
    void *job;
    int32_t number;
    pthread_barrier_t *start;
} part;

static void *run_part(void *own) {
    const part *p = own;
    pthread_barrier_wait(p->start);
    p->work(p->job, p->number);
    return NULL;
}

/* The program's thread-local variables take up to 9 KiB of each stack. */
static void run_on_small_threads(void *without_memory, void (*work)(void *job, int32_t i),
                                 void *job, int32_t count) {
    pthread_t threads[SMALL_THREADS];
    part parts[SMALL_THREADS];
    pthread_attr_t attributes;
    pthread_barrier_t start;
    pthread_barrier_init(&start, NULL, (unsigned)count + 1);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, (size_t)tw_max(64 << 10, PTHREAD_STACK_MIN));
    for (int i = 0; i < count; i++) {
        parts[i] = (part){work, job, i, &start};
        CHECK(pthread_create(&threads[i], &attributes, run_part, &parts[i]) == 0);
    }
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_AS, &limit) == 0);
    CHECK(!without_memory || setrlimit(RLIMIT_AS, &(struct rlimit){0, limit.rlim_max}) == 0);
    pthread_barrier_wait(&start);
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    CHECK(setrlimit(RLIMIT_AS, &limit) == 0);
}

static void fill_stack(void *runs, tw_worker *worker) {
    volatile char frame[TW_KERNEL_STACK - 4096];
    for (int i = (int)sizeof frame - 1; i >= 0; i--)
        frame[i] = (char)worker->thread;
    sched_yield();
    for (int i = 0; i < (int)sizeof frame; i++)
        CHECK(frame[i] == worker->thread);
    ++*(_Atomic int *)runs;
}

static void test_small_stacks(void) {
    for (int without_memory = 0; without_memory < 2; without_memory++) {
        tw_team team;
        _Atomic int runs = 0;
        const tw_context_options options = {.threads = SMALL_THREADS,
                                            .executor = run_on_small_threads,
                                            .executor_data = without_memory ? &team : NULL};
        CHECK(tw_team_init(&team, &options) == TW_OK);
        tw_parallel(&team, SMALL_THREADS, fill_stack, &runs);
        CHECK(runs == SMALL_THREADS);
        tw_team_free(&team);
    }
}

static void test_release(void) {
    static tw_scratch_pool pool;
    tw_scratch *idle, *busy;
    CHECK(tw_scratch_borrow(&pool, 64, &idle) == TW_OK);
    CHECK(tw_scratch_borrow(&pool, 128, &busy) == TW_OK);
    tw_scratch_return(&pool, idle);
    tw_scratch_release(&pool);
    CHECK(pool.bytes == 128);
    tw_scratch_return(&pool, busy);
    CHECK(pool.bytes == 0 && tw_scratch_borrow(&pool, 64, &idle) == TW_OK);
    tw_scratch_return(&pool, idle);
    CHECK(pool.bytes == 64);
}

typedef struct caller {
    tw_listener *listener;
    int32_t rung;
    int claims[JOBS];
} caller;

static void answer(void *own) {
    caller *c = own;
    tw_parallel(c->listener->team, JOBS, count_claims, c->claims);
    tw_parallel(c->listener->team, 1, count_claims, c->claims);
}

/* Keeps registering, ringing and removing a doorbell while other threads do the same. */
static void *keep_ringing(void *listener) {
    caller c = {listener};
    tw_doorbell doorbell = {&c.rung, answer, &c};
    for (int visit = 0, rings = 0; visit < 20; visit++) {
        CHECK(tw_listen(listener, &doorbell) == TW_OK);
        for (int i = 0; i < 10; i++) {
            if (visit == 19 && i == 5)
                usleep(50000); /* The spinning team is dismissed meanwhile. */
            __atomic_store_n(&c.rung, 1, __ATOMIC_RELEASE);
            while (__atomic_load_n(&c.rung, __ATOMIC_ACQUIRE))
                sched_yield();
            rings++;
            for (int job = 0; job < JOBS; job++)
                CHECK(c.claims[job] == 2 * rings);
        }
        tw_stop_listening(listener, &doorbell);
    }
    return NULL;
}

static void test_listener(void) {
    const nlink_t threads_before = count_threads();
    const tw_context_options hosts[] = {{.threads = 1},
                                        {.threads = TW_HAVE_OPENMP ? 4 : 1},
                                        {.threads = 3, .executor = run_backwards}};
    for (int host = 0; host < 3; host++) {
        tw_team team;
        CHECK(tw_team_init(&team, &hosts[host]) == TW_OK);
        team.topology.cpus = 4; /* So one of four threads does not spin. */
        tw_listener listener = {&team, PTHREAD_MUTEX_INITIALIZER};
        pthread_t callers[3];
        for (int i = 0; i < 3; i++)
            CHECK(pthread_create(&callers[i], NULL, keep_ringing, &listener) == 0);
        for (int i = 0; i < 3; i++)
            pthread_join(callers[i], NULL);
        tw_stop_listening(&listener, &(tw_doorbell){0});
        tw_team_free(&team);
    }
#ifdef __clang__
    const nlink_t kept = 3; /* libomp keeps its workers for any later team. */
#else
    const nlink_t kept = 0;
#endif
    while (count_threads() > threads_before + kept) /* /proc shows them for a moment longer. */
        sched_yield();
}

#if TW_HAVE_ONEDNN
#include <omp.h>

#include "cpu/onednn.h"
#include "cpu/runtime/tile_state.h"

static tw_status multiply_in_onednn(tw_executor *executor) {
    enum { N = 64 };
    static float x[N][N], out[N][N];
    const tw_linear_problem problem = {
        .x = {(char *)x, sizeof *x, sizeof **x, TW_FLOAT32},
        .out = {(char *)out, sizeof *out, sizeof **out, TW_FLOAT32},
        .weights = {{(char *)x, 0, sizeof *x, sizeof **x},
                    .format = TW_FORMAT_FP32,
                    .rows = N,
                    .columns = N},
        .tokens = N,
        .kernel = TW_KERNEL_LIBRARY,
    };
    void *cpu;
    CHECK(tw_cpu_backend.create(&(tw_context_options){.threads = 2, .executor = executor}, &cpu) ==
          TW_OK);
    const tw_status status = tw_onednn_linear(cpu, &problem);
    tw_cpu_backend.destroy(cpu);
    return status;
}

/* Loads a tile configuration on both OpenMP threads, as oneDNN's kernels do. */
static void configure_tiles(void *config, tw_worker *worker) {
    (void)worker;
#pragma omp parallel num_threads(2)
    tw_restore_tile_config(config);
}

static void check_tiles_of_lent_threads(void) {
    tile_config hosts = {.palette = 1, .row_bytes = {32}, .rows = {8}};
    tile_config borrowers = {.palette = 1, .row_bytes = {64}, .rows = {16}};
    void *cpu;
    CHECK(tw_cpu_backend.create(&(tw_context_options){.threads = 2}, &cpu) == TW_OK);
    const tw_team *team = &((tw_cpu *)cpu)->team;
    if (team->uses_tiles) {
        configure_tiles(&hosts, NULL);
        CHECK(tw_team_lend(team, configure_tiles, &borrowers) == NULL);
#pragma omp parallel num_threads(2)
        {
            tile_config found;
            tw_save_tile_config(&found);
            CHECK(memcmp(&found, &hosts, sizeof found) == 0);
        }
    }
    tw_cpu_backend.destroy(cpu);
}

static void test_onednn(void) {
    CHECK(multiply_in_onednn(run_backwards) == TW_UNSUPPORTED &&
          strstr(tw_last_error(), "executor"));
    omp_set_num_threads(5);
    omp_set_dynamic(true);
    fesetround(FE_UPWARD);
    CHECK(multiply_in_onednn(NULL) == TW_OK);
    CHECK(omp_get_max_threads() == 5 && omp_get_dynamic());
    omp_set_dynamic(false);
#pragma omp parallel num_threads(2)
    CHECK(rounds_upward() && !flushes_denormals() && multiply_in_onednn(NULL) == TW_UNSUPPORTED);
    check_tiles_of_lent_threads();
}
#endif

int main(int argc, char **argv) {
    const char *command = argc > 1 ? argv[1] : "";
    if (strcmp(command, "quota") == 0 && argc == 3)
        print_default_threads(argv[2]);
    else if (strcmp(command, "places") == 0)
        print_places(argv + 2);
    else if (strcmp(command, "near") == 0 && argc == 3)
        print_nodes_near(argv[2]);
    else if (strcmp(command, "bind") == 0 && argc == 4)
        print_bindings(argv[2], argv[3]);
    else if (strcmp(command, "place") == 0 && argc == 3)
        print_placements(strcmp(argv[2], "pinned") == 0);
    else if (strcmp(command, "refuse-amx") == 0)
        print_isa_without_permission();
    else if (strcmp(command, "work-stealing") == 0)
        test_work_stealing();
    else if (strcmp(command, "float-mode") == 0)
        test_float_mode();
    else if (strcmp(command, "executor") == 0)
        test_executor();
    else if (strcmp(command, "small-stacks") == 0)
        test_small_stacks();
    else if (strcmp(command, "release") == 0)
        test_release();
    else if (strcmp(command, "listener") == 0)
        test_listener();
#if TW_HAVE_ONEDNN
    else if (strcmp(command, "onednn") == 0)
        test_onednn();
#endif
    else
        return EXIT_FAILURE;
    return EXIT_SUCCESS;
}
