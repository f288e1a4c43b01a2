#include "lines.h"

#include <string.h>

static bool is_printable(char letter) { return (unsigned char)(letter - ' ') <= '~' - ' '; }
static bool is_capital(char letter) { return letter >= 'A' && letter <= 'Z'; }
static bool is_small(char letter) { return letter >= 'a' && letter <= 'z'; }

// A carriage return may only come before a line feed. Compilers vectorise this loop.
static bool is_plain(const char *text, size_t size) {
    unsigned char is_odd = size > 0 && !is_printable(text[size - 1]) && text[size - 1] != '\n';
    for (size_t n = 0; n + 1 < size; n++)
        is_odd |= !(is_printable(text[n]) | (text[n] == '\n') | ((text[n] == '\r') & (text[n + 1] == '\n')));
    return !is_odd;
}

bool find_lines(const char *text, size_t size, Lines *lines) {
    if (!is_plain(text, size)) return false;
    lines->count = 0;
    for (size_t start = 0, end; start < size; start = end + 1) {
        const char *line_feed = memchr(text + start, '\n', size - start);
        end = line_feed ? (size_t)(line_feed - text) : size;
        size_t last = end;
        while (start < last && text[start] == ' ') start++;
        while (start < last && (text[last - 1] == ' ' || text[last - 1] == '\r')) last--;
        if (start == last) continue;
        if (lines->count == MOST_LINES) return false;
        lines->each[lines->count++] = (Line){text + start, last - start};
    }
    return true;
}

// Whether the line starts with one of the words, or else ends with one.
static bool has_any(Line line, const Words *words, bool at_start) {
    for (const Line *word = words->each; word < words->each + words->count; word++) {
        if (word->length > line.length) continue;
        const char *part = at_start ? line.start : line.start + line.length - word->length;
        if (*part == *word->start && memcmp(part, word->start, word->length) == 0) return true;
    }
    return false;
}

bool may_be_one_text(const Lines *lines, const Cues *cues) {
    if (lines->count < 2) return false;
    int long_lines = 0, running_on = 0;
    for (int n = 0; n < lines->count; n++) {
        Line line = lines->each[n];
        char first = line.start[0], last = line.start[line.length - 1];
        if (!(is_capital(first) || is_small(first)) || !memchr(line.start, ' ', line.length) || last == ':')
            return true;
        if (n > 0 && is_capital(first) && has_any(line, &cues->starts, true)) return true;
        if (is_small(last) && has_any(line, &cues->ends, false)) return true;
        long_lines += line.length >= cues->long_line;
        running_on += n > 0 && is_small(first);
    }
    Line top = lines->each[0];
    bool may_be_wrapped = is_capital(top.start[0]) && 2 * running_on >= lines->count;
    return may_be_wrapped || long_lines > 1 || memchr(top.start, ':', top.length);
}
