#include "cpu/scratch.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/error.h"
#include "common/integers.h"

static void discard(tw_scratch_pool *pool, tw_scratch *scratch) {
    if (scratch)
        pool->bytes -= scratch->bytes;
    free(scratch);
}

tw_status tw_scratch_borrow(tw_scratch_pool *pool, int64_t bytes, tw_scratch **scratch) {
    *scratch = NULL;
    for (int i = 0; i < TW_SCRATCH_BUFFERS && !*scratch; i++)
        if (pool->idle[i])
            *scratch = atomic_exchange(&pool->idle[i], NULL);
    if (*scratch && (*scratch)->bytes >= bytes)
        return TW_OK;

    discard(pool, *scratch);
    bytes = tw_round_up(bytes, _Alignof(tw_scratch));
    *scratch = aligned_alloc(_Alignof(tw_scratch), sizeof(tw_scratch) + (size_t)bytes);
    if (!*scratch)
        return TW_FAIL(TW_OUT_OF_MEMORY, "context: no memory for %" PRId64 " bytes of scratch",
                       bytes);
    (*scratch)->bytes = bytes;
    pool->bytes += bytes;
    return TW_OK;
}

void tw_scratch_return(tw_scratch_pool *pool, tw_scratch *scratch) {
    for (int i = 0; i < TW_SCRATCH_BUFFERS; i++) {
        tw_scratch *empty = NULL;
        if (atomic_compare_exchange_strong(&pool->idle[i], &empty, scratch))
            return;
    }
    discard(pool, scratch);
}

void tw_scratch_pool_free(tw_scratch_pool *pool) {
    for (int i = 0; i < TW_SCRATCH_BUFFERS; i++)
        discard(pool, pool->idle[i]);
}
