// Besides the trials' own checks, libjpeg-turbo must have no complaint about any file that the kernel takes.

#include "trials.h"

#include <jpeglib.h>

static void complain(j_common_ptr reader) {
    reader->err->output_message(reader);
    abort();
}

static void complain_of_warnings(j_common_ptr reader, int level) {
    if (level < 0) complain(reader);
}

static void decode_with_libjpeg(const uint8_t *data, size_t size) {
    struct jpeg_error_mgr errors;
    struct jpeg_decompress_struct reader = {.err = jpeg_std_error(&errors)};
    errors.error_exit = complain;
    errors.emit_message = complain_of_warnings;
    jpeg_create_decompress(&reader);
    jpeg_mem_src(&reader, data, size);
    jpeg_read_header(&reader, TRUE);
    CHECK(reader.jpeg_color_space == (reader.num_components == 1 ? JCS_GRAYSCALE : JCS_YCbCr));
    jpeg_start_decompress(&reader);
    JSAMPROW row = malloc(3 * (size_t)reader.output_width);
    while (reader.output_scanline < reader.output_height) jpeg_read_scanlines(&reader, &row, 1);
    jpeg_finish_decompress(&reader);
    jpeg_destroy_decompress(&reader);
    free(row);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Shape shape;
    measure_jpeg(data, size, &shape);
    if (try_jpeg(data, size)) decode_with_libjpeg(data, size);
    return 0;
}
