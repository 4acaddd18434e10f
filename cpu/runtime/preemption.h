/* Tells a thread that it shares its core, and for how long to leave the work to the others.
 *
 * A thread that is preempted inside a job holds up its whole team for a time slice, which is as
 * long as hundreds of stages. So does one that is off its core when OpenMP forks or joins. The team
 * is faster without it. So it sleeps, with exponential backoff, and only its retries cost a time
 * slice each. All times are in microseconds. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct tw_usage_sample {
    pthread_t thread;
    int64_t taken_at, cpu_time, preemptions, sleeps;
} tw_usage_sample;

/* One thread's record, which starts as all zeros. */
typedef struct tw_preemption {
    tw_usage_sample latest;
    int64_t backoff, back_at; /* The latest sleep's length, and its end. */
    int64_t worked;           /* The CPU time since. */
} tw_preemption;

/* Forgets what has happened to the calling thread so far. */
void tw_watch_preemption(tw_preemption *own, int64_t now);

/* Whether the calling thread has lost its core for a good part of a time slice since its last call,
 * which may have been in an earlier region. It is cheap, since it asks the system only a few times
 * in a time slice. */
bool tw_was_preempted(tw_preemption *own, int64_t now);

/* Sets `back_at`, for a member of a team of `threads`. */
void tw_back_off(tw_preemption *own, int threads, int64_t now);
