// The routines for x86-64 processors with AVX2 and BMI2. Their twins in plain.c explain what they compute.

#include "routines.h"

#ifdef AVX2

#define HELPER AVX2 ALWAYS_INLINE

typedef __m256i Vector;

HELPER Vector load(const void *from) { return _mm256_loadu_si256(from); }
HELPER Vector load_halves(const void *low, const void *high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128(low)), _mm_loadu_si128(high), 1);
}
HELPER Vector load_twice(const void *from) { return _mm256_broadcastsi128_si256(_mm_loadu_si128(from)); }
HELPER void store(void *to, Vector bytes) { _mm256_storeu_si256(to, bytes); }
HELPER Vector add(Vector a, Vector b) { return _mm256_add_epi16(a, b); }
HELPER Vector sub(Vector a, Vector b) { return _mm256_sub_epi16(a, b); }
HELPER Vector times(Vector a, int16_t fraction) { return _mm256_mulhrs_epi16(a, _mm256_set1_epi16(fraction)); }

AVX2 static bool read_mcus(Scan *scan, int count, int16_t *blocks) {
    return read_or_skip_mcus(scan, count, true, blocks);
}
AVX2 static bool skip_mcus(Scan *scan, int count) { return read_or_skip_mcus(scan, count, false, NULL); }
AVX2 static bool read_band(Band *band, Stream *stream, Blocks blocks) {
    return read_first_blocks(band, stream, blocks);
}
AVX2 static bool refine_band(Band *band, Stream *stream, Blocks blocks) {
    return read_refining_blocks(band, stream, blocks);
}

// Each coefficient's bit in its block's mask.
static const int16_t MASK_BITS[BLOCK] = {
    63, 61, 60, 54, 53, 43, 42, 28, 62, 59, 55, 52, 44, 41, 29, 27, 58, 56, 51, 45, 40, 30,
    26, 15, 57, 50, 46, 39, 31, 25, 16, 14, 49, 47, 38, 32, 24, 17, 13, 6,  48, 37, 33, 23,
    18, 12, 7,  5,  36, 34, 22, 19, 11, 8,  4,  1,  35, 21, 20, 10, 9,  3,  2,  0,
};

// AMD's Zen 1 and 2 take a few cycles for each bit that pdep deposits. That is about what the plain loop takes.
AVX2 static void correct(Blocks blocks, int bit) {
    Vector bytes[4], bits[4], step = _mm256_set1_epi16((int16_t)(1 << bit));
    for (int n = 0; n < 4; n++) {
        Vector numbers = load(MASK_BITS + 16 * n), in_byte = _mm256_and_si256(numbers, _mm256_set1_epi16(7));
        bytes[n] = _mm256_srli_epi16(numbers, 3);
        bits[n] = _mm256_shuffle_epi8(_mm256_set1_epi64x((int64_t)0x8040201008040201u), in_byte);
        bits[n] = _mm256_and_si256(bits[n], _mm256_set1_epi16(0xFF));
    }
    for (int block = 0; block < blocks.count; block++) {
        Vector mask = _mm256_set1_epi64x((int64_t)_pdep_u64(blocks.corrections[block], blocks.corrected[block]));
        for (int n = 0; n < 4; n++) {
            int16_t *coefficients = blocks.coefficients + (size_t)block * BLOCK + 16 * n;
            Vector is_set = _mm256_and_si256(_mm256_shuffle_epi8(mask, bytes[n]), bits[n]), old = load(coefficients);
            store(coefficients, add(old, _mm256_sign_epi16(_mm256_sign_epi16(step, is_set), old)));
        }
    }
}

// A vector holds one row of two blocks.
HELPER void dct_8(Vector *v) {
    Vector sum04 = add(v[0], v[4]), gap04 = sub(v[0], v[4]), sum26 = add(v[2], v[6]), gap26 = sub(v[2], v[6]);
    Vector sum17 = add(v[1], v[7]), gap17 = sub(v[1], v[7]), sum53 = add(v[5], v[3]), gap53 = sub(v[5], v[3]);
    Vector turned = add(sub(gap26, sum26), times(gap26, TAN_PI_8)), across = sub(sum17, sum53);
    Vector even0 = add(sum04, sum26), even1 = add(gap04, turned), even2 = sub(gap04, turned), even3 = sub(sum04, sum26);
    Vector odd0 = add(sum17, sum53);
    Vector odd1 = add(sub(gap17, odd0), sub(times(gap17, COS_PI_8), times(gap53, SIN_PI_8)));
    Vector odd2 = sub(add(across, times(across, TAN_PI_8)), odd1);
    Vector odd3 = sub(add(add(gap53, times(gap53, COS_PI_8)), times(gap17, SIN_PI_8)), odd2);
    v[0] = add(even0, odd0), v[7] = sub(even0, odd0);
    v[1] = add(even1, odd1), v[6] = sub(even1, odd1);
    v[2] = add(even2, odd2), v[5] = sub(even2, odd2);
    v[3] = add(even3, odd3), v[4] = sub(even3, odd3);
}

HELPER void dct_4(Vector *v) {
    Vector first = sub(v[1], v[7]), second = sub(v[2], v[6]), third = sub(v[3], v[5]);
    Vector even0 = add(v[0], second), odd0 = add(first, times(third, TAN_PI_8));
    Vector even1 = sub(v[0], second), odd1 = sub(times(first, TAN_PI_8), third);
    v[0] = add(even0, odd0), v[3] = sub(even0, odd0);
    v[1] = add(even1, odd1), v[2] = sub(even1, odd1);
    v[4] = v[5] = v[6] = v[7] = _mm256_setzero_si256();
}

HELPER void dct_2(Vector *v) {
    Vector odd = add(add(v[1], v[3]), add(v[5], v[7]));
    v[1] = sub(v[0], odd), v[0] = add(v[0], odd);
    v[2] = v[3] = v[4] = v[5] = v[6] = v[7] = _mm256_setzero_si256();
}

HELPER void dct(Vector *v, int side) { side == 8 ? dct_8(v) : side == 4 ? dct_4(v) : dct_2(v); }

HELPER void interleave_words(const Vector *from, Vector *to) {
    for (int n = 0; n < 4; n++) {
        to[2 * n] = _mm256_unpacklo_epi16(from[n], from[4 + n]);
        to[2 * n + 1] = _mm256_unpackhi_epi16(from[n], from[4 + n]);
    }
}

// `rows` has eight bytes each of the first block's upper and lower row, then the same of the second block.
HELPER void store_two_rows(Vector rows, int side, uint8_t *to, size_t stride) {
    __m128i left = _mm256_castsi256_si128(rows), right = _mm256_extracti128_si256(rows, 1), upper, lower;
    if (side == 8) upper = _mm_unpacklo_epi64(left, right), lower = _mm_unpackhi_epi64(left, right);
    else if (side == 4) upper = _mm_unpacklo_epi32(left, right), lower = _mm_unpackhi_epi32(left, right);
    else upper = _mm_unpacklo_epi16(left, right), lower = _mm_unpackhi_epi16(left, right);
    memcpy(to, &upper, 2 * (size_t)side);
    memcpy(to + stride, &lower, 2 * (size_t)side);
}

HELPER bool inverse_dcts(BlockRow row, const Scales *scales, int side, uint8_t *to, size_t stride) {
    Vector limit = _mm256_set1_epi32(SAFE_SUM << (DCT_BITS - 2)), largest = limit;
    for (int pair = 0; pair < row.pairs; pair++, row.blocks += row.to_next_pair, to += 2 * side) {
        Vector one[8], other[8], sums = _mm256_setzero_si256();
        for (int y = 0; y < 8; y++) {
            Vector coefficients = load_halves(row.blocks + 8 * y, row.blocks + row.to_partner + 8 * y);
            Vector quantisers = load_twice(scales->quantisers + 8 * y);
            sums = _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_abs_epi16(coefficients), quantisers));
            one[y] = _mm256_mullo_epi16(coefficients, quantisers);
            one[y] = _mm256_mulhrs_epi16(one[y], load_twice(scales->factors + 8 * y));
        }
        sums = _mm256_add_epi32(sums, _mm256_shuffle_epi32(sums, _MM_SHUFFLE(1, 0, 3, 2)));
        sums = _mm256_add_epi32(sums, _mm256_shuffle_epi32(sums, _MM_SHUFFLE(2, 3, 0, 1)));
        largest = _mm256_max_epu32(largest, sums);
        dct(one, side);
        interleave_words(one, other);
        interleave_words(other, one);
        interleave_words(one, other);
        other[0] = add(other[0], _mm256_set1_epi16(257 << (DCT_BITS - 1)));
        dct(other, side);
        for (int y = 0; y < side; y += 2) {
            Vector upper = _mm256_srai_epi16(other[y], DCT_BITS), lower = _mm256_srai_epi16(other[y + 1], DCT_BITS);
            store_two_rows(_mm256_packus_epi16(upper, lower), side, to + y * stride, stride);
        }
    }
    return _mm256_movemask_epi8(_mm256_cmpeq_epi32(largest, limit)) == -1;
}

AVX2 static bool inverse_dct(BlockRow row, const Scales *scales, int side, uint8_t *to, size_t stride) {
    if (side == 8) return inverse_dcts(row, scales, 8, to, stride);
    if (side == 4) return inverse_dcts(row, scales, 4, to, stride);
    return inverse_dcts(row, scales, 2, to, stride);
}

// Adds two rows' products to the sums. Each multiplication takes one byte from either row.
HELPER void add_products(Vector *sums, Vector upper, Vector lower, Vector weights) {
    Vector zero = _mm256_setzero_si256();
    Vector halves[2] = {_mm256_unpacklo_epi8(upper, lower), _mm256_unpackhi_epi8(upper, lower)};
    for (int n = 0; n < 2; n++, sums += 2) {
        sums[0] = _mm256_add_epi32(sums[0], _mm256_madd_epi16(_mm256_unpacklo_epi8(halves[n], zero), weights));
        sums[1] = _mm256_add_epi32(sums[1], _mm256_madd_epi16(_mm256_unpackhi_epi8(halves[n], zero), weights));
    }
}

HELPER void blend_piece(const uint8_t *from, size_t stride, const int16_t *weights, int taps, uint8_t *restrict to) {
    Vector half = _mm256_set1_epi32(1 << (WEIGHT_BITS - 1)), sums[4] = {half, half, half, half};
    for (int tap = 0; tap < taps; tap += 2, from += 2 * stride) {
        int32_t two_weights;
        memcpy(&two_weights, weights + tap, sizeof two_weights);
        Vector lower = tap + 1 < taps ? load(from + stride) : _mm256_setzero_si256();
        add_products(sums, load(from), lower, _mm256_set1_epi32(two_weights));
    }
    for (int n = 0; n < 4; n++) sums[n] = _mm256_srai_epi32(sums[n], WEIGHT_BITS);
    store(to, _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]), _mm256_packs_epi32(sums[2], sums[3])));
}

HELPER void blend(const uint8_t *from, size_t from_stride, int width, Taps taps, int count, uint8_t *to,
                  size_t to_stride) {
    for (int n = 0; n < taps.outputs; n++, to += to_stride) {
        const uint8_t *first = from + taps.firsts[n] * from_stride;
        const int16_t *weights = taps.weights + (size_t)n * count;
        for (int x = 0; x < width - STRIP; x += STRIP) blend_piece(first + x, from_stride, weights, count, to + x);
        // The last piece overlaps the one before, so that nothing is read beyond the row.
        blend_piece(first + width - STRIP, from_stride, weights, count, to + width - STRIP);
    }
}

AVX2 static void blend_rows(const uint8_t *from, size_t from_stride, int width, Taps taps, uint8_t *to,
                            size_t to_stride) {
    if (width < STRIP) PLAIN_ROUTINES.blend_rows(from, from_stride, width, taps, to, to_stride);
    // The commonest counts get loops of their own, which the compiler unrolls.
    else if (taps.count == 2) blend(from, from_stride, width, taps, 2, to, to_stride);
    else if (taps.count == 3) blend(from, from_stride, width, taps, 3, to, to_stride);
    else if (taps.count == 4) blend(from, from_stride, width, taps, 4, to, to_stride);
    else blend(from, from_stride, width, taps, taps.count, to, to_stride);
}

HELPER void interleave_bytes(const Vector *from, Vector *to) {
    for (int n = 0; n < 8; n++) {
        to[2 * n] = _mm256_unpacklo_epi8(from[n], from[8 + n]);
        to[2 * n + 1] = _mm256_unpackhi_epi8(from[n], from[8 + n]);
    }
}

AVX2 static void transpose(const uint8_t *from, size_t from_stride, int rows, int columns, uint8_t *to,
                           size_t to_stride) {
    for (int y = 0; y < rows; y += STRIP) {
        for (int x = 0; x < columns; x += 16) {
            Vector one[16], other[16];
            const uint8_t *row = from + y * from_stride + x;
            for (int n = 0; n < 16; n++, row += from_stride) one[n] = load_halves(row, row + 16 * from_stride);
            for (int round = 0; round < 2; round++) interleave_bytes(one, other), interleave_bytes(other, one);
            for (int n = 0; n < 16; n++) store(to + (x + n) * to_stride + y, one[n]);
        }
    }
}

AVX2 static void enlarge(const uint8_t *nearest, const uint8_t *next, int count, bool widen, uint16_t *sums,
                         uint8_t *to) {
    enlarge_row(nearest, next, count, widen, sums, to);
}

AVX2 static void unfilter(uint8_t *columns, int count, int pixel_size, const uint8_t *filters) {
    unfilter_columns(columns, count, pixel_size, filters);
}

// Each input byte is the high byte of a word.
HELPER void convert_words(Vector luma, Vector cb, Vector cr, Vector *rgb) {
    Vector middle = _mm256_set1_epi16(128 * 128), y = add(_mm256_srli_epi16(luma, 2), _mm256_set1_epi16(32));
    Vector u = sub(_mm256_srli_epi16(cb, 1), middle), v = sub(_mm256_srli_epi16(cr, 1), middle);
    rgb[0] = _mm256_srai_epi16(add(y, times(v, RED_FROM_CR)), 6);
    rgb[1] = _mm256_srai_epi16(sub(sub(y, times(u, GREEN_FROM_CB)), times(v, GREEN_FROM_CR)), 6);
    rgb[2] = _mm256_srai_epi16(add(y, times(u, BLUE_FROM_CB)), 6);
}

AVX2 static void ycc_to_rgb(const uint8_t *const *ycc, uint8_t *const *rgb, int count) {
    for (int x = 0; x < count; x += STRIP) {
        Vector zero = _mm256_setzero_si256(), y = load(ycc[0] + x), u = load(ycc[1] + x), v = load(ycc[2] + x);
        Vector low[3], high[3];
        convert_words(_mm256_unpacklo_epi8(zero, y), _mm256_unpacklo_epi8(zero, u), _mm256_unpacklo_epi8(zero, v), low);
        convert_words(_mm256_unpackhi_epi8(zero, y), _mm256_unpackhi_epi8(zero, u), _mm256_unpackhi_epi8(zero, v),
                      high);
        for (int n = 0; n < 3; n++) store(rgb[n] + x, _mm256_packus_epi16(low[n], high[n]));
    }
}

static const Routines AVX2_ROUTINES = {
    "avx2",      read_mcus,  skip_mcus, read_band, refine_band, correct,
    inverse_dct, blend_rows, transpose, unfilter,  enlarge,     ycc_to_rgb,
};

const Routines *fastest_routines(void) { return has_avx2() ? &AVX2_ROUTINES : &PLAIN_ROUTINES; }

#else

const Routines *fastest_routines(void) { return &PLAIN_ROUTINES; }

#endif
