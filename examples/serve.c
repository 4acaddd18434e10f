/* Continuous batching over a pool of states, on the program's own threads.
 *
 * Each step admits waiting requests into free slots, and runs one mixed batch: a piece of the
 * prompt for some requests, one token for the others. A token's input depends on the output before
 * it, as in a model. At the end every request is run again alone, and must give the same outputs.
 *
 *     cc serve.c $(pkg-config --cflags --libs tilewright) -pthread
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tilewright/tilewright.h>

enum { KEY_HEADS = 2, HEADS = 4, DIM = 64, WIDTH = 4 };
enum { VALUES = HEADS * DIM, CHANNELS = 2 * KEY_HEADS * DIM + VALUES };
enum { COLUMNS = CHANNELS + VALUES + 2 * HEADS }; /* The projections: qkv, z, b and a. */
enum { REQUESTS = 12, SLOTS = 4, PIECE = 48, MOST_TOKENS = 150, THREADS = 3 };

typedef struct request {
    int number, prompt, total, done;
    float outputs[MOST_TOKENS][VALUES];
} request;

static float conv_weight[CHANNELS][WIDTH], a_log[HEADS], norm_weight[DIM];
static float windows[SLOTS][CHANNELS][WIDTH - 1], states[SLOTS][HEADS][DIM][DIM];
static float inputs[SLOTS * PIECE][COLUMNS], outputs[SLOTS * PIECE][VALUES];

static void check(int failed, const char *why) {
    if (failed) {
        fprintf(stderr, "%s\n", why);
        exit(EXIT_FAILURE);
    }
}

static float noise(uint32_t seed) {
    return (float)(seed * seed * 2654435761u >> 24) / 128 - 1;
}

typedef struct part {
    void (*work)(void *job, int32_t i);
    void *job;
    int32_t i;
} part;

static void *run_part(void *own) {
    const part *p = own;
    p->work(p->job, p->i);
    return NULL;
}

/* A real server would hand the parts to its pool. */
static void execute(void *data, void (*work)(void *job, int32_t i), void *job, int32_t count) {
    (void)data;
    pthread_t threads[THREADS];
    part parts[THREADS];
    for (int32_t i = 0; i < count; i++) {
        parts[i] = (part){work, job, i};
        check(pthread_create(&threads[i], NULL, run_part, &parts[i]), "cannot start a thread");
    }
    for (int32_t i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}

#define TENSOR(data, dtype, ...)                                                                   \
    tw_dense_tensor(data, dtype, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t),               \
                    (int64_t[]){__VA_ARGS__})

static tw_tensor projection(int tokens, int first, int columns) {
    tw_tensor view = TENSOR(&inputs[0][first], TW_FLOAT32, tokens, columns);
    view.strides[0] = COLUMNS;
    return view;
}

/* Takes each request one piece or one token further. The batch has no entry for a free slot, and
 * `slots` says where in the pools each entry's states are. */
static void step(tw_context *context, request *in_slot[SLOTS]) {
    int32_t bounds[SLOTS + 1] = {0}, slots[SLOTS], has_state[SLOTS];
    int sequences = 0, tokens = 0;
    for (int slot = 0; slot < SLOTS; slot++) {
        const request *r = in_slot[slot];
        if (!r)
            continue;
        const int left = r->prompt - r->done;
        const int count = left > PIECE ? PIECE : left > 0 ? left : 1;
        for (int t = r->done; t < r->done + count; t++, tokens++)
            for (int c = 0; c < COLUMNS; c++)
                inputs[tokens][c] = left > 0
                                        ? noise((uint32_t)((r->number * 999 + t) * COLUMNS + c))
                                        : 4 * r->outputs[t - 1][c % VALUES] + noise((uint32_t)c);
        slots[sequences] = slot;
        has_state[sequences] = r->done > 0;
        bounds[++sequences] = tokens;
    }
    const tw_gdn_layer_args args = {
        .size = sizeof args,
        .qkv = projection(tokens, 0, CHANNELS),
        .z = projection(tokens, CHANNELS, VALUES),
        .b = projection(tokens, CHANNELS + VALUES, HEADS),
        .a = projection(tokens, CHANNELS + VALUES + HEADS, HEADS),
        .conv_state = TENSOR(windows, TW_FLOAT32, SLOTS, CHANNELS, WIDTH - 1),
        .state = TENSOR(states, TW_FLOAT32, SLOTS, HEADS, DIM, DIM),
        .out = TENSOR(outputs, TW_FLOAT32, tokens, VALUES),
        .conv_weight = TENSOR(conv_weight, TW_FLOAT32, CHANNELS, WIDTH),
        .a_log = TENSOR(a_log, TW_FLOAT32, HEADS),
        .norm_weight = TENSOR(norm_weight, TW_FLOAT32, DIM),
        .batch = {.cu_seqlens = TENSOR(bounds, TW_INT32, sequences + 1),
                  .slots = TENSOR(slots, TW_INT32, sequences),
                  .has_state = TENSOR(has_state, TW_INT32, sequences)},
    };
    const tw_status status = tw_gdn_layer(context, &args);
    check(status != TW_OK, tw_last_error());
    for (int i = 0; i < sequences; i++) {
        request *r = in_slot[slots[i]];
        for (int row = bounds[i]; row < bounds[i + 1]; row++)
            memcpy(r->outputs[r->done++], outputs[row], sizeof outputs[row]);
    }
}

/* Serves all the requests in at most `slots` slots at a time, and returns the number of steps. */
static int serve(tw_context *context, request requests[REQUESTS], int slots) {
    request *in_slot[SLOTS] = {0};
    for (int admitted = 0, finished = 0, steps = 1;; steps++) {
        for (int slot = 0; slot < slots; slot++)
            if (!in_slot[slot] && admitted < REQUESTS) {
                request *r = in_slot[slot] = &requests[admitted];
                r->number = admitted++;
                r->prompt = 1 + r->number * 37 % 130;
                r->total = r->prompt + 3 + r->number * 5 % 17;
            }
        step(context, in_slot);
        for (int slot = 0; slot < slots; slot++)
            if (in_slot[slot] && in_slot[slot]->done == in_slot[slot]->total) {
                in_slot[slot] = NULL;
                finished++;
            }
        if (finished == REQUESTS)
            return steps;
    }
}

int main(void) {
    for (uint32_t i = 0; i < CHANNELS * WIDTH; i++)
        conv_weight[i / WIDTH][i % WIDTH] = noise(i + 7);
    for (int i = 0; i < DIM; i++) {
        norm_weight[i] = 1;
        a_log[i % HEADS] = -(float)(i % HEADS);
    }
    const tw_context_options options = {
        .size = sizeof options, .threads = THREADS, .executor = execute};
    tw_context *context;
    const tw_status status = tw_context_create(&options, &context);
    check(status != TW_OK, tw_last_error());

    static request together[REQUESTS], alone[REQUESTS];
    const int batched = serve(context, together, SLOTS), single = serve(context, alone, 1);
    for (int i = 0; i < REQUESTS; i++)
        for (int t = 0; t < alone[i].total; t++) {
            const float *row = together[i].outputs[t], *expected = alone[i].outputs[t];
            float squares = 0;
            for (int c = 0; c < VALUES; c++) {
                check(row[c] != expected[c], "the outputs differ");
                squares += row[c] * row[c];
            }
            check(squares == 0, "an output is all zero");
        }
    printf("%d requests gave the same outputs in %d batched steps as in %d alone\n", REQUESTS,
           batched, single);
    tw_context_destroy(context);
    return EXIT_SUCCESS;
}
