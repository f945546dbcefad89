/* The paths that older compilers cannot build, and so leave out. Define one as 0 if only the assembler is too old. */
#pragma once

#if !defined(WITH_AVXVNNI) && defined(__x86_64__) && defined(__has_include)
#if __has_include(<avxvnniintrin.h>) /* GCC 11, Clang 12 */
#define WITH_AVXVNNI 1
#endif
#endif

#if !defined(WITH_I8MM) && defined(__aarch64__)
#if defined(__clang__) ? __clang_major__ >= 16 : __GNUC__ >= 10
#define WITH_I8MM 1
#endif
#endif
