// Copies a cache's entries out of a memory map and sums their words, in one pass.

#include "gather.h"

#include <string.h>

#include "../compiler.h"
#include "system.h"

#define STEP UINT64_C(0x9E3779B97F4A7C15)

// loaders/cache/checksum.py describes the sum. A word's `offset` is the salt, and a STEP for each word before it.
static inline uint64_t term(uint64_t word, uint64_t offset, bool is_salted) {
    uint64_t moved = word + offset;
    return is_salted ? moved + (moved & UINT32_MAX) * (moved >> 32) : word;
}

uint64_t sum_entry(Bytes entry, uint64_t salt) {
    uint64_t sum = 0, word, offset = salt;
    for (size_t at = 0; at + 8 <= entry.size; at += 8, offset += STEP) {
        memcpy(&word, entry.data + at, 8);
        sum += term(word, offset, salt);
    }
    return sum;
}

#ifdef AVX2
// With narrower words, the salted sum takes longer than the memory does. `size` is a multiple of 64.
AVX2 static uint64_t stream_with_avx2(char *to, const char *from, size_t size, uint64_t offset) {
    uint64_t lanes[4] = {offset, offset + STEP, offset + 2 * STEP, offset + 3 * STEP};
    __m256i sums = _mm256_setzero_si256(), products = sums, offsets = _mm256_loadu_si256((const __m256i *)lanes);
    for (size_t at = 0; at < size; at += 64) {
        _mm_prefetch(from + at + 1024, _MM_HINT_NTA);
        for (size_t part = 0; part < 64; part += 32) {
            __m256i words = _mm256_loadu_si256((const __m256i *)(from + at + part));
            _mm256_stream_si256((__m256i *)(to + at + part), words);
            words = _mm256_add_epi64(words, offsets);
            offsets = _mm256_add_epi64(offsets, _mm256_set1_epi64x((long long)(4 * STEP)));
            products = _mm256_add_epi64(products, _mm256_mul_epu32(words, _mm256_srli_epi64(words, 32)));
            sums = _mm256_add_epi64(sums, words);
        }
    }
    _mm_sfence();
    _mm256_storeu_si256((__m256i *)lanes, _mm256_add_epi64(sums, products));
    return lanes[0] + lanes[1] + lanes[2] + lanes[3];
}
#endif

// The last word is padded with zeros. It is inlined so that each version gets loops of its own.
ALWAYS_INLINE uint64_t copy_and_sum(char *restrict to, const char *restrict from, size_t size, uint64_t offset,
                                    bool is_salted) {
    uint64_t sum = 0, word;
    size_t at = 0;
#ifdef AVX2
    // These stores pass by the processor's caches, which keeps Python's own data in them.
    if (is_salted && (uintptr_t)to % 32 == 0 && has_avx2()) {
        at = size - size % 64;
        sum = stream_with_avx2(to, from, at, offset);
    } else if ((uintptr_t)to % 16 == 0) {
        __m128i sums = _mm_setzero_si128(), products = sums;
        __m128i offsets = _mm_set_epi64x((long long)(offset + STEP), (long long)offset);
        for (; at + 64 <= size; at += 64) {
            _mm_prefetch(from + at + 1024, _MM_HINT_NTA);
            for (size_t part = 0; part < 64; part += 16) {
                __m128i words = _mm_loadu_si128((const __m128i *)(from + at + part));
                _mm_stream_si128((__m128i *)(to + at + part), words);
                if (is_salted) {
                    words = _mm_add_epi64(words, offsets);
                    offsets = _mm_add_epi64(offsets, _mm_set1_epi64x((long long)(2 * STEP)));
                    __m128i swapped = _mm_shuffle_epi32(words, _MM_SHUFFLE(2, 3, 0, 1));
                    products = _mm_add_epi64(products, _mm_mul_epu32(words, swapped));
                }
                sums = _mm_add_epi64(sums, words);
            }
        }
        _mm_sfence();
        uint64_t halves[2];
        sums = _mm_add_epi64(sums, products);
        memcpy(halves, &sums, sizeof halves);
        sum = halves[0] + halves[1];
    }
    offset += at / 8 * STEP;
#endif
    for (; at + 8 <= size; at += 8, offset += STEP) {
        memcpy(&word, from + at, 8);
        memcpy(to + at, &word, 8);
        sum += term(word, offset, is_salted);
    }
    if (at == size) return sum;
    word = 0;
    memcpy(&word, from + at, size - at);
    memcpy(to + at, &word, size - at);
    return sum + term(word, offset, is_salted);
}

typedef struct {
    Bytes map;
    Record record;
    const Bytes *parts;
    size_t part_count, row;
} Copy;

static bool copy_parts(const void *argument) {
    const Copy *copy = argument;
    Bytes map = copy->map;
    Record record = copy->record;
    uint64_t start = (uint64_t)record.offset, at = start, sum = 0;
    for (const Bytes *part = copy->parts; part < copy->parts + copy->part_count; part++) {
        if (at > map.size || part->size > map.size - at) return false;
        char *to = part->data + copy->row * part->size;
        uint64_t offset = (uint64_t)record.salt + (at - start) / 8 * STEP;
        sum += record.salt ? copy_and_sum(to, map.data + at, part->size, offset, true)
                           : copy_and_sum(to, map.data + at, part->size, 0, false);
        at += (part->size + 7) / 8 * 8;
    }
    return sum == (uint64_t)record.checksum && at - start == (uint64_t)record.length;
}

int gather_entry(Bytes map, Record record, const Bytes *parts, size_t part_count, size_t row) {
    return run_guarded(copy_parts, &(Copy){map, record, parts, part_count, row});
}
