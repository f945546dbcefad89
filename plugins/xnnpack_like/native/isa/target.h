/* Compiles what follows, up to END_TARGET, for the instructions in TARGET; the rest of the wheel stays baseline. */
#include <math.h>
#include <string.h>

#include "../kernels.h"

#define PRAGMA(text) _Pragma(#text)
#define EXPANDED_PRAGMA(text) PRAGMA(text)
#if defined(__clang__)
EXPANDED_PRAGMA(clang attribute push(__attribute__((target(TARGET))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
EXPANDED_PRAGMA(GCC target(TARGET))
#define END_TARGET
#endif
