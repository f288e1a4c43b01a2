// The routines in portable C. Their inner loops run along a row, so that compilers can vectorise them.

#include "routines.h"

static bool read_mcus(Scan *scan, int count, int16_t *blocks) { return read_or_skip_mcus(scan, count, true, blocks); }
static bool skip_mcus(Scan *scan, int count) { return read_or_skip_mcus(scan, count, false, NULL); }
static bool read_band(Band *band, Stream *stream, Blocks blocks) { return read_first_blocks(band, stream, blocks); }
static bool refine_band(Band *band, Stream *stream, Blocks blocks) {
    return read_refining_blocks(band, stream, blocks);
}

static void correct(Blocks blocks, int bit) {
    for (int n = 0; n < blocks.count; n++) {
        int16_t *block = blocks.coefficients + (size_t)n * BLOCK;
        uint64_t places = blocks.corrected[n];
        for (uint64_t corrections = blocks.corrections[n]; corrections; corrections >>= 1, places &= places - 1) {
            int16_t *coefficient = &block[ZIGZAG[BLOCK - 1 - lowest_bit(places)]];
            *coefficient += (int16_t)((int)((corrections & 1) << bit) * (*coefficient >> 15 | 1));
        }
    }
}

// The rounded product with a fraction of 1 << 15. Processors have one instruction for it.
ALWAYS_INLINE int16_t times(int16_t value, int16_t fraction) { return (int16_t)(((value * fraction >> 14) + 1) >> 1); }

// Arai, Agui and Nakajima's inverse DCT down each column. Sums wrap around, as they do in a vector.
ALWAYS_INLINE void dct_8(int16_t v[8][8]) {
    for (int x = 0; x < 8; x++) {
        int16_t sum04 = v[0][x] + v[4][x], gap04 = v[0][x] - v[4][x];
        int16_t sum26 = v[2][x] + v[6][x], gap26 = v[2][x] - v[6][x];
        int16_t sum17 = v[1][x] + v[7][x], gap17 = v[1][x] - v[7][x];
        int16_t sum53 = v[5][x] + v[3][x], gap53 = v[5][x] - v[3][x];
        int16_t turned = gap26 + times(gap26, TAN_PI_8) - sum26, across = sum17 - sum53;
        int16_t even0 = sum04 + sum26, even1 = gap04 + turned, even2 = gap04 - turned, even3 = sum04 - sum26;
        int16_t odd0 = sum17 + sum53;
        int16_t odd1 = gap17 + times(gap17, COS_PI_8) - times(gap53, SIN_PI_8) - odd0;
        int16_t odd2 = across + times(across, TAN_PI_8) - odd1;
        int16_t odd3 = gap53 + times(gap53, COS_PI_8) + times(gap17, SIN_PI_8) - odd2;
        v[0][x] = even0 + odd0, v[7][x] = even0 - odd0;
        v[1][x] = even1 + odd1, v[6][x] = even1 - odd1;
        v[2][x] = even2 + odd2, v[5][x] = even2 - odd2;
        v[3][x] = even3 + odd3, v[4][x] = even3 - odd3;
    }
}

// Taking the mean of neighbours folds each frequency onto its mirror image, which leaves a DCT of four.
ALWAYS_INLINE void dct_4(int16_t v[8][8]) {
    for (int x = 0; x < 8; x++) {
        int16_t first = v[1][x] - v[7][x], second = v[2][x] - v[6][x], third = v[3][x] - v[5][x];
        int16_t even0 = v[0][x] + second, odd0 = first + times(third, TAN_PI_8);
        int16_t even1 = v[0][x] - second, odd1 = times(first, TAN_PI_8) - third;
        v[0][x] = even0 + odd0, v[3][x] = even0 - odd0;
        v[1][x] = even1 + odd1, v[2][x] = even1 - odd1;
    }
}

// Only the odd frequencies tell one half of a block from the other.
ALWAYS_INLINE void dct_2(int16_t v[8][8]) {
    for (int x = 0; x < 8; x++) {
        int16_t odd = v[1][x] + v[3][x] + v[5][x] + v[7][x];
        v[1][x] = v[0][x] - odd;
        v[0][x] += odd;
    }
}

ALWAYS_INLINE void dct(int16_t v[8][8], int side) { side == 8 ? dct_8(v) : side == 4 ? dct_4(v) : dct_2(v); }

// Interleaving the two halves of an array is one instruction a vector, and three rounds of it transpose 8 x 8 items.
ALWAYS_INLINE void interleave_words(const int16_t *restrict from, int16_t *restrict to) {
    for (int n = 0; n < BLOCK / 2; n++) to[2 * n] = from[n], to[2 * n + 1] = from[BLOCK / 2 + n];
}

typedef union {
    int16_t all[BLOCK], rows[8][8];
} Square;

ALWAYS_INLINE bool inverse_dcts(BlockRow row, const Scales *scales, int side, uint8_t *to, size_t stride) {
    bool are_safe = true;
    for (int n = 0; n < 2 * row.pairs; n++, to += side) {
        const int16_t *block = row.blocks + n / 2 * row.to_next_pair + n % 2 * row.to_partner;
        Square one, other;
        uint8_t levels[BLOCK];
        are_safe &= has_safe_sum(block, scales);
        for (int k = 0; k < BLOCK; k++)
            one.all[k] = times((int16_t)(block[k] * scales->quantisers[k]), scales->factors[k]);
        dct(one.rows, side);
        interleave_words(one.all, other.all);
        interleave_words(other.all, one.all);
        interleave_words(one.all, other.all);
        for (int x = 0; x < 8; x++) other.all[x] += 257 << (DCT_BITS - 1);  // This adds 128, and a half for rounding.
        dct(other.rows, side);
        for (int k = 0; k < 8 * side; k++) levels[k] = clamp_level(other.all[k] >> DCT_BITS);
        for (int y = 0; y < side; y++) memcpy(to + y * stride, levels + 8 * y, (size_t)side);
    }
    return are_safe;
}

static bool inverse_dct(BlockRow row, const Scales *scales, int side, uint8_t *to, size_t stride) {
    if (side == 8) return inverse_dcts(row, scales, 8, to, stride);
    if (side == 4) return inverse_dcts(row, scales, 4, to, stride);
    return inverse_dcts(row, scales, 2, to, stride);
}

ALWAYS_INLINE void blend_piece(const uint8_t *from, size_t stride, const int16_t *weights, int taps, int width,
                               uint8_t *restrict to) {
    int32_t sums[STRIP];
    for (int x = 0; x < width; x++) sums[x] = 1 << (WEIGHT_BITS - 1);
    for (int tap = 0; tap < taps; tap++, from += stride)
        for (int x = 0; x < width; x++) sums[x] += (int16_t)from[x] * weights[tap];
    for (int x = 0; x < width; x++) to[x] = clamp_level((int16_t)(sums[x] >> WEIGHT_BITS));
}

static void blend_rows(const uint8_t *from, size_t from_stride, int width, Taps taps, uint8_t *to, size_t to_stride) {
    for (int n = 0; n < taps.outputs; n++, to += to_stride) {
        const uint8_t *first = from + taps.firsts[n] * from_stride;
        const int16_t *weights = taps.weights + (size_t)n * taps.count;
        int x = 0;
        for (; x + STRIP <= width; x += STRIP) blend_piece(first + x, from_stride, weights, taps.count, STRIP, to + x);
        if (x < width) blend_piece(first + x, from_stride, weights, taps.count, width - x, to + x);
    }
}

// Four rounds of this transpose 16 x 16 bytes.
ALWAYS_INLINE void interleave_bytes(const uint8_t *restrict from, uint8_t *restrict to) {
    for (int n = 0; n < 128; n++) to[2 * n] = from[n], to[2 * n + 1] = from[128 + n];
}

static void transpose(const uint8_t *from, size_t from_stride, int rows, int columns, uint8_t *to, size_t to_stride) {
    for (int y = 0; y < rows; y += 16) {
        for (int x = 0; x < columns; x += 16) {
            uint8_t one[256], other[256];
            for (int n = 0; n < 16; n++) memcpy(one + 16 * n, from + (y + n) * from_stride + x, 16);
            for (int round = 0; round < 2; round++) interleave_bytes(one, other), interleave_bytes(other, one);
            for (int n = 0; n < 16; n++) memcpy(to + (x + n) * to_stride + y, one + 16 * n, 16);
        }
    }
}

static void enlarge(const uint8_t *nearest, const uint8_t *next, int count, bool widen, uint16_t *sums, uint8_t *to) {
    enlarge_row(nearest, next, count, widen, sums, to);
}

static void unfilter(uint8_t *columns, int count, int pixel_size, const uint8_t *filters) {
    unfilter_columns(columns, count, pixel_size, filters);
}

// Sums have six bits of fraction.
ALWAYS_INLINE void convert(const uint8_t *restrict luma, const uint8_t *restrict cb, const uint8_t *restrict cr,
                           uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue, int count) {
    for (int x = 0; x < count; x++) {
        int16_t y = luma[x] * 64 + 32, u = (cb[x] - 128) * 128, v = (cr[x] - 128) * 128;
        red[x] = clamp_level((int16_t)(y + times(v, RED_FROM_CR)) >> 6);
        green[x] = clamp_level((int16_t)(y - times(u, GREEN_FROM_CB) - times(v, GREEN_FROM_CR)) >> 6);
        blue[x] = clamp_level((int16_t)(y + times(u, BLUE_FROM_CB)) >> 6);
    }
}

static void ycc_to_rgb(const uint8_t *const *ycc, uint8_t *const *rgb, int count) {
    convert(ycc[0], ycc[1], ycc[2], rgb[0], rgb[1], rgb[2], count);
}

const Routines PLAIN_ROUTINES = {
    "portable",  read_mcus,  skip_mcus, read_band, refine_band, correct,
    inverse_dct, blend_rows, transpose, unfilter,  enlarge,     ycc_to_rgb,
};
