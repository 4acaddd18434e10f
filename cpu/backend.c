/* The CPU backend's vtable, and the creation of its contexts. */
#include "cpu/backend.h"

#include <stdlib.h>

#include "common/error.h"
#include "cpu/onednn.h"
#include "cpu/runtime/placement/migrate.h"

static void destroy(void *self) {
    tw_cpu *cpu = self;
    tw_onednn_free(cpu);
    tw_scratch_release(&cpu->scratch);
    tw_team_free(&cpu->team);
    free(cpu);
}

static tw_status create(const tw_context_options *options, void **self) {
    tw_cpu *cpu = calloc(1, sizeof *cpu);
    if (!cpu)
        return TW_FAIL(TW_OUT_OF_MEMORY, "context: out of memory");
    cpu->listener = (tw_listener){&cpu->team, PTHREAD_MUTEX_INITIALIZER};
    cpu->round_activations = options->round_activations;
    tw_status status = tw_choose_isa(options->isa, &cpu->choice);
    if (status == TW_OK)
        status = tw_team_init(&cpu->team, options);
    if (status != TW_OK) {
        destroy(cpu);
        return status;
    }
    const tw_isa *isa = cpu->choice.isa; /* One that runs everywhere only emulates the tiles. */
    cpu->team.uses_tiles = isa->kernels->gemm->on_matrix_unit && isa->why_unavailable;
    *self = cpu;
    return TW_OK;
}

static tw_status describe(const void *self, tw_context_info *info) {
    const tw_cpu *cpu = self;
    info->isa = cpu->choice.isa->name;
    info->isa_reason = cpu->choice.reason;
    info->available_isas = cpu->choice.available;
    info->threads = cpu->team.threads;
    info->threads_reason = cpu->team.reason;
    info->pin_threads = cpu->team.pinned;
    info->cpus = cpu->team.topology.cpus;
    info->cores = cpu->team.topology.cores;
    info->numa_nodes = cpu->team.topology.numa_nodes;
    info->node_mask = cpu->team.topology.node_mask;
    info->round_activations = cpu->round_activations;
    info->scratch_bytes = cpu->scratch.bytes;
    return TW_OK;
}

static tw_status release_scratch(void *self, void *stream) {
    (void)stream;
    tw_scratch_release(&((tw_cpu *)self)->scratch);
    return TW_OK;
}

static tw_status bind_memory(const void *self, const void *data, size_t bytes) {
    const tw_cpu *cpu = self;
    return tw_migrate(&cpu->team.topology, data, bytes);
}

static tw_status listen_to(void *self, tw_doorbell *doorbell) {
    return tw_listen(&((tw_cpu *)self)->listener, doorbell);
}

static void stop_listening(void *self, tw_doorbell *doorbell) {
    tw_stop_listening(&((tw_cpu *)self)->listener, doorbell);
}

#define OP_ENTRY(name, problem_type) .name = tw_cpu_##name,

const tw_backend tw_cpu_backend = {
    .create = create,
    .destroy = destroy,
    .describe = describe,
    .release_scratch = release_scratch,
    .bind_memory = bind_memory,
    .listen = listen_to,
    .stop_listening = stop_listening,
    .open_split = tw_cpu_open_split,
    .close_split = tw_cpu_close_split,
    .upload = tw_cpu_upload,
    .split_pass = tw_cpu_split_pass,
    .create_program = tw_cpu_create_program,
    .destroy_program = tw_cpu_destroy_program,
    .prepare_op = tw_cpu_prepare_op,
    .run_program = tw_cpu_run_program,
    .place_weights = tw_cpu_place_weights,
    TW_OP_LIST(OP_ENTRY) /* .gdn = tw_cpu_gdn, and so on */
};
