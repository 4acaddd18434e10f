/* A context: one device, the kernels chosen for it, its threads and its scratch memory. */
#ifndef TILEWRIGHT_CONTEXT_H
#define TILEWRIGHT_CONTEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "status.h"
#include "tensor.h"

#define TW_MAX_THREADS 1024
#define TW_MAX_TOKENS INT32_MAX /* In one call of any op. */

typedef struct tw_context tw_context;

/* Calls work(job, i) once for each i below `count`, and returns when all have. They may run on any
 * threads, at once or one after another. */
typedef void tw_executor(void *executor_data, void (*work)(void *job, int32_t i), void *job,
                         int32_t count);

/* Coarser roundings of activations that a context may allow, for speed. Each is a bit, and only a
 * permission: a kernel that would gain nothing keeps more bits, and so does a `precise` call. */
typedef enum tw_rounding {
    /* The CPU's products with GGUF or INT4 weights may round x to int8, with a scale for each 32
     * columns. Its GEMM may then round weights of up to 6 bits to int8 as well. */
    TW_ROUND_TO_INT8 = 1,
    /* The CPU's GEMMs, delta rule and attention may round float32 and float16 operands to bfloat16,
     * which AMX and the bfloat16 dot products need. Float32 weights and caches are not rounded. */
    TW_ROUND_TO_BFLOAT16 = 2
} tw_rounding;

typedef struct tw_context_options {
    size_t size; /* sizeof(tw_context_options) */
    tw_device device;
    /* "amx", "avx512bf16", "avx512", "avxvnni", "avx2" or "portable"; TW_UNSUPPORTED if it cannot
     * run here. NULL: the best that can, and no better than the environment's TILEWRIGHT_ISA.
     * On a GPU: its own, such as "sm_90", or "sm_80" or "sm_120" to launch as those do. */
    const char *isa;
    /* 0: the physical cores in the affinity mask, capped by the cgroup's CPU quota and by
     * OMP_NUM_THREADS. With 1, ops run on the calling thread and OpenMP is not entered. An op
     * takes fewer if the system has no room for their stacks, or allows no more threads. */
    int32_t threads;
    /* Give each thread a core of its own. OpenMP's workers stay bound to theirs. The calling thread
     * is moved to its core, and has its own affinity mask when an op returns. TW_UNSUPPORTED in a
     * build without hwloc. */
    bool pin_threads;
    /* Optional: runs ops on the caller's own threads, `threads` parts at a time, and never
     * OpenMP's. Concurrent ops call it concurrently. */
    tw_executor *executor;
    void *executor_data;
    /* Bit n keeps the context to NUMA node n. Or give a GPU's context, for the nodes nearest to it.
     * Either implies `pin_threads`. */
    uint64_t node_mask;
    const tw_context *near;
    uint64_t round_activations; /* Bits of tw_rounding. TW_UNSUPPORTED if one is unknown. */
} tw_context_options;

/* The strings live as long as the context. */
typedef struct tw_context_info {
    size_t size; /* Set it to sizeof(tw_context_info) before the call. */
    const char *isa;
    const char *isa_reason;     /* Why this ISA and no better one. */
    const char *available_isas; /* Those that can run here, best first, separated by spaces. */
    const char *threads_reason;
    const char *built_with;    /* The optional parts in this build, separated by spaces. */
    const char *built_without; /* And those that are not. */
    int32_t threads;
    int32_t cpus;          /* Logical CPUs in the affinity mask. */
    int32_t cores;         /* Physical cores among them; 0 without hwloc. */
    int32_t numa_nodes;    /* NUMA nodes among them; 0 without hwloc. */
    int64_t scratch_bytes; /* Held for reuse by later calls, until tw_release_scratch. */
    bool pin_threads;
    uint64_t node_mask;         /* Those NUMA nodes that are below 64. */
    uint64_t round_activations; /* As in the options, but 0 on a GPU, which uses none. */
} tw_context_info;

/* `options` may be NULL. Sets *context to NULL on failure. */
TW_API tw_status tw_context_create(const tw_context_options *options, tw_context **context);

/* No call may be running on the context. NULL is ignored. */
TW_API void tw_context_destroy(tw_context *context);

TW_API tw_status tw_context_get_info(const tw_context *context, tw_context_info *info);

/* Gives back to the system the scratch that the context keeps for later calls, which then allocate
 * what they need. Other calls may be running: on the CPU, theirs is freed when they end. On a GPU
 * this waits for `stream`, and frees what no queued work and no live graph uses, for all of that
 * GPU's contexts. The CPU ignores `stream`. */
TW_API tw_status tw_release_scratch(tw_context *context, void *stream);

/* Puts the pages that hold these bytes, such as weights, on a CPU context's NUMA nodes: in even
 * stripes if it has several. Needs hwloc. */
TW_API tw_status tw_bind_memory(const tw_context *context, const void *data, size_t bytes);

#endif
