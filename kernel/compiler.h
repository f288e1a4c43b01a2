// All that is spelled differently by GCC and Clang, and by Microsoft's compiler.

#ifndef COMPILER_H
#define COMPILER_H

#include <stdbool.h>
#include <stdint.h>

#if defined(_MSC_VER)
#define ALWAYS_INLINE static __forceinline
#define RARELY(condition) (condition)
#elif defined(__GNUC__)
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define RARELY(condition) __builtin_expect(!!(condition), 0)
#else
#define ALWAYS_INLINE static inline
#define RARELY(condition) (condition)
#endif

// Compilers know this sequence, and use one instruction where the processor has it.
ALWAYS_INLINE uint64_t count_bits(uint64_t bits) {
    bits -= bits >> 1 & 0x5555555555555555u;
    bits = (bits & 0x3333333333333333u) + (bits >> 2 & 0x3333333333333333u);
    return ((bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0Fu) * 0x0101010101010101u >> 56;
}

// The number of the lowest bit that is set. There must be one.
#if defined(__GNUC__)
ALWAYS_INLINE int lowest_bit(uint64_t bits) { return __builtin_ctzll(bits); }
#else
ALWAYS_INLINE int lowest_bit(uint64_t bits) { return (int)count_bits(~bits & (bits - 1)); }
#endif

// Where AVX2 is defined, a function that is marked with it may use those instructions and BMI2's. Call it only if
// has_avx2(). Every processor that has both has BMI1 and MOVBE too.
#if defined(__GNUC__) && defined(__x86_64__) && !defined(_MSC_VER)

#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,bmi,bmi2,movbe")))
static inline bool has_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2"); }

// Microsoft's compiler takes any instruction in any function. When Clang imitates it, it takes only those of its flags.
#elif defined(_M_X64) && !defined(_M_ARM64EC) && (!defined(__clang__) || (defined(__AVX2__) && defined(__BMI2__)))

#include <intrin.h>
#define AVX2
static inline bool has_avx2(void) {
    static volatile int answer = -1;  // It is kept, since a virtual machine takes microseconds to give it.
    if (answer < 0) {
        int highest[4], basic[4], extended[4];
        __cpuid(highest, 0);
        __cpuid(basic, 1);
        __cpuidex(extended, 7, 0);
        bool system_saves_registers = (basic[2] >> 27 & 1) && (_xgetbv(0) & 6) == 6;
        answer = system_saves_registers && highest[0] >= 7 && (extended[1] >> 5 & 1) && (extended[1] >> 8 & 1);
    }
    return answer;
}

#endif

#endif
