// Prepares a scan for the loops in huffman.h: its look-up tables, and its bytes as a plain stream of bits.

#include "huffman.h"

#define END_OF_BLOCK 0x00
#define SIXTEEN_ZEROS 0xF0
#define MARKER "\xFF\xFF\xFF\xFF\xFF\xFF\0"  // No code and its value can span so many ones.
#define MARKER_SIZE 7
#define STREAM_PADDING 32

const uint8_t ZIGZAG[256] = {
    0,  8,  1,  2,  9,  16, 24, 17, 10, 3,  4,  11, 18, 25, 32, 40, 33, 26, 19, 12, 5,  6,
    13, 20, 27, 34, 41, 48, 56, 49, 42, 35, 28, 21, 14, 7,  15, 22, 29, 36, 43, 50, 57, 58,
    51, 44, 37, 30, 23, 31, 38, 45, 52, 59, 60, 53, 46, 39, 47, 54, 61, 62, 55, 63,
};

static const Step NO_STEP = {.first = LONG_CODE, .last = LONG_CODE};

// A symbol's low half counts the bits of its value, and its high half the zeros before it.
static bool is_baseline(int symbol, bool is_dc) {
    int size = symbol & 15;
    return is_dc ? symbol <= 11 : size ? size <= 10 : symbol == END_OF_BLOCK || symbol == SIXTEEN_ZEROS;
}

// `leading` is the symbol's code and then one more bit, which is 0 where the value is negative.
static inline Step single_step(int symbol, bool is_dc, int length, unsigned leading) {
    if (!is_baseline(symbol, is_dc)) return NO_STEP;
    int size = symbol & 15;
    unsigned bias = ((leading & 1) - 1) & ((1u << size) - 1);
    uint8_t advance = (uint8_t)(1 + (symbol >> 4) + (!is_dc && symbol == END_OF_BLOCK) * ENDS_BLOCK);
    return (Step){
        .bits = (uint8_t)(length + size),
        .first = advance,
        .last = advance,
        .last_offset = (uint16_t)(0 - (leading >> 1 << size) - bias),
    };
}

Step long_step(const Code *code, bool is_dc, uint64_t word) {
    unsigned leading = (unsigned)(word >> 48);
    int length = DC_BITS;
    for (int n = DC_BITS - 1; n < 16; n++) length += leading >= code->limits[n];
    // A shorter code comes here only if its symbol is invalid.
    if (length > 16 || leading < code->limits[DC_BITS - 2]) return NO_STEP;
    int symbol = code->symbols[(int)(leading >> (16 - length)) + code->offsets[length - 1]];
    return single_step(symbol, is_dc, length, (unsigned)(word >> (63 - length)));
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
static void build_singles(CodeList list, bool is_dc, Code *code, Steps *steps, uint8_t *needs) {
    int index_bits = is_dc ? DC_BITS : AC_BITS, next = 0, index = 0, filled = 0;
    memcpy(code->counts, list.counts, sizeof code->counts);
    memcpy(code->symbols, list.symbols, list.symbol_count);
    memset(needs, index_bits, (size_t)1 << index_bits);
    for (int length = 1; length <= 16; length++, next *= 2) {
        code->offsets[length - 1] = index - next;
        for (int n = 0; n < list.counts[length - 1]; n++, next++, index++) {
            for (unsigned sign = 0; sign < 2 && length < index_bits; sign++) {
                Step step = single_step(list.symbols[index], is_dc, length, 2 * (unsigned)next + sign);
                int copies = 1 << (index_bits - length - 1);
                if (step.bits) memset(needs + filled, smaller((int)step.bits, length + 1), (size_t)copies);
                fill_steps(steps, filled, filled + copies, step);
                filled += copies;
            }
        }
        code->limits[length - 1] = (uint16_t)(next << (16 - length));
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

static void build_tables(const Component *component, Tables *tables) {
    Steps singles;
    uint8_t needs[1 << AC_BITS];
    build_singles(component->dc, true, &tables->dc, &tables->dc_steps, needs);
    build_singles(component->ac, false, &tables->ac, &singles, needs);
    tables->ac_steps = singles;
    add_seconds(&tables->ac_steps, &singles, needs);
}

static bool is_same(const Code *code, CodeList list) {
    return memcmp(code->counts, list.counts, sizeof code->counts) == 0 &&
           memcmp(code->symbols, list.symbols, list.symbol_count) == 0;
}

static bool are_for(const Tables *tables, const Component *component) {
    return is_same(&tables->dc, component->dc) && is_same(&tables->ac, component->ac);
}

// Copies the scan without the zeros that follow its 0xFF bytes. Returns the copy's end, or NULL unless the scan has
// just the expected restart markers, in their order, and then the end of the image.
static uint8_t *unstuff(const Frame *frame, int restarts, uint8_t *to) {
    const uint8_t *from = frame->scan, *end = frame->file_end;
    for (int markers = 0; markers <= restarts;) {
        const uint8_t *special = memchr(from, 0xFF, (size_t)(end - from));
        if (!special || end - special < 2) return NULL;
        memcpy(to, from, (size_t)(special - from) + 1);
        to += special - from;
        from = special + 2;
        if (special[1] == 0) {
            to++;
            continue;
        }
        if (special[1] != (markers == restarts ? 0xD9 : 0xD0 + markers % 8)) return NULL;
        memcpy(to, MARKER, MARKER_SIZE);
        to += MARKER_SIZE;
        markers++;
    }
    memset(to, 0xFF, STREAM_PADDING);
    return to;
}

bool pass_marker(Scan *scan) {
    uint64_t next_byte = (scan->position + 7) >> 3;
    if (memcmp(scan->stream + next_byte, MARKER, MARKER_SIZE) != 0) return false;
    scan->position = 8 * (next_byte + MARKER_SIZE);
    scan->mcus_to_restart = scan->restart_interval - 1;
    memset(scan->predictions, 0, sizeof scan->predictions);
    return true;
}

Scan *open_scan(Workspace *workspace, const Frame *frame) {
    int restarts = frame->restart_interval ? (frame->mcu_rows * frame->mcu_columns - 1) / frame->restart_interval : 0;
    uint64_t size = (uint64_t)(frame->file_end - frame->scan);
    if ((uint64_t)restarts > size / 2) return NULL;
    uint8_t *stream = reserve(workspace, STREAM, size + ((uint64_t)restarts + 1) * MARKER_SIZE + STREAM_PADDING);
    Scan *scan = reserve(workspace, SCAN, sizeof(Scan));
    if (!stream || !scan) return NULL;
    const uint8_t *end = unstuff(frame, restarts, stream);
    if (!end) return NULL;
    memset(scan, 0, offsetof(Scan, tables));
    scan->stream = stream;
    scan->end = 8 * (uint64_t)(end - stream);
    scan->restart_interval = scan->mcus_to_restart = frame->restart_interval;
    Tables *tables = NULL;
    for (int n = 0; n < frame->component_count; n++) {
        const Component *component = &frame->components[n];
        if (!tables || !are_for(tables, component)) {
            tables = &scan->tables[n];
            // Most encoders write the same tables into every file.
            if (!workspace->has_tables[n] || !are_for(tables, component)) build_tables(component, tables);
            workspace->has_tables[n] = true;
        }
        for (int left = component->across * component->down; left > 0; left--, scan->mcu_blocks++) {
            scan->blocks[scan->mcu_blocks].tables = tables;
            scan->blocks[scan->mcu_blocks].prediction = &scan->predictions[n];
        }
    }
    return scan;
}
