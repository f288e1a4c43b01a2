// Reads the segments around a JPEG's scans. Whatever would make libjpeg warn or fail is declined here.

#include <string.h>

#include "jpeg.h"

enum { SOF0 = 0xC0, SOF1, SOF2, DHT = 0xC4, RST0 = 0xD0, RST7 = 0xD7, EOI = 0xD9, SOS, DQT, DRI = 0xDD };
enum { APP0 = 0xE0, APP2 = 0xE2, APP14 = 0xEE, APP15, COM = 0xFE };

#define HIGHEST_LOW_BIT 10
#define NOT_SENT (-1)
#define SMOOTHED 10  // libjpeg guesses at what the scans leave out of so many coefficients of the zigzag order.

// What the segments have defined so far. A scan refers to tables by their numbers.
typedef struct {
    const uint8_t *quantisers[4];
    CodeList codes[2][4];
    const uint8_t *components;  // Each has three bytes: its id, its sampling and its quantisers' number.
    int restart_interval;
    int8_t low_bits[3][BLOCK];  // The lowest that the scans so far have had of each coefficient.
} Definitions;

// What libjpeg looks at in the segments that do not describe the pixels.
typedef struct {
    bool say_rgb;
    int profile_parts, stated_parts;
} Notes;

static int read_16(const uint8_t *bytes) { return bytes[0] << 8 | bytes[1]; }

static bool read_quantisers(const uint8_t *body, int size, Definitions *defined) {
    for (; size > BLOCK; body += 1 + BLOCK, size -= 1 + BLOCK) {
        if (body[0] > 3) return false;  // Tables of 16-bit values end here too.
        defined->quantisers[body[0]] = body + 1;
    }
    return size == 0;
}

static bool read_codes(const uint8_t *body, int size, Definitions *defined) {
    while (size > 16) {
        int is_ac = body[0] >> 4, number = body[0] & 15, symbols = 0, unused = 1;
        for (int length = 1; length <= 16; length++) {
            symbols += body[length];
            unused = 2 * unused - body[length];
            if (unused < 1) return false;  // The code of all ones must stay unused, since padding is made of ones.
        }
        if (is_ac > 1 || number > 3 || symbols > 256 || 17 + symbols > size) return false;
        for (int n = 0; n < symbols; n++)
            if (!is_ac && body[17 + n] > 15) return false;
        defined->codes[is_ac][number] = (CodeList){body + 1, body + 17, (size_t)symbols};
        body += 17 + symbols;
        size -= 17 + symbols;
    }
    return size == 0;
}

// Takes any sampling in which each sample covers whole pixels. libjpeg decodes no other.
static bool lay_out_mcus(Frame *frame) {
    Component *first = frame->components, *end = first + frame->component_count;
    if (frame->component_count == 1) first->across = first->down = 1;  // A lone component's sampling has no meaning.
    for (const Component *each = first; each < end; each++) {
        frame->most_across = larger(frame->most_across, each->across);
        frame->most_down = larger(frame->most_down, each->down);
        frame->mcu_blocks += each->across * each->down;
    }
    for (const Component *each = first; each < end; each++)
        if (frame->most_across % each->across || frame->most_down % each->down) return false;
    frame->mcu_rows = divide_up(frame->height, 8 * frame->most_down);
    frame->mcu_columns = divide_up(frame->width, 8 * frame->most_across);
    return frame->mcu_blocks <= MAX_MCU_BLOCKS;
}

static bool read_size(const uint8_t *body, int size, Definitions *defined, Frame *frame) {
    if (defined->components || size < 6 || body[0] != 8) return false;
    frame->height = read_16(body + 1);
    frame->width = read_16(body + 3);
    frame->component_count = body[5];
    defined->components = body + 6;
    if ((body[5] != 1 && body[5] != 3) || size != 6 + 3 * body[5]) return false;
    for (int n = 0; n < frame->component_count; n++) {
        const uint8_t *stated = defined->components + 3 * n;
        int across = stated[1] >> 4, down = stated[1] & 15;
        // Ids that count up rule out repeated ones, and the letters that mark RGB.
        if (stated[0] != defined->components[0] + n) return false;
        if (across < 1 || across > 4 || down < 1 || down > 4 || stated[2] > 3) return false;
        frame->components[n] = (Component){across, down, NULL};
    }
    return lay_out_mcus(frame);
}

// False unless the scan has the next bits of each of its coefficients.
static bool note_progress(const ScanHeader *scan, int high_bit, Definitions *defined) {
    if (scan->first > scan->last || scan->last >= BLOCK || scan->low_bit > HIGHEST_LOW_BIT) return false;
    if (scan->first == 0 ? scan->last != 0 : scan->component_count != 1) return false;
    if (scan->refines && high_bit != scan->low_bit + 1) return false;
    for (int n = 0; n < scan->component_count; n++) {
        int8_t *low_bits = defined->low_bits[scan->components[n].number];
        if (scan->first > 0 && low_bits[0] == NOT_SENT) return false;
        for (int place = scan->first; place <= scan->last; place++) {
            if (low_bits[place] != (scan->refines ? high_bit : NOT_SENT)) return false;
            low_bits[place] = (int8_t)scan->low_bit;
        }
    }
    return true;
}

static bool read_scan_header(const uint8_t *body, int size, Definitions *defined, Frame *frame, ScanHeader *scan) {
    if (!defined->components || size < 6 || body[0] > frame->component_count || size != 4 + 2 * body[0]) return false;
    int high_bit = body[size - 1] >> 4;
    *scan = (ScanHeader){
        .component_count = body[0],
        .first = body[size - 3],
        .last = body[size - 2],
        .low_bit = body[size - 1] & 15,
        .refines = high_bit > 0,
        .restart_interval = defined->restart_interval,
    };
    for (int n = 0, earlier = -1; n < scan->component_count; n++) {
        int number = body[1 + 2 * n] - defined->components[0], dc = body[2 + 2 * n] >> 4, ac = body[2 + 2 * n] & 15;
        if (number <= earlier || number >= frame->component_count || dc > 3 || ac > 3) return false;
        scan->components[n].number = earlier = number;
        scan->components[n].dc = defined->codes[0][dc];
        scan->components[n].ac = defined->codes[1][ac];
        if (scan->first == 0 && !scan->refines && !defined->codes[0][dc].counts) return false;
        if (scan->last > 0 && !defined->codes[1][ac].counts) return false;
        // A component keeps the quantisers that were defined at its first scan.
        Component *component = &frame->components[number];
        if (!component->quantisers) component->quantisers = defined->quantisers[defined->components[3 * number + 2]];
        if (!component->quantisers) return false;
    }
    if (frame->is_progressive) return note_progress(scan, high_bit, defined);
    return scan->component_count == frame->component_count && memcmp(body + size - 3, "\0\x3F\0", 3) == 0;
}

static bool lacks_nothing_that_libjpeg_smooths(const Definitions *defined, const Frame *frame) {
    for (int n = 0; n < frame->component_count; n++)
        for (int place = 0; place < SMOOTHED; place++)
            if (defined->low_bits[n][place] != 0) return false;
    return frame->scan_count > 0;
}

// The marker that follows a scan's data, or NULL.
static const uint8_t *end_of_scan(const uint8_t *from, const uint8_t *file_end) {
    for (; (from = memchr(from, 0xFF, (size_t)(file_end - from))) && file_end - from >= 2; from += 2)
        if (from[1] != 0 && (from[1] < RST0 || from[1] > RST7)) return from;
    return NULL;
}

static bool read_note(int marker, const uint8_t *body, int size, Notes *notes) {
    if (marker == APP0 && size >= 6 && memcmp(body, "JFIF", 5) == 0) return body[5] == 1;
    if (marker == APP14 && size >= 12 && memcmp(body, "Adobe", 5) == 0) notes->say_rgb |= body[11] != 1;
    if (marker == APP2 && size >= 14 && memcmp(body, "ICC_PROFILE", 12) == 0) {
        if (!notes->profile_parts) notes->stated_parts = body[13];
        return size > 14 && body[12] == ++notes->profile_parts && body[13] == notes->stated_parts;
    }
    return marker == COM || (marker >= APP0 && marker <= APP15);
}

// Takes any segment but a scan's.
static bool read_segment(int marker, const uint8_t *body, int size, Definitions *defined, Notes *notes, Frame *frame) {
    switch (marker) {
    case DQT:
        return read_quantisers(body, size, defined);
    case DHT:
        return read_codes(body, size, defined);
    case SOF0:
    case SOF1:
    case SOF2:
        frame->is_progressive = marker == SOF2;
        return read_size(body, size, defined, frame);
    case DRI:
        defined->restart_interval = size == 2 ? read_16(body) : 0;
        return size == 2;
    default:
        return read_note(marker, body, size, notes);
    }
}

bool read_frame(const uint8_t *data, size_t size, Frame *frame) {
    Definitions defined = {0};
    Notes notes = {0};
    const uint8_t *file_end = data + size;
    memset(defined.low_bits, NOT_SENT, sizeof defined.low_bits);
    memset(frame, 0, offsetof(Frame, scans));
    if (size < 2 || data[0] != 0xFF || data[1] != 0xD8) return false;
    for (const uint8_t *at = data + 2; file_end - at >= 2 && at[0] == 0xFF;) {
        int marker = at[1];
        if (marker == EOI) return lacks_nothing_that_libjpeg_smooths(&defined, frame);
        if (marker == 0xFF) {  // This is a fill byte.
            at++;
            continue;
        }
        int body_size = file_end - at >= 4 ? read_16(at + 2) - 2 : -1;
        if (body_size < 0 || body_size > file_end - at - 4) return false;
        const uint8_t *body = at + 4;
        at = body + body_size;
        if (marker != SOS) {
            if (!read_segment(marker, body, body_size, &defined, &notes, frame)) return false;
            continue;
        }
        if (notes.profile_parts != notes.stated_parts || (notes.say_rgb && frame->component_count == 3)) return false;
        if (frame->scan_count == MAX_SCANS) return false;
        ScanHeader *scan = &frame->scans[frame->scan_count++];
        if (!read_scan_header(body, body_size, &defined, frame, scan)) return false;
        scan->data = at;
        scan->file_end = file_end;
        scan->next_marker = EOI;
        if (!frame->is_progressive) return true;  // The end of its one scan is found while that is unstuffed.
        if (!(at = end_of_scan(at, file_end))) return false;
        scan->next_marker = at[1];
    }
    return false;
}
