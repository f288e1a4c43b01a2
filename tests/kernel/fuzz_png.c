#include "trials.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    try_png(data, size);
    return 0;
}
