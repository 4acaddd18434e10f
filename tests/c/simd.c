/* Holds each SIMD operation of an ISA to its generic form, as dav1d's checkasm does for kernels:
 *
 *     simd ISA SEED CALLS    calls each operation that often, and prints the names of all
 *     simd ISA               prints the capabilities that reference/isas.py lists
 *
 * Inputs mix random numbers with edge values. They lie at any alignment or against an inaccessible
 * page, and outputs lie among guard bytes. simd_operations.c lists the operations, and
 * simd_contracts.c says what each may give. */
#include <math.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/dtype.h"
#include "cpu/isa/isa.h"
#include "cpu/runtime/float_mode.h"
#include "tests/c/check.h"
#include "tests/c/simd.h"
#include "tests/fuzz/random.h"

enum { MOST_BYTES = 3072, MARGIN = 128, GUARD = 0xa5 };

/* SIMD_ISAS comes from tests/meson.build. */
#define DECLARE(name, table) extern const simd_operations table;
SIMD_ISAS(DECLARE, DECLARE)

static const uint32_t float_edges[] = {
    0,          1,          0x007fffff, 0x007f8000, 0x00400000, /* Zero and denormals. */
    0x00800000, 0x7f7fffff, 0x7f7f8000, 0x7f7f7fff, 0x7e800000, /* The ends of the range. */
    0x7f800000, 0x7f800001, 0x7fc00000, 0x7fffffff, 0x7fa00000, /* Infinity and NaN. */
    0x3f800000, 0x3f7fffff, 0x3f800001, 0x3f000000, 0x40000000, /* 1, its neighbours, 1/2 and 2. */
    0x477fe000, 0x477fefff, 0x477ff000, 0x47800000, 0x46ffff00, /* The ends of float16 and int16. */
    0x38800000, 0x387fe000, 0x33800000, 0x33000000, 0x33000001, /* float16's denormals. */
    0x42fc0000, 0x42fe0000, 0x43000000, 0x42ffffff, 0x42fbffff, /* The ends of the exponent. */
};

/* The same kinds in float16 and in bfloat16, and the ends of int16. */
static const uint16_t half_edges[] = {0,      1,      0x007f, 0x0080, 0x03ff, 0x0400,
                                      0x3c00, 0x3f80, 0x7bff, 0x7c00, 0x7c01, 0x7e00,
                                      0x7f7f, 0x7f80, 0x7f81, 0x7fc0, 0x7fff};
static const uint8_t byte_edges[] = {0, 1, 0x0f, 0x70, 0x7f};

/* How the elements of one call are drawn. Moderate ones let sums and products show their errors. */
typedef struct mixture {
    int edges_one_in; /* 0 for none. */
    bool any_bits;
    int spread; /* Otherwise magnitudes are from 2^-spread to 2^spread. */
} mixture;

static uint32_t draw_float(const simd_operation *op, mixture m) {
    uint32_t bits = (uint32_t)random_bits();
    if (m.any_bits)
        return bits;
    if (op->lowest < op->highest) {
        const float x = op->lowest + (op->highest - op->lowest) * (float)bits * 0x1p-32f;
        const uint32_t at_half = (tw_float_bits){rintf(2 * x) / 2}.bits;
        return one_in(2) ? (tw_float_bits){x}.bits : at_half + (uint32_t)between(-1, 1);
    }
    bits = (bits & 0x807fffff) | (uint32_t)(127 + between(-m.spread, m.spread)) << 23;
    if (one_in(4)) { /* At or beside a tie of rounding to bfloat16, float16 or its denormals. */
        const uint32_t tie = 1u << (one_in(2) ? 15 : one_in(2) ? 12 : between(13, 22));
        bits = ((bits & -tie) | tie) + (uint32_t)between(-1, 1);
    }
    return bits;
}

static void draw_input(const simd_operation *op, char *in) {
    static const int rates[] = {0, 0, 1, 4, 32, 512}, spreads[] = {0, 2, 26};
    const mixture m = {ANY_OF(rates), one_in(4), ANY_OF(spreads)};
    const int size = op->input == FLOATS ? 4 : op->input == BYTES ? 1 : 2;
    for (int at = 0; at < op->in_bytes; at += size) {
        uint32_t bits;
        if (m.edges_one_in && one_in(m.edges_one_in))
            bits = (size == 4   ? ANY_OF(float_edges)
                    : size == 2 ? ANY_OF(half_edges)
                                : ANY_OF(byte_edges)) |
                   (uint32_t)one_in(2) << (8 * size - 1);
        else
            bits = op->input == FLOATS      ? draw_float(op, m)
                   : op->input == BFLOAT16S ? draw_float(op, m) >> 16
                                            : (uint32_t)random_bits();
        memcpy(in + at, &bits, (size_t)size);
    }
}

/* Room for `bytes` between two inaccessible pages: against either, or at any offset. */
static char *place_input(int bytes, int alignment) {
    static char *first;
    const int64_t page = sysconf(_SC_PAGESIZE);
    if (!first) {
        char *pages = mmap(NULL, 3 * (size_t)page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(pages != MAP_FAILED && page >= MOST_BYTES + MARGIN);
        first = pages + page;
        CHECK(mprotect(first, (size_t)page, PROT_READ | PROT_WRITE) == 0);
    }
    const int64_t offset = one_in(2) ? between(0, MARGIN) : one_in(2) ? 0 : page - bytes;
    return first + (alignment ? offset / alignment * alignment : offset);
}

/* Returns whether the bytes around the output were left alone. */
static bool run(const simd_operation *op, const void *in, int variant, void *out) {
    _Alignas(64) unsigned char guarded[MOST_BYTES + 3 * MARGIN];
    const int step = op->out_alignment ? op->out_alignment : 1;
    const int first = MARGIN + (int)between(0, MARGIN) / step * step, end = first + op->out_bytes;
    memset(guarded, GUARD, sizeof guarded);
    const char *placed =
        memcpy(place_input(op->in_bytes, op->in_alignment), in, (size_t)op->in_bytes);
    op->run((char *)guarded + first, placed, variant);
    tw_set_float_mode(TW_KERNEL_FLOAT_MODE); /* A signal handler resets it. */
    memcpy(out, guarded + first, (size_t)op->out_bytes);
    bool intact = true;
    for (int i = 1; i <= MARGIN; i++)
        intact &= guarded[first - i] == GUARD && guarded[end - 1 + i] == GUARD;
    return intact;
}

static void print_bits(const char *label, const void *data, int bytes) {
    fprintf(stderr, "%s:", label);
    for (int at = 0; at < bytes; at += 4) {
        uint32_t bits = 0;
        memcpy(&bits, (const char *)data + at, (size_t)tw_min(4, bytes - at));
        fprintf(stderr, "%s%08x", at % 64 ? " " : "\n  ", bits);
    }
    fprintf(stderr, "\n");
}

static bool check_call(const simd_operation *op, const simd_operation *generic, int lanes) {
    static float in[MOST_BYTES / 4], out[MOST_BYTES / 4], expected[MOST_BYTES / 4];
    CHECK(op->in_bytes <= MOST_BYTES && op->out_bytes <= MOST_BYTES);
    const int variant = op->variants ? (int)between(0, op->variants - 1) : 0;
    draw_input(op, (char *)in);
    const bool intact = run(op, in, variant, out) && run(generic, in, variant, expected);
    if (intact && op->holds(&(simd_call){lanes, op->out_bytes, in, out, expected}))
        return true;
    fprintf(stderr, "%s, variant %d: %s\n", op->names, variant,
            intact ? "wrong output" : "wrote outside its output");
    print_bits("input", in, op->in_bytes);
    print_bits("output", out, op->out_bytes);
    print_bits("generic", expected, op->out_bytes);
    return false;
}

/* A name is printed first, so that the last one tells which operation faulted. */
static bool check_all(const simd_operations *own, const simd_operations *generic, uint64_t seed,
                      long calls) {
    CHECK(own->lanes == generic->lanes && own->count == generic->count);
    tw_set_float_mode(TW_KERNEL_FLOAT_MODE);
    bool all_hold = true;
    for (int i = 0; i < own->count; i++) {
        puts(own->first[i].names);
        fflush(stdout);
        seed_random(seed, (uint64_t)i);
        bool holds = true;
        for (long call = 0; holds && call < calls; call++)
            holds = check_call(&own->first[i], &generic->first[i], own->lanes);
        all_hold &= holds;
    }
    return all_hold;
}

int main(int argc, char **argv) {
    CHECK(argc == 2 || argc == 4);
    const simd_operations *own = NULL, *generic = NULL;
#define FIND_OWN(name, table) own = strcmp(argv[1], name) ? own : &(table);
#define FIND_GENERIC(name, table) generic = strcmp(argv[1], name) ? generic : &(table);
    SIMD_ISAS(FIND_OWN, FIND_GENERIC)
    CHECK(own);
    if (argc == 2) {
        printf("bf16_dot=%d matrix_unit=%d int16_dot=%d int16_gemm=%d\n", own->bf16_dot,
               own->matrix_unit, own->int16_dot, own->int16_gemm);
        return EXIT_SUCCESS;
    }
    tw_isa_choice choice;
    CHECK(tw_choose_isa(argv[1], &choice) == TW_OK); /* This also enables the tile registers. */
    return !check_all(own, generic ? generic : own, strtoull(argv[2], NULL, 10),
                      strtol(argv[3], NULL, 10));
}
