/* Calls an op and a program as an engine's plug-in does, on the engine's own threads. Those must
 * keep their float mode and their AMX tile configuration, and OpenMP must not be entered. */
#include <fenv.h>
#include <string.h>

#include <tilewright/tilewright.h>

#include "cpu/runtime/float_mode.h"
#include "cpu/runtime/tile_state.h"
#include "tests/c/check.h"

/* These take the place of OpenMP's own. */
#define FORBID(name)                                                                               \
    void name(void);                                                                               \
    void name(void) {                                                                              \
        CHECK(!#name);                                                                             \
    }
FORBID(GOMP_parallel)
FORBID(omp_get_level)
FORBID(omp_get_max_threads)
FORBID(omp_get_proc_bind)

/* Unlike the kernels' tiles, these are not all whole. */
static const tile_config hosts_tiles = {.palette = 1, .row_bytes = {64, 32}, .rows = {8, 16}};

typedef struct host {
    bool has_tiles;
    tw_float_mode mode;
    int parts;
} host;

static void check_thread(const host *h) {
    CHECK(fegetround() == FE_UPWARD);
    feclearexcept(FE_ALL_EXCEPT);
    CHECK(tw_get_float_mode() == h->mode);
    tile_config tiles = hosts_tiles;
    if (h->has_tiles)
        tw_save_tile_config(&tiles);
    CHECK(memcmp(&tiles, &hosts_tiles, sizeof tiles) == 0);
}

static void execute_in_turn(void *own, void (*work)(void *job, int32_t i), void *job,
                            int32_t count) {
    host *h = own;
    for (int32_t i = 0; i < count; i++, h->parts++) {
        work(job, i);
        check_thread(h);
    }
}

int main(void) {
    enum { N = 128 };
    static float x[N][N], out[N][N];
    static uint16_t identity[N][N];
    for (int i = 0; i < N; i++) {
        identity[i][i] = 0x3f80;
        x[i][i] = (float)i;
    }
    host h = {0};
    tw_context *context;
    const tw_context_options options = {sizeof options, .threads = 3, .executor = execute_in_turn,
                                        .executor_data = &h,
                                        .round_activations = TW_ROUND_TO_BFLOAT16};
    CHECK(tw_context_create(&options, &context) == TW_OK);
    tw_context_info info = {sizeof info};
    CHECK(tw_context_get_info(context, &info) == TW_OK);
    h.has_tiles = strcmp(info.isa, "amx") == 0;
    if (h.has_tiles)
        tw_restore_tile_config(&hosts_tiles);
    fesetround(FE_UPWARD);
    feclearexcept(FE_ALL_EXCEPT);
    h.mode = tw_get_float_mode();

    const int64_t shape[] = {N, N};
    const tw_weights_options stored = {sizeof stored,
                                       .data = tw_dense_tensor(identity, TW_BFLOAT16, 2, shape)};
    tw_weights *weights;
    tw_program *program;
    CHECK(tw_weights_create(context, &stored, &weights) == TW_OK);
    CHECK(tw_program_create(context, &program) == TW_OK);
    const tw_linear_args args = {sizeof args, .x = tw_dense_tensor(x, TW_FLOAT32, 2, shape),
                                 .out = tw_dense_tensor(out, TW_FLOAT32, 2, shape),
                                 .weights = weights};
    CHECK(tw_linear(tw_program_recorder(program), &args) == TW_OK);
    for (int replays = 0; replays < 2; replays++) {
        memset(out, 0, sizeof out);
        h.parts = 0;
        CHECK((replays ? tw_program_run(program, NULL) : tw_linear(context, &args)) == TW_OK);
        check_thread(&h);
        CHECK(h.parts > 0 && out[N - 1][N - 1] == N - 1);
    }
    tw_program_destroy(program);
    tw_weights_destroy(weights);
    tw_context_destroy(context);
    return 0;
}
