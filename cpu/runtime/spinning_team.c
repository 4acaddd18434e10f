/* A stage has a part for each thread. The leader publishes it on one cache line, which the others
 * poll. Each thread claims its own part on a line of its own, and marks it done there, and the
 * leader polls those lines. So the start and the end each take about two cache-line transfers, and
 * no line is contended.
 *
 * A stage ends when its parts are done, whoever ran them. A thread that has finished its own takes
 * any that is still unclaimed, so one that is descheduled between stages stalls nobody. One that is
 * descheduled inside a part stalls everybody, and so steps out: it sleeps for a while, and leaves
 * its parts to the others (preemption.h). The last thread at work never steps out.
 *
 * A part may wait for another that is running, but never for one to start, since one thread may run
 * them all in turn. */
#include "cpu/runtime/spinning_team.h"

#include <stdlib.h>
#include <string.h>

#include "common/integers.h"
#include "cpu/runtime/clock.h"
#include "cpu/runtime/preemption.h"
#include "cpu/runtime/wait.h"

/* Intel's L2 prefetcher fetches cache lines in aligned pairs. */
enum { LINE_PAIR = 128 };

/* A stage is its number, which never repeats, above its count of parts. They share a word so that a
 * late thread cannot pair one stage's number with another's count. */
enum { PART_BITS = 11, PART_MASK = (1 << PART_BITS) - 1 };
_Static_assert(TW_MAX_THREADS <= PART_MASK, "A stage's word has room for its parts.");

/* A cgroup's quota stops all threads at once, and stepping out would not help. So at most one
 * thread steps out in this many microseconds. */
enum { STEP_OUT_INTERVAL = 2000 };

enum { LONG_SLEEP = 8000, LATE_START = 1500 }; /* In microseconds. */

typedef struct thread_state {
    /* For the part with this thread's number: twice the latest stage that it was claimed in, plus 1
     * once it is done. */
    _Alignas(LINE_PAIR) _Atomic uint64_t progress;
    _Alignas(LINE_PAIR) tw_preemption preemption; /* It lasts from one region to the next. */
} thread_state;

struct tw_spinning_team {
    const tw_team *team;
    int most_threads;
    int threads; /* In this region. */
    const tw_steps *steps;

    /* The line that idle threads poll. */
    _Alignas(LINE_PAIR) _Atomic uint64_t stage;
    tw_task *task;
    void *shared;
    _Atomic int64_t advances; /* The calls of tw_advance_prefetch before this stage. */
    _Atomic bool needs_leader;
    _Atomic int32_t finished; /* Threads that have stepped out sleep on it. */

    _Alignas(LINE_PAIR) _Atomic int present; /* Threads that have started and not stepped out. */
    _Atomic int64_t last_step_out, first_start;

    _Alignas(LINE_PAIR) _Atomic int64_t claims; /* For tw_claim_job. */

    /* Only the leader uses these. */
    _Alignas(LINE_PAIR) int leader;
    int64_t next_step, next_advances;

    /* Which of `states` has each thread's `preemption`. It is the thread's own number, until
     * tw_choose_spinning_threads renumbers the threads to leave some out. */
    _Alignas(LINE_PAIR) int records[TW_MAX_THREADS];
    int places[TW_MAX_THREADS]; /* The CPUs of a pinned team that has left some threads out. */
    thread_state states[];
};

tw_spinning_team *tw_spinning_team_create(const tw_team *team, int threads) {
    const size_t bytes = sizeof(tw_spinning_team) + (size_t)threads * sizeof(thread_state);
    tw_spinning_team *s = aligned_alloc(LINE_PAIR, bytes);
    if (s) {
        memset(s, 0, bytes);
        s->team = team;
        s->most_threads = s->threads = threads;
        for (int thread = 0; thread < threads; thread++)
            s->records[thread] = thread;
    }
    return s;
}

static tw_preemption *record_of(tw_spinning_team *s, int thread) {
    return &s->states[s->records[thread]].preemption;
}

static int parts_in(uint64_t stage) {
    return (int)(stage & PART_MASK);
}

/* The `progress` of a part that is running in this stage. */
static uint64_t claimed_in(uint64_t stage) {
    return 2 * (stage >> PART_BITS);
}

/* Runs a part unless it has been claimed. A claim keeps the stage from ending, so its task cannot
 * change meanwhile. */
static void try_part(tw_spinning_team *s, uint64_t stage, int part) {
    _Atomic uint64_t *progress = &s->states[part].progress;
    uint64_t before = atomic_load_explicit(progress, memory_order_relaxed);
    if (before >= claimed_in(stage) ||
        !atomic_compare_exchange_strong(progress, &before, claimed_in(stage)))
        return;
    s->task(s->shared, &(tw_worker){part, parts_in(stage), .claims = &s->claims});
    atomic_store_explicit(progress, claimed_in(stage) + 1, memory_order_release);
}

/* Runs the thread's own part, and with `helps` any other that is unclaimed by then. */
static void take_parts(tw_spinning_team *s, uint64_t stage, int thread, bool helps) {
    const int parts = parts_in(stage);
    if (thread < parts)
        try_part(s, stage, thread);
    for (int i = 1; helps && i <= parts; i++)
        try_part(s, stage, (thread + i) % parts);
}

static void prefetch_or_wait(const tw_spinning_team *s, int thread, int *waits) {
    const tw_steps *steps = s->steps;
    const int64_t advances = atomic_load_explicit(&s->advances, memory_order_relaxed);
    if (!steps->prefetch || !steps->prefetch(steps->job, thread, advances))
        tw_wait(waits);
}

static void run_stage(tw_spinning_team *s, int parts, tw_task *task, void *shared) {
    const uint64_t last = atomic_load_explicit(&s->stage, memory_order_relaxed);
    const uint64_t stage = (last | PART_MASK) + 1 + (uint64_t)parts;
    atomic_store_explicit(&s->claims, 0, memory_order_relaxed);
    s->task = task;
    s->shared = shared;
    atomic_store_explicit(&s->advances, s->next_advances, memory_order_relaxed);
    atomic_store_explicit(&s->stage, stage, memory_order_release);
    take_parts(s, stage, s->leader, true);
    for (int part = 0, waits = 0; part < parts;) {
        if (atomic_load_explicit(&s->states[part].progress, memory_order_acquire) >
            claimed_in(stage))
            part++;
        else
            prefetch_or_wait(s, s->leader, &waits);
    }
}

static void back_off(tw_spinning_team *s, tw_preemption *own, int64_t now) {
    int64_t last = s->last_step_out;
    if (s->threads > 1 && now >= own->back_at && now - last >= STEP_OUT_INTERVAL &&
        atomic_compare_exchange_strong(&s->last_step_out, &last, now))
        tw_back_off(own, s->threads, now);
}

/* Takes the thread out of `present` if it has been preempted or is due to sleep, unless it is the
 * last. */
static bool steps_out(tw_spinning_team *s, int thread) {
    tw_preemption *own = record_of(s, thread);
    const int64_t now = tw_microseconds();
    if (tw_was_preempted(own, now) && s->present > 1)
        back_off(s, own, now);
    int present = now < own->back_at ? s->present : 0;
    return present > 1 && atomic_compare_exchange_strong(&s->present, &present, present - 1);
}

/* Runs steps until they are finished, or until this thread steps out and leaves the lead. */
static void lead(tw_spinning_team *s, int thread) {
    s->leader = thread;
    while (s->steps->step(s->steps->job, s->next_step++)) {
        if (s->threads > 1 && steps_out(s, thread)) {
            s->needs_leader = true;
            return;
        }
    }
    s->finished = true;
    if (s->present < s->threads)
        tw_wake_all(&s->finished);
}

/* Works until the steps are finished, or until this thread steps out. */
static void take_part(tw_spinning_team *s, int thread) {
    uint64_t seen = 0;
    for (int waits = 0; !s->finished;) {
        const uint64_t stage = atomic_load_explicit(&s->stage, memory_order_acquire);
        if (stage != seen) {
            take_parts(s, seen = stage, thread, s->present < s->threads);
            waits = 0;
            if (steps_out(s, thread))
                return;
        } else if (s->needs_leader && atomic_exchange(&s->needs_leader, false)) {
            lead(s, thread);
            return;
        } else {
            prefetch_or_wait(s, thread, &waits);
        }
    }
}

/* A thread that is due to sleep still works if it finds nobody else at work. Otherwise the others
 * might never start, as on a serial executor. A thread that shares its core may miss every stage
 * and still delay the region's fork and join, so it also checks for preemption at both ends. */
static void run_thread(void *shared, tw_worker *worker) {
    tw_spinning_team *s = shared;
    const int thread = worker->thread;
    if (thread >= s->threads)
        return;
    tw_preemption *own = record_of(s, thread);
    int64_t now = tw_microseconds(), first_start = s->first_start;
    const bool is_first =
        !first_start && atomic_compare_exchange_strong(&s->first_start, &first_start, now);
    if (tw_was_preempted(own, now) || (!is_first && now - first_start >= LATE_START))
        back_off(s, own, now);
    for (; !s->finished; now = tw_microseconds()) {
        if (now < own->back_at && s->present > 0) {
            tw_sleep_while_zero(&s->finished, own->back_at - now);
            tw_watch_preemption(own, tw_microseconds());
        } else {
            s->present++;
            take_part(s, thread);
        }
    }
    if (tw_was_preempted(own, now))
        back_off(s, own, now);
}

/* A sleeper must wake for the region's join, and may wait a time slice for its core. So threads
 * that will sleep for long are left out. Only the last threads can be, so each sleeper swaps
 * records with one of those. Pinned threads swap cores too, and the scheduler moves unpinned ones
 * to free cores. A team on several NUMA nodes stays whole, so that its threads keep their rows. */
int tw_choose_spinning_threads(tw_spinning_team *s) {
    const int64_t soon = tw_microseconds() + LONG_SLEEP;
    s->threads = s->most_threads;
    if (tw_node_of_thread(s->team, 0) >= 0)
        return s->threads;
    for (int thread = 0; s->team->pinned && thread < s->threads; thread++)
        s->records[thread] = thread;
    for (int thread = s->threads - 1; thread >= 0 && s->threads > 1; thread--) {
        if (record_of(s, thread)->back_at > soon) {
            const int record = s->records[thread];
            s->records[thread] = s->records[--s->threads];
            s->records[s->threads] = record;
        }
    }
    return s->threads;
}

static tw_team team_of_region(tw_spinning_team *s) {
    tw_team team = *s->team;
    if (s->threads == s->most_threads)
        return team;
    team.threads = s->threads;
    if (team.pinned) {
        for (int thread = 0; thread < s->threads; thread++)
            s->places[thread] = team.topology.places[s->records[thread] % team.topology.cpus];
        team.topology.places = s->places;
        team.topology.cpus = s->threads;
    }
    return team;
}

void tw_run_steps(tw_spinning_team *s, const tw_steps *steps) {
    s->steps = steps;
    s->next_step = s->next_advances = 0;
    atomic_store_explicit(&s->advances, 0, memory_order_relaxed);
    atomic_store_explicit(&s->present, 0, memory_order_relaxed);
    atomic_store_explicit(&s->first_start, 0, memory_order_relaxed);
    atomic_store_explicit(&s->finished, false, memory_order_relaxed);
    atomic_store_explicit(&s->needs_leader, true, memory_order_relaxed);
    const tw_team team = team_of_region(s);
    tw_parallel(&team, s->threads, run_thread, s);
}

void tw_advance_prefetch(const tw_team *team) {
    if (team->spinning)
        team->spinning->next_advances++;
}

/* Set on the thread that runs tw_lead_spinning_team's function, which keeps the lead throughout. */
static _Thread_local tw_spinning_team *led_team;

typedef struct single_step {
    tw_spinning_team *spinning;
    void (*lead)(void *job);
    void *job;
} single_step;

static bool lead_through_api(void *own, int64_t number) {
    (void)number;
    const single_step *step = own;
    led_team = step->spinning;
    step->lead(step->job);
    led_team = NULL;
    return false;
}

/* One CPU is left to the thread that drives the GPU. An executor's threads are not held, since this
 * may last for any time. */
void tw_lead_spinning_team(const tw_team *team, void (*lead_team)(void *job), void *job) {
    const int threads = (int)tw_max(tw_min(team->threads, team->topology.cpus - 1), 1);
    single_step step = {team->executor ? NULL : tw_spinning_team_create(team, threads), lead_team,
                        job};
    if (step.spinning)
        tw_run_steps(step.spinning, &(tw_steps){lead_through_api, NULL, &step});
    else
        lead_team(job);
    free(step.spinning);
}

static tw_spinning_team *spinning_team_of(const tw_team *team) {
    if (team->spinning)
        return team->spinning;
    return led_team && led_team->team == team ? led_team : NULL;
}

int tw_parallel_threads(const tw_team *team) {
    const tw_spinning_team *s = spinning_team_of(team);
    return s ? s->threads : team->threads;
}

bool tw_spinning_parallel(const tw_team *team, int64_t jobs, tw_task *task, void *shared) {
    tw_spinning_team *s = spinning_team_of(team);
    if (!s)
        return false;
    const int parts = (int)tw_min(jobs, s->threads);
    if (parts > 1) {
        run_stage(s, parts, task, shared);
    } else {
        _Atomic int64_t claims = 0;
        task(shared, &(tw_worker){0, 1, .claims = &claims});
    }
    return true;
}
