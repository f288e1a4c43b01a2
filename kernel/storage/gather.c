// Copies a cache's entries out of a memory map and sums their words, in one pass.

#define _XOPEN_SOURCE 700
#include "gather.h"

#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

// Reading a map whose file has been cut, or whose storage has failed, raises SIGBUS. While a thread is copying, that
// only ends its copy. At any other time the signal goes on to whoever had it before.
static _Thread_local sigjmp_buf *volatile escape;
static struct sigaction earlier;

static void on_bus_error(int number) {
    if (escape) siglongjmp(*escape, 1);
    sigaction(number, &earlier, NULL);
    earlier = (struct sigaction){.sa_handler = SIG_DFL};  // That handler may well pass the signal back.
    raise(number);
}

void guard_maps(void) {
    struct sigaction ours = {.sa_handler = on_bus_error, .sa_flags = SA_NODEFER}, current;
    if (sigaction(SIGBUS, &ours, &current) == 0 && current.sa_handler != on_bus_error) earlier = current;
}

// The last word is padded with zeros.
static uint64_t copy_and_sum(char *to, const char *from, size_t size) {
    uint64_t sum = 0, word;
    size_t at = 0;
#ifdef __SSE2__
    // These stores pass by the processor's caches, which keeps Python's own data in them.
    if ((uintptr_t)to % 16 == 0) {
        __m128i sums = _mm_setzero_si128();
        for (; at + 64 <= size; at += 64) {
            _mm_prefetch(from + at + 1024, _MM_HINT_NTA);
            for (size_t part = at; part < at + 64; part += 16) {
                __m128i words = _mm_loadu_si128((const __m128i *)(from + part));
                sums = _mm_add_epi64(sums, words);
                _mm_stream_si128((__m128i *)(to + part), words);
            }
        }
        _mm_sfence();
        uint64_t halves[2];
        memcpy(halves, &sums, sizeof halves);
        sum = halves[0] + halves[1];
    }
#endif
    for (; at + 8 <= size; at += 8) {
        memcpy(&word, from + at, 8);
        memcpy(to + at, &word, 8);
        sum += word;
    }
    word = 0;
    memcpy(&word, from + at, size - at);
    memcpy(to + at, &word, size - at);
    return sum + word;
}

static bool copy_parts(Bytes map, Record record, const Bytes *parts, size_t part_count, size_t row) {
    uint64_t at = (uint64_t)record.offset, sum = 0;
    for (const Bytes *part = parts; part < parts + part_count; part++) {
        if (at > map.size || part->size > map.size - at) return false;
        sum += copy_and_sum(part->data + row * part->size, map.data + at, part->size);
        at += (part->size + 7) / 8 * 8;
    }
    return sum == (uint64_t)record.checksum && at - (uint64_t)record.offset == (uint64_t)record.length;
}

int gather_entry(Bytes map, Record record, const Bytes *parts, size_t part_count, size_t row) {
    sigjmp_buf here;
    volatile bool is_whole = false;
    if (!sigsetjmp(here, 0)) {
        escape = &here;
        is_whole = copy_parts(map, record, parts, part_count, row);
    }
    escape = NULL;
    return is_whole;
}
