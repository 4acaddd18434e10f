#include "cpu/runtime/preemption.h"

#include <sys/resource.h>
#include <time.h>

#include "common/integers.h"

enum {
    LEAST_LOSS = 700, /* The shortest time slice. Interrupts and kernel threads take less. */
    FIRST_BACKOFF = 1000,
    /* The later ones are for each thread of the team. The larger a team is, the less it misses one
     * thread, and the more it loses in a retry. */
    SECOND_BACKOFF = 16000,
    LAST_BACKOFF = 128000,
    LONGEST_BACKOFF = 4000000,
    BACKOFF_GROWTH = 4,
    QUIET_TIME = 30000, /* After this much CPU time at work, the backoff starts anew. */
};

void tw_watch_preemption(tw_preemption *own, int64_t now) {
    struct timespec cpu = {0};
    struct rusage usage = {0};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &cpu);
    getrusage(RUSAGE_THREAD, &usage);
    own->latest = (tw_usage_sample){pthread_self(), now, cpu.tv_sec * 1000000 + cpu.tv_nsec / 1000,
                                    usage.ru_nivcsw, usage.ru_nvcsw};
}

/* Time that is lost without an involuntary context switch went to a hypervisor, and sleeping would
 * not win it back. If the thread has slept, there is no telling how much was lost. The record may
 * have been another thread's in the last region. */
bool tw_was_preempted(tw_preemption *own, int64_t now) {
    const tw_usage_sample before = own->latest, *after = &own->latest;
    if (now - before.taken_at < LEAST_LOSS)
        return false;
    tw_watch_preemption(own, now);
    const int64_t worked = after->cpu_time - before.cpu_time, lost = now - before.taken_at - worked;
    if (!before.taken_at || !pthread_equal(before.thread, after->thread) || worked < 0)
        return false;
    own->worked += worked;
    return lost >= LEAST_LOSS && after->preemptions != before.preemptions &&
           after->sleeps == before.sleeps;
}

void tw_back_off(tw_preemption *own, int threads, int64_t now) {
    const int64_t grown = tw_max(BACKOFF_GROWTH * own->backoff, (int64_t)SECOND_BACKOFF * threads);
    const int64_t most = tw_min((int64_t)LAST_BACKOFF * threads, LONGEST_BACKOFF);
    const bool again = own->backoff && own->worked < QUIET_TIME;
    own->backoff = again ? tw_min(grown, most) : FIRST_BACKOFF;
    own->back_at = now + own->backoff;
    own->worked = 0;
}
