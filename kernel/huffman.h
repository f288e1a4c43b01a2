// Decodes Huffman-coded coefficients into blocks. This is most of the time that a JPEG takes.
//
// Each look-up has to wait for the one before, so the aim is few of them, and little else in between. One look-up
// gives up to two coefficients, and one branch covers the end of a block and every special case.

#ifndef HUFFMAN_H
#define HUFFMAN_H

#include <string.h>

#include "stream.h"

#define AC_BITS 11  // Larger tables fall out of the L1 cache, and take long to build.
#define DC_BITS 8

// Added to a step's `last`, these send it out of the loop over a block. Bit 6 of the new place then tells a regular
// end (63, or 128 to 191) from all that needs a second look.
enum { LONG_CODE = 64, ENDS_BLOCK = 128 };

#define END_OF_BLOCK 0x00
#define SIXTEEN_ZEROS 0xF0
#define LARGEST_AC_SIZE 10

// The symbols that a scan may use. A symbol's low half counts its value's bits, and its high half the zeros before it.
typedef struct {
    bool is_dc;
    bool is_progressive;  // A symbol with no value then ends a run of blocks, whose length is its step's value.
    int largest_size;
} Alphabet;

#define DC_ALPHABET ((Alphabet){.is_dc = true, .largest_size = 11})

// What the next few bits mean: one or two symbols, with their values.
typedef struct {
    unsigned bits;         // They may exceed the index, since the last value needs only its sign there.
    unsigned first, last;  // The values lie this many places on in the zigzag order. A lone value is both.
    int first_value;
    unsigned last_offset;  // The last value is this plus all of the step's bits, read as a 16-bit number.
} Step;

// Each field has its own array, so that the two which the next look-up waits for stay in the cache.
typedef struct {
    uint8_t bits[1 << AC_BITS], last[1 << AC_BITS], first[1 << AC_BITS];
    int8_t first_value[1 << AC_BITS];
    uint16_t last_offset[1 << AC_BITS];
    uint8_t first_bits[1 << AC_BITS];
} Steps;

// For the codes that are too long for a table.
typedef struct {
    Alphabet alphabet;
    uint16_t limits[16];  // Sixteen bits that are below limits[n] start with a code of n + 1 bits or fewer.
    int offsets[16];      // A code of n + 1 bits plus offsets[n] is its symbol's index.
    uint8_t counts[16], symbols[256];  // These are copied from the file, so that the next file can be compared.
} Code;

typedef struct {
    Steps ac_steps, dc_steps;
    Code dc, ac;
} Tables;

// The one scan of a baseline file.
typedef struct {
    Stream stream;
    int mcu_blocks;
    struct {
        const Tables *tables;
        int *prediction;
    } blocks[MAX_MCU_BLOCKS];
    int predictions[3];  // A DC coefficient is coded as its difference from the component's last one.
    Tables tables[3];
} Scan;

// Where each coefficient of the zigzag order lies in a block. Blocks are held transposed, which saves the inverse DCT
// one transpose. Places beyond the block's end lead to the DC coefficient, which is stored last.
extern const uint8_t ZIGZAG[256];

// NULL unless the markers in the scan are as the frame says.
Scan *open_scan(Workspace *workspace, const Frame *frame);

void build_code(CodeList list, Alphabet alphabet, Code *code);
void build_steps(const Code *code, Steps *steps);
// The symbol whose code is at the word's top, with that code's length. It is -1 if there is none.
int find_symbol(const Code *code, uint64_t word, int *length);
// A step of one symbol for a code that its table lacks. It has no bits if the code is invalid.
Step long_step(const Code *code, uint64_t word);

ALWAYS_INLINE Step step_at(const Steps *steps, size_t index) {
    return (Step){steps->bits[index], steps->first[index], steps->last[index], steps->first_value[index],
                  steps->last_offset[index]};
}

// Consumes the step's bits, and returns its last value.
ALWAYS_INLINE int16_t consume(Bits *bits, Step step) {
    int16_t value = (int16_t)((bits->word >> ((0 - step.bits) & 63)) + step.last_offset);
    drop(bits, step.bits);
    return value;
}

ALWAYS_INLINE size_t take_step(Bits *bits, Step step, size_t place, bool keep, int16_t *block) {
    int16_t last_value = consume(bits, step);
    if (keep) block[ZIGZAG[place + step.first]] = (int16_t)step.first_value;
    if (keep) block[ZIGZAG[place + step.last]] = last_value;
    return place + step.last;
}

// Reads the 63 coefficients after the first. Without `keep` they are only checked.
ALWAYS_INLINE bool read_ac(const Stream *stream, Bits *bits, const Tables *tables, bool keep, int16_t *block) {
    const Steps *steps = &tables->ac_steps;
    for (size_t place = 0;;) {  // This is the place of the last coefficient that was read.
        size_t index;
        do {
            index = bits->word >> (64 - AC_BITS);
            if ((place = take_step(bits, step_at(steps, index), place, keep, block)) >= BLOCK - 1) break;
            // A step from a table has 20 bits at most, so one refill serves two. The look-up does not wait for it.
            index = bits->word >> (64 - AC_BITS);
            refill(bits);
        } while ((place = take_step(bits, step_at(steps, index), place, keep, block)) < BLOCK - 1);
        if (!RARELY(place & BLOCK)) return true;

        // The step ran past the block, or its code is not in the table.
        Step step = step_at(steps, index);
        place -= step.last;
        if (step.bits) {
            // If the first symbol filled the block, the rest belongs to the next one. Any other overrun is a fault.
            *bits = bits_at(stream, position_of(stream, *bits) - step.bits + steps->first_bits[index]);
            return place + step.first == BLOCK - 1;
        }
        refill(bits);
        place = take_step(bits, long_step(&tables->ac, bits->word), place, keep, block);
        if (place >= BLOCK - 1) return !(place & BLOCK);
        refill(bits);
    }
}

// Adds the next difference to a DC coefficient, and leaves enough bits for a step.
ALWAYS_INLINE bool read_dc(Bits *bits, const Steps *steps, const Code *code, int *level) {
    Step step = step_at(steps, bits->word >> (64 - DC_BITS));
    refill(bits);
    if (RARELY(!step.bits)) {
        step = long_step(code, bits->word);
        *level += consume(bits, step);
        refill(bits);
        return step.bits != 0;
    }
    *level += consume(bits, step);
    return true;
}

ALWAYS_INLINE bool read_block(const Stream *stream, Bits *bits, const Tables *tables, int *prediction, bool keep,
                              int16_t *block) {
    int level = *prediction;
    if (RARELY(!read_dc(bits, &tables->dc_steps, &tables->dc, &level))) return false;
    *prediction = level;
    if (RARELY(level < -2048 || level > 2047 || !read_ac(stream, bits, tables, keep, block))) return false;
    if (keep) block[0] = (int16_t)level;
    return true;
}

ALWAYS_INLINE bool read_or_skip_mcus(Scan *scan, int count, bool keep, int16_t *blocks) {
    Stream *stream = &scan->stream;
    Bits bits = bits_at(stream, stream->position);
    for (; count > 0; count--, stream->mcus_to_restart--) {
        if (RARELY(stream->mcus_to_restart == 0)) {
            stream->position = position_of(stream, bits);
            if (!restart(stream)) return false;
            memset(scan->predictions, 0, sizeof scan->predictions);
            bits = bits_at(stream, stream->position);
        }
        for (int n = 0; n < scan->mcu_blocks; n++) {
            if (!read_block(stream, &bits, scan->blocks[n].tables, scan->blocks[n].prediction, keep, blocks))
                return false;
            if (keep) blocks += BLOCK;
        }
    }
    stream->position = position_of(stream, bits);
    return true;
}

#endif
