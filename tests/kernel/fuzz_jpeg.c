// Besides the trials' own checks, libjpeg-turbo must have no complaint about any file that the kernel takes, and must
// give nearly the same pixels.

#include "trials.h"

#include <jpeglib.h>

#define WIDEST_GAP 8

static void complain(j_common_ptr reader) {
    reader->err->output_message(reader);
    abort();
}

static void complain_of_warnings(j_common_ptr reader, int level) {
    if (level < 0) complain(reader);
}

static void compare_row(const Pixels *ours, size_t y, JSAMPROW theirs, size_t width) {
    for (size_t x = 0; x < width; x++)
        for (int n = 0; n < ours->channels; n++)
            CHECK(abs(ours->planes[n][y * ours->stride + x] - theirs[x * (size_t)ours->channels + n]) <= WIDEST_GAP);
}

static void compare_with_libjpeg(const uint8_t *data, size_t size) {
    struct jpeg_error_mgr errors;
    struct jpeg_decompress_struct reader = {.err = jpeg_std_error(&errors)};
    errors.error_exit = complain;
    errors.emit_message = complain_of_warnings;
    jpeg_create_decompress(&reader);
    jpeg_mem_src(&reader, data, size);
    jpeg_read_header(&reader, TRUE);
    CHECK(reader.jpeg_color_space == (reader.num_components == 1 ? JCS_GRAYSCALE : JCS_YCbCr));
    jpeg_start_decompress(&reader);
    static Workspace workspace;
    workspace.routines = fastest_routines();
    Job job = {.kind = JPEG, .source.jpeg = {data, size, 1}, .box = {0, 0, reader.output_height, reader.output_width}};
    Decoded whole;
    bool is_taken = decode_picture(&workspace, &job, &whole);
    JSAMPROW row = malloc(3 * (size_t)reader.output_width);
    for (size_t y = 0; y < reader.output_height; y++) {
        jpeg_read_scanlines(&reader, &row, 1);
        if (is_taken) compare_row(&whole.pixels, y, row, reader.output_width);
    }
    jpeg_finish_decompress(&reader);
    jpeg_destroy_decompress(&reader);
    free(row);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Shape shape;
    if (measure_jpeg(data, size, &shape)) CHECK(shape.profile_end <= size);
    if (try_jpeg(data, size)) compare_with_libjpeg(data, size);
    return 0;
}
