/* The first stage of grid.h, which extracts the bit fields of the grid types' blocks. */
#include "cpu/kernels/dequant/grid.h"

#if TW_LANES >= 8
/* Whether each field lies in a word of `bits` bits, and the words are consecutive. */
TW_TRAIT bool are_packed(tw_bit_fields fields, int bits) {
    return fields.step == bits && fields.stride == 4 * bits &&
           fields.at % bits + fields.bits <= bits;
}
#endif

/* A vector of fields. Element i is field (first + i) / repeat. */
TW_INLINE u16vec load_fields(tw_format format, const char *block, tw_bit_fields fields, int first,
                             int repeat) {
    u16vec x = {0};
    if (!fields.bits)
        return x;
#if TW_LANES >= 8
    if (fields.bits == 8 && are_packed(fields, 8) && repeat == 1)
        return (u16vec)i16_load_bytes(block + fields.at / 8 + first, false);
    if (are_packed(fields, 16) && repeat == 1)
        return (u16vec)vec_load(block + 2 * (fields.at / 16 + first)) >> fields.at % 16 &
               (uint16_t)((1 << fields.bits) - 1);
    /* Each 8 fields lie within a window of 16 bytes. If it can, that is the window of the 8 before,
     * or else one of those that tile the indices, since both save loads. A shuffle fetches a
     * field's two bytes, and a multiplication shifts it to their top. */
    const int last_window = tw_layout_of(format).block_bytes - 16;
    const u16vec elements = (u16vec)(vec_lane_numbers() * 0x20002 + 0x10000);
    const char *windows[LANES / 4];
    u16vec starts = {0};
    int start = -16;
    bool are_adjacent = true;
    TW_UNROLL
    for (int r = 0; r < LANES / 4; r++) {
        const int end = tw_field_bit(fields, (first + 8 * r + 7) / repeat) + fields.bits;
        const int own = tw_field_bit(fields, (first + 8 * r) / repeat) / 8;
        if (end > 8 * (start + 16))
            start = own - (own - tw_grid_of(format).low.at / 8) % 16;
        if (end > 8 * (start + 16))
            start = own;
        start = start < last_window ? start : last_window;
        REQUIRE_TRAIT(end <= 8 * (start + 16));
        windows[r] = block + start;
        are_adjacent &= windows[r] == windows[0] + 16 * r;
        starts |= (u16vec)(elements >> 3 == (uint16_t)r) & (uint16_t)(8 * start);
    }
    const u16vec numbers = (elements + (uint16_t)first) / (uint16_t)repeat;
    const u16vec bits = (uint16_t)fields.at + (numbers >> 2) * (uint16_t)fields.stride +
                        (numbers & 3) * (uint16_t)fields.step - starts;
    const u8vec bytes = windows[0] == block + start ? repeat_bytes(windows[0], 16)
                        : are_adjacent              ? (u8vec)vec_load(windows[0])
                                                    : u8_load_rows(windows, 0);
    x = (u16vec)u8_shuffle(bytes, (u8vec)((bits >> 3) * 0x101 + 0x100));
    u16vec powers = ((u16vec){0} + 1) << ((uint16_t)(16 - fields.bits) - (bits & 7));
#if TW_X86
    __asm__("" : "+v"(powers)); /* gcc would make it a shift, which AVX2 lacks. */
#endif
    return x * powers >> (16 - fields.bits);
#else
    (void)format;
    TW_UNROLL
    for (int i = 0; i < VEC_PAIR; i++)
        x[i] = (uint16_t)tw_gguf_field_of((tw_gguf_block){block, 1}, fields, (first + i) / repeat);
    return x;
#endif
}

/* Adds the eighth sign to each seven. */
TW_INLINE u16vec with_parity(u16vec signs) {
    u16vec folded = signs ^ signs >> 4;
#if TW_LANES >= 8
    const bytes16 odd = (bytes16){0, 1, 1, 0, 1, 0, 0, 1, 1, 0, 0, 1, 0, 1, 1, 0} * INT8_MIN;
    return signs | (u16vec)u8_shuffle(u8_repeat(odd), (u8vec)folded);
#else
    folded ^= folded >> 2;
    return signs | ((folded ^ folded >> 1) & 1) << 7;
#endif
}

TW_INLINE float load_d(tw_format format, const char *block) {
    const tw_format_layout layout = tw_layout_of(format);
    uint16_t half;
    memcpy(&half, block + layout.d_at, sizeof half);
    if (layout.d_kind == TW_D_TOP_NIBBLES) {
        uint64_t words;
        memcpy(&words, block + layout.d_at, sizeof words);
        half = (uint16_t)((words >> 12 & 0x000f000f000f000f) * 0x0001001001001000 >> 48);
    }
    return vec_splat_f16(&half)[0] * (1.0f / (float)(1 << layout.d_shift));
}

TW_INLINE void unpack_block(tw_format format, grid_block *to, const char *block) {
    const tw_grid_layout grid = tw_grid_of(format);
    const int eights_in_group = tw_layout_of(format).groups.columns / 8;
    TW_UNROLL
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): only grid formats come here. */
    for (int i = 0; i < SUPER_BLOCK / grid.width; i += VEC_PAIR)
        vec_store(&to->indices[i],
                  (vec)(load_fields(format, block, grid.low, i, 1) |
                        load_fields(format, block, grid.high, i, 1) << grid.low.bits));
    TW_UNROLL
    for (int i = 0; i < SUPER_BLOCK / 8; i += VEC_PAIR) {
        typedef uint8_t half_bytes __attribute__((vector_size(VEC_PAIR)));
        vec_store(&to->scales[i],
                  (vec)(2 * load_fields(format, block, grid.scales, i, eights_in_group) + 1));
        const u16vec fields = load_fields(format, block, grid.signs, i, 1);
        const half_bytes signs = __builtin_convertvector(
            grid.signs.bits == TW_SIGNS_PARITY ? with_parity(fields) : 2 * fields + 7, half_bytes);
        memcpy(&to->signs[i],
               grid.signs.bits == TW_SIGNS_STORED ? block + grid.signs.at / 8 + i
                                                  : (const char *)&signs,
               sizeof signs);
    }
    to->d = load_d(format, block);
}

TW_INLINE void unpack_blocks(tw_format format, grid_block *to, const char *blocks, int count,
                             int rows, int64_t stride) {
    for (int r = 0; r < rows; r++)
        for (int i = 0; i < count; i++)
            unpack_block(format, to++,
                         blocks + r * stride + i * tw_value_bytes(format, SUPER_BLOCK));
}

void unpack_grid_blocks(grid_block *to, tw_format format, const char *blocks, int count, int rows,
                        int64_t stride) {
    WITH_FORMAT(GRID_CASES, format, unpack_blocks, to, blocks, count, rows, stride)
}
