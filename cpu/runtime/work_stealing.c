#include "cpu/runtime/work_stealing.h"

#include <sched.h>
#include <stddef.h>

tw_steal_slot *tw_offer_work(tw_steal_slot *own, int64_t offer) {
    atomic_store_explicit(&own->offer, offer, memory_order_relaxed);
    return offer > 0 && own->thief ? atomic_exchange(&own->thief, NULL) : NULL;
}

void tw_deliver_work(tw_steal_slot *thief, int64_t thief_offer) {
    thief->offer = thief_offer; /* Set first, so that other idle threads do not leave. */
    thief->delivered = true;
}

/* Registers as the slot's thief and waits. Whoever clears slot->thief decides the outcome: the
 * owner does so to deliver work, and the thief to give up. */
static bool request_from(tw_steal_slot *slot, tw_steal_slot *own) {
    tw_steal_slot *expected = NULL;
    if (!atomic_compare_exchange_strong(&slot->thief, &expected, own))
        return false;
    while (!own->delivered) {
        expected = own;
        if (slot->offer == 0 && atomic_compare_exchange_strong(&slot->thief, &expected, NULL))
            return false;
        sched_yield();
    }
    own->delivered = false;
    return true;
}

bool tw_await_work(tw_steal_slot *slots, int count, tw_steal_slot *own) {
    for (;; sched_yield()) {
        tw_steal_slot *best = NULL;
        int64_t best_offer = 0;
        bool any = false;
        for (tw_steal_slot *slot = slots; slot < slots + count; slot++) {
            const int64_t offer = slot->offer;
            any |= offer > 0;
            if (offer > best_offer && !slot->thief) {
                best = slot;
                best_offer = offer;
            }
        }
        if (!any)
            return false;
        if (best && request_from(best, own))
            return true;
    }
}
