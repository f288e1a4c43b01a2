// Reads the segments before a JPEG's scan. Whatever would make libjpeg warn or fail is declined here.

#include <string.h>

#include "jpeg.h"

enum { SOF0 = 0xC0, SOF1, DHT = 0xC4, SOS = 0xDA, DQT, DRI = 0xDD };
enum { APP0 = 0xE0, APP2 = 0xE2, APP14 = 0xEE, APP15, COM = 0xFE };

// What the segments have defined so far. A scan refers to tables by their numbers.
typedef struct {
    const uint8_t *quantisers[4];
    CodeList codes[2][4];
    const uint8_t *components;  // Each has three bytes: its id, its sampling and its quantisers' number.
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

static bool read_size(const uint8_t *body, int size, Definitions *defined, Frame *frame) {
    if (defined->components || size < 6 || body[0] != 8) return false;
    frame->height = read_16(body + 1);
    frame->width = read_16(body + 3);
    frame->component_count = body[5];
    defined->components = body + 6;
    return (body[5] == 1 || body[5] == 3) && size == 6 + 3 * body[5];
}

// Takes grey, and colour whose two planes are sampled alike, at the brightness's rate or at half of it.
static bool lay_out_mcus(Frame *frame) {
    Component *luma = &frame->components[0], *blue = luma + 1, *red = luma + 2;
    if (frame->component_count == 1) {
        luma->across = luma->down = frame->mcu_blocks = 1;  // A lone component's sampling has no meaning.
    } else {
        if (blue->across != red->across || blue->down != red->down) return false;
        if (blue->across > luma->across || blue->down > luma->down) return false;
        if (blue->across < luma->across && frame->width <= 4) return false;  // libjpeg enlarges these another way.
        frame->mcu_blocks = luma->across * luma->down + 2 * blue->across * blue->down;
    }
    frame->mcu_rows = divide_up(frame->height, 8 * luma->down);
    frame->mcu_columns = divide_up(frame->width, 8 * luma->across);
    return frame->mcu_blocks <= MAX_MCU_BLOCKS;
}

static bool read_scan_header(const uint8_t *body, int size, const Definitions *defined, Frame *frame) {
    int count = frame->component_count;
    if (!defined->components || size != 4 + 2 * count || body[0] != count) return false;
    if (memcmp(body + size - 3, "\0\x3F\0", 3) != 0) return false;  // The one scan must hold all 64 coefficients.
    for (int n = 0; n < count; n++) {
        const uint8_t *stated = defined->components + 3 * n;
        int dc = body[2 + 2 * n] >> 4, ac = body[2 + 2 * n] & 15, across = stated[1] >> 4, down = stated[1] & 15;
        // Ids that count up rule out repeated ones, and the letters that mark RGB.
        if (stated[0] != defined->components[0] + n || body[1 + 2 * n] != stated[0]) return false;
        if (across < 1 || across > 2 || down < 1 || down > 2 || stated[2] > 3 || dc > 3 || ac > 3) return false;
        Component *component = &frame->components[n];
        *component =
            (Component){across, down, defined->quantisers[stated[2]], defined->codes[0][dc], defined->codes[1][ac]};
        if (!component->quantisers || !component->dc.counts || !component->ac.counts) return false;
    }
    return lay_out_mcus(frame);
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

bool read_frame(const uint8_t *data, size_t size, Frame *frame) {
    Definitions defined = {0};
    Notes notes = {0};
    *frame = (Frame){.file_end = data + size};
    if (size < 2 || data[0] != 0xFF || data[1] != 0xD8) return false;
    for (size_t at = 2; size - at >= 4 && data[at] == 0xFF;) {
        int marker = data[at + 1], body_size = read_16(data + at + 2) - 2;
        if (marker == 0xFF) {  // This is a fill byte.
            at++;
            continue;
        }
        if (body_size < 0 || (size_t)body_size > size - at - 4) return false;
        const uint8_t *body = data + at + 4;
        at += 4 + (size_t)body_size;
        switch (marker) {
        case DQT:
            if (!read_quantisers(body, body_size, &defined)) return false;
            break;
        case DHT:
            if (!read_codes(body, body_size, &defined)) return false;
            break;
        case SOF0:
        case SOF1:
            if (!read_size(body, body_size, &defined, frame)) return false;
            break;
        case DRI:
            if (body_size != 2) return false;
            frame->restart_interval = read_16(body);
            break;
        case SOS:
            frame->scan = data + at;
            if (notes.profile_parts != notes.stated_parts || (notes.say_rgb && frame->component_count == 3))
                return false;
            return read_scan_header(body, body_size, &defined, frame);
        default:
            if (!read_note(marker, body, body_size, &notes)) return false;
        }
    }
    return false;
}
