// Decodes a progressive JPEG's scans of AC coefficients. Each has one band of the zigzag order, for one component.
//
// A band's first scan is coded much as a baseline file is. Each later one refines it by one bit: its symbols place the
// coefficients that stop being zero, and between them comes a correction bit for each that was not zero before. So each
// block has a mask of its non-zero places, in which place k is bit 63 - k. All corrections that lie between two symbols
// are then read in one step, and a block's are applied together.

#ifndef BANDS_H
#define BANDS_H

#include "huffman.h"

#define REFINING_BITS 9
#define MOST_QUICK_CORRECTIONS 45  // With a symbol, they leave enough of a word for the next look-up.

// What the next few bits of a refining scan mean.
typedef struct {
    uint8_t advance[1 << REFINING_BITS];  // A new coefficient takes this many zeros. It is LONG_CODE for all else.
    uint8_t bits[1 << REFINING_BITS];     // They count the code and any sign, or are 0 for a code that is too long.
    int16_t value[1 << REFINING_BITS];    // This is the coefficient. For all else it is the symbol.
} Refinements;

// For each byte of a mask: its set bits, from the highest down.
typedef struct {
    uint8_t numbers[256][8], counts[256];
} SetBits;

typedef struct {
    int first, last, low_bit;
    int empty_blocks;  // So many more blocks have no symbols.
    Code code;
    union {
        struct {
            Steps steps;
            uint8_t order[256];  // This is ZIGZAG, moved so that the band ends at 63.
        };
        struct {
            Refinements refinements;
            const SetBits *set_bits;
        };
    };
} Band;

// Blocks that lie side by side, with one item of each other array for each.
typedef struct {
    int16_t *coefficients;
    uint64_t *masks;
    uint64_t *corrected;    // A refining scan leaves the part of the mask that it has corrections for,
    uint64_t *corrections;  // and those bits, with the last one lowest.
    int count;
} Blocks;

// Each place's bit in a mask. Places beyond the block's end have none.
extern const uint64_t PLACE_BITS[256];

ALWAYS_INLINE int16_t take_first_step(const Band *band, Bits *bits, Step step, size_t *place, uint64_t *mask,
                                      int16_t *block) {
    int16_t last_value = consume(bits, step);
    size_t first = *place + step.first;
    *place += step.last;
    block[band->order[first]] = (int16_t)((unsigned)step.first_value << band->low_bit);
    block[band->order[*place]] = (int16_t)((unsigned)last_value << band->low_bit);
    *mask |= PLACE_BITS[first] | PLACE_BITS[*place];
    return last_value;
}

// Reads one block as `read_ac` does. Returns how many blocks end with it, or 0 at a fault.
ALWAYS_INLINE int read_first_bits(const Band *band, const Stream *stream, Bits *bits, uint64_t *mask, int16_t *block) {
    const Steps *steps = &band->steps;
    for (size_t place = (size_t)(band->first - band->last + BLOCK - 2);;) {
        size_t index = bits->word >> (64 - AC_BITS);
        int value;
        for (;;) {
            refill(bits);
            value = take_first_step(band, bits, step_at(steps, index), &place, mask, block);
            if (place >= BLOCK - 1) break;
            index = bits->word >> (64 - AC_BITS);
            value = take_first_step(band, bits, step_at(steps, index), &place, mask, block);
            if (place >= BLOCK - 1) break;
            index = bits->word >> (64 - AC_BITS);
        }
        if (!RARELY(place & BLOCK)) return place & ENDS_BLOCK ? value : 1;

        Step step = step_at(steps, index);
        place -= step.last;
        if (step.bits) {
            *bits = bits_at(stream, position_of(stream, *bits) - step.bits + steps->first_bits[index]);
            return place + step.first == BLOCK - 1;
        }
        refill(bits);
        int length;
        if (find_symbol(&band->code, bits->word, &length) == SIXTEEN_ZEROS) {
            drop(bits, (uint64_t)length);
            if ((place += 16) >= BLOCK - 1) return place == BLOCK - 1;
            continue;
        }
        value = take_first_step(band, bits, long_step(&band->code, bits->word), &place, mask, block);
        if (place >= BLOCK - 1) return place & BLOCK ? 0 : place & ENDS_BLOCK ? value : 1;
    }
}

ALWAYS_INLINE bool read_first_blocks(Band *restrict band, Stream *stream, Blocks blocks) {
    Bits bits = bits_at(stream, stream->position);
    int n = band->empty_blocks;
    while (n < blocks.count) {
        uint64_t mask = 0;
        int ended = read_first_bits(band, stream, &bits, &mask, blocks.coefficients + (size_t)n * BLOCK);
        if (RARELY(!ended)) return false;
        blocks.masks[n] |= mask << (BLOCK - 1 - band->last);
        n += ended;
    }
    band->empty_blocks = n - blocks.count;
    stream->position = position_of(stream, bits);
    return true;
}

// Writes the numbers of a mask's set bits from the highest down, and up to eight more bytes. Returns the list's end.
ALWAYS_INLINE uint8_t *list_bits(const SetBits *set_bits, uint64_t mask, uint8_t *to) {
    for (int n = 7; n >= 0; n--) {
        uint8_t byte = (uint8_t)(mask >> 8 * n);
        uint64_t numbers;
        memcpy(&numbers, set_bits->numbers[byte], sizeof numbers);
        numbers += (uint64_t)n * 0x0808080808080808u;
        memcpy(to, &numbers, sizeof numbers);
        to += set_bits->counts[byte];
    }
    return to;
}

// Appends up to 63 bits to a block's corrections.
ALWAYS_INLINE void take_corrections(Bits *bits, uint64_t count, uint64_t *corrections) {
    if (RARELY(count > 32)) {
        *corrections = *corrections << 32 | take_bits(bits, 32);
        count -= 32;
    }
    *corrections = *corrections << count | take_bits(bits, count);
}

// Reads a symbol of a refining scan. Returns -1 if it is invalid.
ALWAYS_INLINE int take_symbol(const Band *band, Bits *bits) {
    size_t index = bits->word >> (64 - REFINING_BITS);
    int length = band->refinements.bits[index], symbol = band->refinements.value[index];
    if (RARELY(!length || band->refinements.advance[index] != LONG_CODE))
        symbol = find_symbol(&band->code, bits->word, &length);
    drop(bits, (uint64_t)length);
    return symbol;
}

// Reads one block's symbols, and the corrections between them. `passed` is then the last bit that they have covered.
// Returns how many blocks end with it, or 0 at a fault.
ALWAYS_INLINE int read_next_bits(const Band *band, Bits *bits, uint64_t zero_mask, uint64_t *mask, size_t *passed,
                                 uint64_t *corrections, int16_t *block) {
    const Refinements *table = &band->refinements;
    uint8_t zeros[BLOCK + 8];
    size_t zero_count = (size_t)(list_bits(band->set_bits, zero_mask, zeros) - zeros);
    for (size_t taken = 0;;) {
        for (;;) {
            size_t index = bits->word >> (64 - REFINING_BITS), advance = table->advance[index];
            refill(bits);
            if (taken + advance >= zero_count) break;
            size_t bit = zeros[taken + advance - 1], count = *passed - advance - bit;
            if (RARELY(count > MOST_QUICK_CORRECTIONS)) break;
            size_t length = table->bits[index] + count;
            *corrections = *corrections << count | (bits->word >> ((0 - length) & 63) & (((uint64_t)1 << count) - 1));
            drop(bits, length);
            block[ZIGZAG[BLOCK - 1 - bit]] = table->value[index];
            *mask |= (uint64_t)1 << bit;
            *passed = bit;
            taken += advance;
        }

        // The symbol ends the block, has no value or a long code, or reaches the last zero.
        int symbol = take_symbol(band, bits), run = symbol >> 4, size = symbol & 15;
        if (!size && symbol != SIXTEEN_ZEROS) return (1 << run) + (int)take_bits(bits, (uint64_t)run);
        if (size > 1 || (taken += 1 + (size_t)run) > zero_count) return 0;
        size_t bit = zeros[taken - 1];
        if (size) {
            block[ZIGZAG[BLOCK - 1 - bit]] = (int16_t)(((int)take_bits(bits, 1) * 2 - 1) * (1 << band->low_bit));
            *mask |= (uint64_t)1 << bit;
        }
        take_corrections(bits, *passed - bit - 1 - (size_t)run, corrections);
        *passed = bit;
        if (bit == (size_t)(BLOCK - 1 - band->last)) return 1;
    }
}

ALWAYS_INLINE bool read_refining_blocks(Band *restrict band, Stream *stream, Blocks blocks) {
    uint64_t band_mask = (UINT64_MAX >> band->first) & (UINT64_MAX << (BLOCK - 1 - band->last));
    Bits bits = bits_at(stream, stream->position);
    int empty_blocks = band->empty_blocks;
    for (int n = 0; n < blocks.count; n++, empty_blocks--) {
        uint64_t mask = blocks.masks[n], corrected = mask & band_mask, corrections = 0;
        size_t passed = (size_t)(BLOCK - band->first);
        if (!empty_blocks) {
            int16_t *block = blocks.coefficients + (size_t)n * BLOCK;
            empty_blocks = read_next_bits(band, &bits, band_mask ^ corrected, &mask, &passed, &corrections, block);
            if (RARELY(!empty_blocks)) return false;
            blocks.masks[n] = mask;
        }
        take_corrections(&bits, count_bits(corrected & (((uint64_t)1 << passed) - 1)), &corrections);
        blocks.corrected[n] = corrected;
        blocks.corrections[n] = corrections;
        if (RARELY(has_overrun(stream, bits))) return false;
    }
    band->empty_blocks = empty_blocks;
    stream->position = position_of(stream, bits);
    return true;
}

#endif
