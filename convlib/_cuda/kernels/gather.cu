// windows[..., tap, output] = image[..., the element that they read], bit for bit.

#include "../include/windows.cuh"

KERNEL(WINDOW_THREAD_COUNT, 1) gather(BY_VALUE Params params, const char* image, char* windows) {
    Index rest = get_grid_thread_index(), outputs[AXIS_COUNT], source = 0, destination = 0;
    if (rest >= params.thread_count) return;
    bool is_inside = true;
    UNROLL for (int i = AXIS_COUNT - 1; i >= 0; i--) outputs[i] =
        extract_index(rest, params.axes[i].outputs);
    UNROLL for (int i = AXIS_COUNT - 1; i >= 0; i--) {
        const WindowAxis& axis = params.axes[i];
        const Index tap = extract_index(rest, axis.taps),
                    index = map_window_element(axis, outputs[i], tap).index;
        is_inside &= index != OUTSIDE;
        source += index * axis.image_stride;
        destination += outputs[i] * axis.output_stride + tap * axis.tap_stride;
    }
    const Format& format = config.image.format;
    const int byte_count = min(format.byte_count, 8);
    const Repeats& repeats = params.repeats;
    UNROLL for (int i = 0; i < format.byte_count << format.is_complex; i += byte_count) {
        unsigned words[MAX_REPEAT_COUNT][2] = {};
        UNROLL for (int j = 0; j < MAX_REPEAT_COUNT; j++) {
            const char* const address = image + (source + j * repeats.image_stride + i);
            if (is_inside && j < repeats.size)
                load_bytes(config.image, words[j], address, byte_count);
            if (!is_inside) words[j][0] = params.fill[i / 4], words[j][1] = params.fill[i / 4 + 1];
        }
        UNROLL for (int j = 0; j < MAX_REPEAT_COUNT; j++) {
            char* const address = windows + (destination + j * repeats.window_stride + i);
            if (j < repeats.size) store_bytes(config.windows, address, words[j], byte_count);
        }
    }
}
