// Lets Clang read MinGW's headers while it imitates Microsoft's compiler, whose own headers are not free to fetch.

#include <_mingw.h>
#undef __forceinline
#define __MINGW_IMPORT extern __declspec(dllimport)
