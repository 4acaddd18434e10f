/* Prefill of one Qwen3.5-9B delta rule layer.
 *
 *     cc prefill.c $(pkg-config --cflags --libs tilewright) -o prefill
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tilewright/tilewright.h>

enum { T = 4096, HK = 16, HV = 32, DIM = 128 };

/* bfloat16 is the upper half of a float. */
static uint16_t q[T][HK][DIM], k[T][HK][DIM], v[T][HV][DIM], out[T][HV][DIM];
static float g[T][HV], beta[T][HV], state[1][HV][DIM][DIM];

static float from_bf16(uint16_t x) {
    const uint32_t bits = (uint32_t)x << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Stands in for a projection: multiples of 1/64 from -2 to 2. */
static uint16_t made_up(uint32_t seed) {
    const float value = (float)(seed * seed * 2654435761u >> 24) / 64 - 2;
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (uint16_t)(bits >> 16);
}

static void make_inputs(void) {
    for (uint32_t t = 0; t < T; t++)
        for (uint32_t head = 0; head < HV; head++) {
            g[t][head] = -0.02f;
            beta[t][head] = 0.5f;
            for (uint32_t i = 0; i < DIM; i++) {
                const uint32_t seed = 3 * ((t * HV + head) * DIM + i);
                v[t][head][i] = made_up(seed);
                if (head < HK) {
                    q[t][head][i] = made_up(seed + 1);
                    k[t][head][i] = made_up(seed + 2);
                }
            }
        }
}

int main(void) {
    make_inputs();
    const tw_gdn_args args = {
        .size = sizeof args,
        .q = tw_dense_tensor(q, TW_BFLOAT16, 3, (int64_t[]){T, HK, DIM}),
        .k = tw_dense_tensor(k, TW_BFLOAT16, 3, (int64_t[]){T, HK, DIM}),
        .v = tw_dense_tensor(v, TW_BFLOAT16, 3, (int64_t[]){T, HV, DIM}),
        .g = tw_dense_tensor(g, TW_FLOAT32, 2, (int64_t[]){T, HV}),
        .beta = tw_dense_tensor(beta, TW_FLOAT32, 2, (int64_t[]){T, HV}),
        .state = tw_dense_tensor(state, TW_FLOAT32, 4, (int64_t[]){1, HV, DIM, DIM}),
        .out = tw_dense_tensor(out, TW_BFLOAT16, 3, (int64_t[]){T, HV, DIM}),
        .l2norm = true,
    };

    tw_context *context;
    tw_context_info info = {.size = sizeof info};
    if (tw_context_create(NULL, &context) != TW_OK ||
        tw_context_get_info(context, &info) != TW_OK || tw_gdn_prefill(context, &args) != TW_OK) {
        fprintf(stderr, "%s\n", tw_last_error());
        tw_context_destroy(context);
        return EXIT_FAILURE;
    }

    printf("%d tokens on %s with %d threads; the last token's output starts\n", T, info.isa,
           info.threads);
    for (int i = 0; i < 8; i++)
        printf("%g\n", from_bf16(out[T - 1][0][i]));
    tw_context_destroy(context);
    return EXIT_SUCCESS;
}
