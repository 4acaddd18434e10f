/* Cooperative work stealing: a thread that has run out of jobs (the thief) asks for part of another
 * thread's running job. Cores differ in speed, by more than twice when hardware threads share one,
 * and some jobs cannot be cut finely beforehand without repeating work. The job's owner never
 * waits; it polls for a thief whenever the job can be divided. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* A thread's work-stealing slot, which starts as all zeros. */
typedef struct tw_steal_slot {
    _Alignas(64) _Atomic int64_t offer;    /* The work open to stealing; 0 for none. */
    _Atomic(struct tw_steal_slot *) thief; /* The slot of the thread that waits for some. */
    _Atomic bool delivered;                /* Set when this thread, as a thief, has its work. */
} tw_steal_slot;

/* Publishes the owner's offer, and returns a waiting thief or NULL. The owner must then write the
 * thief's new job and call tw_deliver_work. An owner's last offer must be 0. */
tw_steal_slot *tw_offer_work(tw_steal_slot *own, int64_t offer);
void tw_deliver_work(tw_steal_slot *thief, int64_t thief_offer);

/* Waits to be given part of the largest offer. Returns false once nothing is on offer. */
bool tw_await_work(tw_steal_slot *slots, int count, tw_steal_slot *own);
