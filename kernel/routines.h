// The inner loops. plain.c has each in portable C, and avx2.c has a twin that gives the same bytes.

#ifndef ROUTINES_H
#define ROUTINES_H

#include "bands.h"

#define STRIP 32        // Resizing and unfiltering work on this many rows at once, one in each byte of a vector.
#define WEIGHT_BITS 14  // A filter's weights add up to 1 << WEIGHT_BITS.
#define DCT_BITS 5      // The inverse DCT keeps this many bits of fraction, which leaves room for levels of +-1024.

// A block's levels stay in that room if its coefficients times their quantisers add up to no more than this.
#define SAFE_SUM 3500

// The inverse DCT's constants, as fractions of 1 << 15. They are sqrt(2) - 1, 2 cos(pi/8) - 1 and 2 sin(pi/8).
enum { TAN_PI_8 = 13573, COS_PI_8 = 27779, SIN_PI_8 = 25080 };

// Half of each of JFIF's factors for colour, as fractions of 1 << 15.
enum { RED_FROM_CR = 22970, GREEN_FROM_CB = 5638, GREEN_FROM_CR = 11700, BLUE_FROM_CB = 29032 };

// A coefficient is multiplied by the first and then by the second, a fraction of 1 << 15, which holds all of the
// factors that can be taken out of the inverse DCT.
typedef struct {
    int16_t quantisers[BLOCK], factors[BLOCK];
} Scales;

// Blocks that lie side by side in a plane, in pairs.
typedef struct {
    const int16_t *blocks;
    size_t to_partner, to_next_pair;
    int pairs;
} BlockRow;

// Output n is the sum of `count` weights from weights[n * count] on, each times an input from firsts[n] on.
typedef struct {
    const int32_t *firsts;
    const int16_t *weights;  // One more may be read at the end.
    int count, outputs;
} Taps;

typedef struct Routines {
    const char *name;
    // Both are false at any irregularity. The blocks must be zeros beforehand.
    bool (*read_mcus)(Scan *scan, int count, int16_t *blocks);
    bool (*skip_mcus)(Scan *scan, int count);
    // Both read a scan's part of some blocks, within one restart interval. They are false at any irregularity.
    bool (*read_band)(Band *band, Stream *stream, Blocks blocks);
    bool (*refine_band)(Band *band, Stream *stream, Blocks blocks);
    // Moves each coefficient whose correction is set away from zero, by this bit.
    void (*correct)(Blocks blocks, int bit);
    // Turns each block into side x side pixels, where `side` is 8, 4 or 2. Each is the mean of those that it covers.
    // Returns whether all blocks are within SAFE_SUM.
    bool (*inverse_dct)(BlockRow row, const Scales *scales, int side, uint8_t *to, size_t stride);
    // Makes each output row from input rows, all `width` bytes long.
    void (*blend_rows)(const uint8_t *from, size_t from_stride, int width, Taps taps, uint8_t *to, size_t to_stride);
    // The input's rows and columns are both multiples of STRIP.
    void (*transpose)(const uint8_t *from, size_t from_stride, int rows, int columns, uint8_t *to, size_t to_stride);
    // See `unfilter_columns` below.
    void (*unfilter)(uint8_t *columns, int count, int pixel_size, const uint8_t *filters);
    // See `enlarge_row` below.
    void (*enlarge)(const uint8_t *nearest, const uint8_t *next, int count, bool widen, uint16_t *sums, uint8_t *to);
    // The count is a multiple of STRIP.
    void (*ycc_to_rgb)(const uint8_t *const *ycc, uint8_t *const *rgb, int count);
} Routines;

extern const Routines PLAIN_ROUTINES;
// The AVX2 routines where the processor has them, and otherwise the plain ones.
const Routines *fastest_routines(void);

ALWAYS_INLINE uint8_t clamp_level(int16_t level) { return (uint8_t)(level < 0 ? 0 : level > 255 ? 255 : level); }

ALWAYS_INLINE bool has_safe_sum(const int16_t *block, const Scales *scales) {
    uint32_t sum = 0;
    for (int k = 0; k < BLOCK; k++)
        sum += (uint32_t)((int16_t)(block[k] < 0 ? -block[k] : block[k]) * scales->quantisers[k]);
    return sum <= SAFE_SUM << (DCT_BITS - 2);
}

// Compilers vectorise the loops below well, so both sets of routines are made from the same source.

// Interpolates halved colour as libjpeg does: 3/4 of the nearest sample and 1/4 of the next, down and then across. It
// works in whole vectors, and `sums` has room for two more.
ALWAYS_INLINE void enlarge_row(const uint8_t *restrict nearest, const uint8_t *restrict next, int count, bool widen,
                               uint16_t *restrict sums, uint8_t *restrict to) {
    size_t padded = round_up((size_t)count, STRIP / 2);
    for (size_t x = 0; x < padded; x++) sums[1 + x] = (uint16_t)(3 * nearest[x] + next[x]);
    sums[0] = sums[1];
    sums[1 + count] = sums[count];
    for (size_t x = 0; !widen && x < padded; x++) to[x] = (uint8_t)((uint16_t)(sums[1 + x] + 2) >> 2);
    for (size_t x = 0; widen && x < padded; x++) {
        to[2 * x] = (uint8_t)((uint16_t)(3 * sums[1 + x] + sums[x] + 8) >> 4);
        to[2 * x + 1] = (uint8_t)((uint16_t)(3 * sums[1 + x] + sums[2 + x] + 7) >> 4);
    }
}

enum { FILTER_NONE, FILTER_LEFT, FILTER_ABOVE, FILTER_MEAN, FILTER_PAETH };

ALWAYS_INLINE uint8_t distance(uint8_t a, uint8_t b) { return (uint8_t)((a > b ? a : b) - (a < b ? a : b)); }
ALWAYS_INLINE uint8_t all_if(bool condition) { return condition ? 0xFF : 0; }
ALWAYS_INLINE uint8_t choose(uint8_t mask, uint8_t a, uint8_t b) { return (uint8_t)((a & mask) | (b & ~mask)); }

// The neighbour that is nearest to left + above - corner, worked out in single bytes.
ALWAYS_INLINE uint8_t paeth(uint8_t left, uint8_t above, uint8_t corner) {
    uint8_t to_left = distance(above, corner), to_above = distance(left, corner);
    uint8_t on_one_side = all_if(left >= corner) ^ all_if(above < corner);  // The corner cannot win then.
    uint8_t to_corner = distance(to_left, to_above) | on_one_side, nearer = to_left < to_above ? to_left : to_above;
    return choose(all_if(nearer <= to_corner), choose(all_if(to_left <= to_above), left, above), corner);
}

ALWAYS_INLINE void unfilter_column(uint8_t *restrict column, const uint8_t *restrict left,
                                   const uint8_t *restrict above, const uint8_t *restrict corner,
                                   const uint8_t *restrict filters) {
    for (int row = 0; row < STRIP; row++) {
        uint8_t mean = (uint8_t)((left[row] & above[row]) + ((left[row] ^ above[row]) >> 1));
        column[row] += (all_if(filters[row] == FILTER_LEFT) & left[row]) |
                       (all_if(filters[row] == FILTER_ABOVE) & above[row]) |
                       (all_if(filters[row] == FILTER_MEAN) & mean) |
                       (all_if(filters[row] == FILTER_PAETH) & paeth(left[row], above[row], corner[row]));
    }
}

// Undoes the PNG filters of a transposed strip in which each row lags one pixel behind the row above it. All that a
// column depends on then lies in earlier columns. Two pixels' columns of zeros and one more byte come before the first.
ALWAYS_INLINE void unfilter_columns(uint8_t *columns, int count, int pixel_size, const uint8_t *filters) {
    ptrdiff_t back = pixel_size * STRIP;
    for (uint8_t *column = columns; column < columns + (size_t)count * STRIP; column += STRIP)
        unfilter_column(column, column - back, column - back - 1, column - 2 * back - 1, filters);
}

#endif
