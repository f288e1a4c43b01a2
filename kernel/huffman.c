// Builds the look-up tables for the loops in huffman.h.

#include "huffman.h"

const uint8_t ZIGZAG[256] = {
    0,  8,  1,  2,  9,  16, 24, 17, 10, 3,  4,  11, 18, 25, 32, 40, 33, 26, 19, 12, 5,  6,
    13, 20, 27, 34, 41, 48, 56, 49, 42, 35, 28, 21, 14, 7,  15, 22, 29, 36, 43, 50, 57, 58,
    51, 44, 37, 30, 23, 31, 38, 45, 52, 59, 60, 53, 46, 39, 47, 54, 61, 62, 55, 63,
};

static const Step NO_STEP = {.first = LONG_CODE, .last = LONG_CODE};

// `leading` is the symbol's code and then one more bit, which is 0 where the value is negative.
static inline Step single_step(int symbol, Alphabet alphabet, int length, unsigned leading) {
    int zeros = symbol >> 4, size = symbol & 15;
    unsigned advance = 1 + (unsigned)zeros, least = ((leading & 1) - 1) & (1 - (1u << size));
    if (size > alphabet.largest_size) return NO_STEP;
    if (!size && !alphabet.is_dc) {
        // The progressive loop marks the place of each step as non-zero, so it takes sixteen zeros apart.
        if (alphabet.is_progressive ? symbol == SIXTEEN_ZEROS : symbol != SIXTEEN_ZEROS && symbol != END_OF_BLOCK)
            return NO_STEP;
        if (symbol != SIXTEEN_ZEROS) advance = 1 + ENDS_BLOCK;
        if (alphabet.is_progressive) size = zeros, least = 1u << zeros;
    }
    return (Step){
        .bits = (uint8_t)(length + size),
        .first = advance,
        .last = advance,
        .last_offset = (uint16_t)(least - (leading >> 1 << size)),
    };
}

int find_symbol(const Code *code, uint64_t word, int *length) {
    uint16_t leading = (uint16_t)(word >> 48), passed = 0;
    for (int n = 0; n < 16; n++) passed += leading >= code->limits[n];
    *length = passed + 1;
    return passed == 16 ? -1 : code->symbols[(leading >> (15 - passed)) + code->offsets[passed]];
}

Step long_step(const Code *code, uint64_t word) {
    int length, symbol = find_symbol(code, word, &length);
    return symbol < 0 ? NO_STEP : single_step(symbol, code->alphabet, length, (unsigned)(word >> (63 - length)));
}

void build_code(CodeList list, Alphabet alphabet, Code *code) {
    code->alphabet = alphabet;
    memcpy(code->counts, list.counts, sizeof code->counts);
    memcpy(code->symbols, list.symbols, list.symbol_count);
    for (int n = 0, next = 0, index = 0; n < 16; n++, next *= 2) {
        code->offsets[n] = index - next;
        next += list.counts[n];
        index += list.counts[n];
        code->limits[n] = (uint16_t)(next << (15 - n));
    }
}

static void fill_steps(Steps *steps, int from, int to, Step step) {
    for (int index = from; index < to; index++) {
        steps->bits[index] = steps->first_bits[index] = (uint8_t)step.bits;
        steps->first[index] = steps->last[index] = (uint8_t)step.last;
        steps->first_value[index] = 0;
        steps->last_offset[index] = (uint16_t)step.last_offset;
    }
}

// Fills a table with one symbol to a step. `needs` receives how many of an index's bits decide its step.
static void build_singles(const Code *code, Steps *steps, uint8_t *needs) {
    int index_bits = code->alphabet.is_dc ? DC_BITS : AC_BITS, next = 0, index = 0, filled = 0;
    memset(needs, index_bits, (size_t)1 << index_bits);
    for (int length = 1; length < index_bits; length++, next *= 2) {
        for (int n = 0; n < code->counts[length - 1]; n++, next++, index++) {
            for (unsigned sign = 0; sign < 2; sign++) {
                Step step = single_step(code->symbols[index], code->alphabet, length, 2 * (unsigned)next + sign);
                int copies = 1 << (index_bits - length - 1);
                if (step.bits) memset(needs + filled, smaller((int)step.bits, length + 1), (size_t)copies);
                fill_steps(steps, filled, filled + copies, step);
                filled += copies;
            }
        }
    }
    fill_steps(steps, filled, 1 << index_bits, NO_STEP);
}

// Adds a second symbol to each step whose index has room for it.
static void add_seconds(Steps *restrict steps, const Steps *restrict singles, const uint8_t *needs) {
    for (int index = 0; index < 1 << AC_BITS;) {
        Step first = step_at(singles, (size_t)index);
        if (!first.bits || first.bits >= AC_BITS || first.last > ENDS_BLOCK) {
            index++;
            continue;
        }
        unsigned room = AC_BITS - first.bits, taken = (unsigned)index >> room;
        int16_t value = (int16_t)(taken + first.last_offset);
        for (int rest = 0; rest < 1 << AC_BITS; rest += 1 << first.bits, index++) {
            if (needs[rest] > room || value != (int8_t)value) continue;
            steps->bits[index] += singles->bits[rest];
            steps->last[index] += singles->last[rest];
            steps->first_value[index] = (int8_t)value;
            steps->last_offset[index] = (uint16_t)(singles->last_offset[rest] - (taken << singles->bits[rest]));
        }
    }
}

void build_steps(const Code *code, Steps *steps) {
    uint8_t needs[1 << AC_BITS];
    build_singles(code, steps, needs);
    if (code->alphabet.is_dc) return;
    Steps singles = *steps;
    add_seconds(steps, &singles, needs);
}

static void build_tables(CodeList dc, CodeList ac, Tables *tables) {
    build_code(dc, DC_ALPHABET, &tables->dc);
    build_code(ac, (Alphabet){.largest_size = LARGEST_AC_SIZE}, &tables->ac);
    build_steps(&tables->dc, &tables->dc_steps);
    build_steps(&tables->ac, &tables->ac_steps);
}

static bool is_same(const Code *code, CodeList list) {
    return memcmp(code->counts, list.counts, sizeof code->counts) == 0 &&
           memcmp(code->symbols, list.symbols, list.symbol_count) == 0;
}

static bool are_for(const Tables *tables, CodeList dc, CodeList ac) {
    return is_same(&tables->dc, dc) && is_same(&tables->ac, ac);
}

Scan *open_scan(Workspace *workspace, const Frame *frame) {
    int mcus = frame->mcu_rows * frame->mcu_columns;
    Scan *scan = reserve(workspace, SCAN, sizeof(Scan));
    if (!scan) return NULL;
    memset(scan, 0, offsetof(Scan, tables));
    if (!open_streams(workspace, frame, &mcus, &scan->stream)) return NULL;
    Tables *tables = NULL;
    for (int n = 0; n < frame->component_count; n++) {
        const Component *component = &frame->components[n];
        CodeList dc = frame->scans[0].components[n].dc, ac = frame->scans[0].components[n].ac;
        if (!tables || !are_for(tables, dc, ac)) {
            tables = &scan->tables[n];
            // Most encoders write the same tables into every file.
            if (!workspace->has_tables[n] || !are_for(tables, dc, ac)) build_tables(dc, ac, tables);
            workspace->has_tables[n] = true;
        }
        for (int left = component->across * component->down; left > 0; left--, scan->mcu_blocks++) {
            scan->blocks[scan->mcu_blocks].tables = tables;
            scan->blocks[scan->mcu_blocks].prediction = &scan->predictions[n];
        }
    }
    return scan;
}
