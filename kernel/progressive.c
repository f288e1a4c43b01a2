#include "progressive.h"

#define BIT(place) ((uint64_t)1 << (BLOCK - 1 - (place)))
#define FOUR_BITS(place) BIT(place), BIT(place + 1), BIT(place + 2), BIT(place + 3)
#define SIXTEEN_BITS(place) FOUR_BITS(place), FOUR_BITS(place + 4), FOUR_BITS(place + 8), FOUR_BITS(place + 12)

const uint64_t PLACE_BITS[256] = {SIXTEEN_BITS(0), SIXTEEN_BITS(16), SIXTEEN_BITS(32), SIXTEEN_BITS(48)};

// One component's blocks in the present row of MCUs.
typedef struct {
    int rows, columns;  // They count its blocks in the whole picture, without those that only fill up an MCU.
    int stride;         // This counts the blocks of one of its rows, with those.
    int16_t *coefficients;
    uint64_t *masks;
} Plane;

// A scan of DC coefficients, of one component or of several.
typedef struct {
    int predictions[3];
    Code codes[3];
    Steps steps[3];
} DcScan;

struct Progression {
    const Routines *routines;
    const Frame *frame;
    int row;  // This is the next row of MCUs.
    Plane planes[3];
    uint64_t *corrected, *corrections;
    SetBits set_bits;
    Stream streams[MAX_SCANS];
    void *readers[MAX_SCANS];  // Each is a DcScan or a Band.
};

static bool is_dc(const ScanHeader *scan) { return scan->first == 0; }

static void list_set_bits(SetBits *set_bits) {
    memset(set_bits, 0, sizeof *set_bits);
    for (int top = 0; top < 8; top++) {
        for (int rest = 0; rest < 1 << top; rest++) {
            int byte = 1 << top | rest;
            set_bits->numbers[byte][0] = (uint8_t)top;
            memcpy(set_bits->numbers[byte] + 1, set_bits->numbers[rest], 7);
            set_bits->counts[byte] = (uint8_t)(set_bits->counts[rest] + 1);
        }
    }
}

static void build_refinements(const Code *code, int low_bit, Refinements *table) {
    memset(table->advance, LONG_CODE, sizeof table->advance);
    memset(table->bits, 0, sizeof table->bits);
    memset(table->value, 0, sizeof table->value);
    for (int length = 1, filled = 0, index = 0; length < REFINING_BITS; length++) {
        for (int n = 0; n < code->counts[length - 1]; n++) {
            int symbol = code->symbols[index++], copies = 1 << (REFINING_BITS - length);
            bool has_value = (symbol & 15) == 1;
            if (has_value) memset(table->advance + filled, 1 + (symbol >> 4), (size_t)copies);
            memset(table->bits + filled, length + has_value, (size_t)copies);
            for (int copy = 0; copy < copies; copy++)
                table->value[filled++] = (int16_t)(!has_value ? symbol : (copy < copies / 2 ? -1 : 1) * (1 << low_bit));
        }
    }
}

static void open_band(const ScanHeader *scan, const SetBits *set_bits, Band *band) {
    band->first = scan->first;
    band->last = scan->last;
    band->low_bit = scan->low_bit;
    band->empty_blocks = 0;
    Alphabet alphabet = {.is_progressive = true, .largest_size = LARGEST_AC_SIZE - scan->low_bit};
    build_code(scan->components[0].ac, alphabet, &band->code);
    if (scan->refines) {
        band->set_bits = set_bits;
        build_refinements(&band->code, scan->low_bit, &band->refinements);
        return;
    }
    build_steps(&band->code, &band->steps);
    memset(band->order, 0, sizeof band->order);
    memcpy(band->order + BLOCK - 1 - scan->last, ZIGZAG, (size_t)scan->last + 1);
}

static void open_dc_scan(const ScanHeader *scan, DcScan *reader) {
    memset(reader->predictions, 0, sizeof reader->predictions);
    for (int n = 0; !scan->refines && n < scan->component_count; n++) {
        build_code(scan->components[n].dc, DC_ALPHABET, &reader->codes[n]);
        build_steps(&reader->codes[n], &reader->steps[n]);
    }
}

// Places an array at the end of what `used` counts. Without `memory`, it only counts.
static void *place(uint8_t *memory, size_t *used, size_t size) {
    size_t start = *used;
    *used += round_up(size, 64);
    return memory ? memory + start : NULL;
}

// Shares out the memory that follows the progression, and returns the size of it all.
static size_t lay_out(const Frame *frame, uint8_t *memory, Progression *progression) {
    size_t used = round_up(sizeof *progression, 64);
    for (int n = 0; n < frame->component_count; n++) {
        const Component *component = &frame->components[n];
        Plane *plane = &progression->planes[n];
        plane->rows = divide_up(frame->height * component->down, 8 * frame->most_down);
        plane->columns = divide_up(frame->width * component->across, 8 * frame->most_across);
        plane->stride = frame->mcu_columns * component->across;
        size_t blocks = (size_t)plane->stride * (size_t)component->down;
        plane->coefficients = place(memory, &used, (blocks + 1) * BLOCK * sizeof(int16_t));
        plane->masks = place(memory, &used, blocks * sizeof(uint64_t));
    }
    size_t widest = (size_t)frame->mcu_columns * (size_t)frame->most_across;
    progression->corrected = place(memory, &used, widest * sizeof(uint64_t));
    progression->corrections = place(memory, &used, widest * sizeof(uint64_t));
    for (int n = 0; n < frame->scan_count; n++)
        progression->readers[n] = place(memory, &used, is_dc(&frame->scans[n]) ? sizeof(DcScan) : sizeof(Band));
    return used;
}

Progression *open_progression(Workspace *workspace, const Frame *frame) {
    Progression measured;
    Progression *progression = reserve(workspace, PROGRESSION, lay_out(frame, NULL, &measured));
    if (!progression) return NULL;
    lay_out(frame, (uint8_t *)progression, progression);
    progression->routines = workspace->routines;
    progression->frame = frame;
    progression->row = 0;
    list_set_bits(&progression->set_bits);
    int mcus[MAX_SCANS];
    for (int n = 0; n < frame->scan_count; n++) {
        const ScanHeader *scan = &frame->scans[n];
        const Plane *plane = &progression->planes[scan->components[0].number];
        mcus[n] = scan->component_count == 1 ? plane->rows * plane->columns : frame->mcu_rows * frame->mcu_columns;
        if (is_dc(scan)) open_dc_scan(scan, progression->readers[n]);
        else open_band(scan, &progression->set_bits, progression->readers[n]);
    }
    return open_streams(workspace, frame, mcus, progression->streams) ? progression : NULL;
}

static Blocks blocks_at(const Progression *progression, int component, int y, int x, int count) {
    const Plane *plane = &progression->planes[component];
    size_t first = (size_t)y * (size_t)plane->stride + (size_t)x;
    return (Blocks){plane->coefficients + first * BLOCK, plane->masks + first, progression->corrected + x,
                    progression->corrections + x, count};
}

// The DC coefficients of one MCU of a scan: where each block's lies in the row's first MCU, and how far apart they are.
typedef struct {
    int count;
    struct {
        int16_t *coefficient;
        size_t stride;
        int component;  // This is its place in the scan.
    } blocks[MAX_MCU_BLOCKS];
} DcPlaces;

static DcPlaces dc_places(const Progression *progression, const ScanHeader *scan, int first_y) {
    DcPlaces places = {0};
    for (int n = 0; n < scan->component_count; n++) {
        int number = scan->components[n].number;
        Component shape = scan->component_count == 1 ? (Component){1, 1, NULL} : progression->frame->components[number];
        for (int block = 0; block < shape.across * shape.down; block++, places.count++) {
            int y = first_y + block / shape.across, x = block % shape.across;
            places.blocks[places.count].coefficient = blocks_at(progression, number, y, x, 0).coefficients;
            places.blocks[places.count].stride = (size_t)shape.across * BLOCK;
            places.blocks[places.count].component = n;
        }
    }
    return places;
}

static bool read_dc_mcus(const ScanHeader *scan, DcScan *reader, Stream *stream, const DcPlaces *places, Extent mcus) {
    Bits bits = bits_at(stream, stream->position);
    int unit = 1 << scan->low_bit;
    for (size_t x = (size_t)mcus.first; x < (size_t)(mcus.first + mcus.count); x++) {
        uint64_t next_bits = scan->refines ? take_bits(&bits, (uint64_t)places->count) : 0;
        for (int n = 0; n < places->count; n++) {
            int16_t *coefficient = places->blocks[n].coefficient + x * places->blocks[n].stride;
            if (scan->refines) {
                *coefficient |= (int16_t)((next_bits >> (places->count - 1 - n) & 1) << scan->low_bit);
                continue;
            }
            int component = places->blocks[n].component, *level = &reader->predictions[component];
            if (!read_dc(&bits, &reader->steps[component], &reader->codes[component], level)) return false;
            if (*level * unit < -2048 || *level * unit > 2047) return false;
            *coefficient = (int16_t)(*level * unit);
        }
        if (has_overrun(stream, bits)) return false;
    }
    stream->position = position_of(stream, bits);
    return true;
}

// Reads one of a scan's own rows of MCUs, which is row `y` of the present blocks.
static bool read_scan_row(Progression *progression, int number, int y, int mcus) {
    const ScanHeader *scan = &progression->frame->scans[number];
    const Routines *routines = progression->routines;
    Stream *stream = &progression->streams[number];
    DcScan *dc = is_dc(scan) ? progression->readers[number] : NULL;
    Band *band = dc ? NULL : progression->readers[number];
    for (int x = 0, count; x < mcus; x += count) {
        if (stream->mcus_to_restart == 0) {
            if (!restart(stream) || (band && band->empty_blocks)) return false;
            if (dc) memset(dc->predictions, 0, sizeof dc->predictions);
        }
        count = smaller(mcus - x, stream->mcus_to_restart);
        stream->mcus_to_restart -= count;
        if (dc) {
            DcPlaces places = dc_places(progression, scan, y);
            if (!read_dc_mcus(scan, dc, stream, &places, (Extent){x, count})) return false;
        } else {
            Blocks blocks = blocks_at(progression, scan->components[0].number, y, x, count);
            if (!(scan->refines ? routines->refine_band : routines->read_band)(band, stream, blocks)) return false;
        }
    }
    return true;
}

// A component's blocks in one of its rows that lie in the wanted MCUs, and no further than `limit`.
static Blocks wanted_blocks(const Progression *progression, int component, int y, Extent wanted, int limit) {
    int across = progression->frame->components[component].across, first = wanted.first * across;
    return blocks_at(progression, component, y, first, smaller(wanted.count * across, limit - first));
}

static bool read_scan(Progression *progression, int number, Extent wanted) {
    const Frame *frame = progression->frame;
    const ScanHeader *scan = &frame->scans[number];
    if (scan->component_count > 1) return read_scan_row(progression, number, 0, frame->mcu_columns);
    int component = scan->components[0].number, down = frame->components[component].down;
    const Plane *plane = &progression->planes[component];
    for (int y = 0; y < smaller(down, plane->rows - progression->row * down); y++) {
        if (!read_scan_row(progression, number, y, plane->columns)) return false;
        Blocks blocks = wanted_blocks(progression, component, y, wanted, plane->columns);
        if (scan->refines && !is_dc(scan)) progression->routines->correct(blocks, scan->low_bit);
    }
    return true;
}

static void clear_row(const Progression *progression, Extent wanted) {
    for (int n = 0; n < progression->frame->component_count; n++) {
        const Plane *plane = &progression->planes[n];
        int down = progression->frame->components[n].down;
        memset(plane->masks, 0, (size_t)plane->stride * (size_t)down * sizeof *plane->masks);
        for (int y = 0; y < down; y++) {
            Blocks blocks = wanted_blocks(progression, n, y, wanted, plane->stride);
            memset(blocks.coefficients, 0, ((size_t)blocks.count + 1) * BLOCK * sizeof *blocks.coefficients);
        }
    }
}

bool read_progressive_row(Progression *progression, Extent wanted) {
    const Frame *frame = progression->frame;
    clear_row(progression, wanted);
    // The bands write whatever lies beyond them in the DC coefficient's place, so that is read last.
    for (int n = 0; n < frame->scan_count; n++)
        if (!is_dc(&frame->scans[n]) && !read_scan(progression, n, wanted)) return false;
    for (int n = 0; n < frame->scan_count; n++)
        if (is_dc(&frame->scans[n]) && !read_scan(progression, n, wanted)) return false;
    progression->row++;
    return true;
}

const int16_t *first_block(const Progression *progression, int component, int y) {
    return blocks_at(progression, component, y, 0, 0).coefficients;
}

bool has_ended(const Progression *progression) {
    for (int n = 0; n < progression->frame->scan_count; n++) {
        const Band *band = is_dc(&progression->frame->scans[n]) ? NULL : progression->readers[n];
        if (!is_at_end(&progression->streams[n]) || (band && band->empty_blocks)) return false;
    }
    return true;
}
