// Any bytes as a caption file. Its lines must lie within it, and be neither blank nor padded.

#include "text/lines.c"
#include "trials.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const Cues CUES = {{{{"It", 2}, {"The mood", 8}}, 2}, {{{" a", 2}, {" whose", 6}}, 2}, 80};
    const char *text = (const char *)data;
    Lines lines;
    if (!find_lines(text, size, &lines)) return 0;
    for (const Line *line = lines.each; line < lines.each + lines.count; line++) {
        CHECK(line->length > 0 && line->start >= text && line->start + line->length <= text + size);
        CHECK(line->start[0] != ' ' && line->start[line->length - 1] != ' ');
        for (size_t n = 0; n < line->length; n++) CHECK(is_printable(line->start[n]));
    }
    may_be_one_text(&lines, &CUES);
    return 0;
}
