// Finds a JPEG's size, orientation and profile. It gives just what `read_header` in loaders/images/jpeg.py does.

#include <string.h>

#include "kernel.h"

enum { SOF0 = 0xC0, DHT = 0xC4, RESERVED = 0xC8, DAC = 0xCC, SOF15 = 0xCF, SOS = 0xDA, APP1 = 0xE1, APP2 };
enum { ORIENTATION_TAG = 0x0112, SHORT_TYPE = 3, ENTRY_SIZE = 12 };

#define EXIF_PREFIX "Exif\0"  // With the string's own end, this is two zeros.
#define PROFILE_PREFIX "ICC_PROFILE"
#define PROFILE_START 18  // A part's number and the count of parts follow the prefix.
#define SEGMENT_START 10  // So many bytes of a segment reach its size, or pass its prefix.

// The tags in an EXIF segment, which are laid out as a TIFF file.
typedef struct {
    const uint8_t *data;
    uint64_t size;
    bool is_little_endian;
} Tags;

// False if the number does not lie within the tags.
static bool read_number(Tags tags, uint64_t at, int bytes, uint32_t *number) {
    if (at + (uint64_t)bytes > tags.size) return false;
    *number = 0;
    for (int n = 0; n < bytes; n++)
        *number = *number << 8 | tags.data[at + (tags.is_little_endian ? bytes - 1 - n : n)];
    return true;
}

static uint32_t read_orientation(const uint8_t *data, size_t size) {
    Tags tags = {data, size, size >= 2 && data[0] == 'I' && data[1] == 'I'};
    uint32_t directory, entries, tag, type, value;
    if (!read_number(tags, 4, 4, &directory) || !read_number(tags, directory, 2, &entries)) return 0;
    for (uint64_t at = (uint64_t)directory + 2; entries > 0; entries--, at += ENTRY_SIZE) {
        if (!read_number(tags, at, 2, &tag) || !read_number(tags, at + 2, 2, &type)) return 0;
        if (tag == ORIENTATION_TAG) return read_number(tags, at + 8, type == SHORT_TYPE ? 2 : 4, &value) ? value : 0;
    }
    return 0;
}

static bool starts_frame(int marker) {
    return marker >= SOF0 && marker <= SOF15 && marker != DHT && marker != RESERVED && marker != DAC;
}

bool measure_jpeg(const uint8_t *data, size_t size, Shape *shape) {
    bool has_size = false, has_exif = false;
    *shape = (Shape){0};
    if (size < 2 || data[0] != 0xFF || data[1] != 0xD8) return false;
    for (size_t at = 2; size - at >= SEGMENT_START && data[at] == 0xFF;) {
        const uint8_t *segment = data + at;
        int marker = segment[1];
        if (marker == SOS && has_size) return true;
        if (marker == 0xFF) {  // This is a fill byte.
            at++;
            continue;
        }
        size_t length = 2 + (size_t)(segment[2] << 8 | segment[3]);
        if (length > size - at) return false;
        if (starts_frame(marker) && !has_size) {
            has_size = true;
            shape->height = segment[5] << 8 | segment[6];
            shape->width = segment[7] << 8 | segment[8];
            shape->components = segment[9];
        } else if (marker == APP1 && !has_exif && memcmp(segment + 4, EXIF_PREFIX, sizeof EXIF_PREFIX) == 0) {
            has_exif = true;
            if (length > SEGMENT_START)
                shape->orientation = read_orientation(segment + SEGMENT_START, length - SEGMENT_START);
        } else if (marker == APP2 && size - at >= 4 + sizeof PROFILE_PREFIX &&
                   memcmp(segment + 4, PROFILE_PREFIX, sizeof PROFILE_PREFIX) == 0) {
            shape->profile_parts++;
            shape->profile_start = at + PROFILE_START;
            shape->profile_end = at + length;
        }
        at += length;
    }
    return false;
}
