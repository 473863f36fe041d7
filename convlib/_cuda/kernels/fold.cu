// The adjoint of gather.cu. A thread finds the window elements that read its element of the image
// and adds them in a fixed order, so no two threads write one scalar.

#include "../include/windows.cuh"

// A window element on one axis. `tap` is the axis's tap count once no reader is left.
struct Reader {
    Index tap, output;
};

// The first reader of element `index`, from `reader` on. It skips a run of the boundary at a time.
RARELY_CALLED Reader search_reader(const WindowAxis& axis, Index index, Reader reader) {
    for (; reader.tap < axis.taps.value; reader.tap++, reader.output = 0) {
        while (reader.output < axis.outputs.value) {
            const IndexRun run = map_window_element(axis, reader.output, reader.tap);
            if (run.index == index) return reader;
            Long distance = (index - run.index) * run.direction;
            if (distance <= 0 || distance >= run.length) distance = run.length;
            const Long remainder = extract_index(distance, Long(axis.stride.value));
            reader.output += min<Long>(distance + (remainder > 0), axis.outputs.value);
        }
    }
    return reader;
}

// As search_reader, in closed form if the axis lists its runs.
DEVICE Reader find_reader(const WindowAxis& axis, Index index, Reader reader) {
    if (axis.run_count < 0) return search_reader(axis, index, reader);
    NO_UNROLL for (; reader.tap < axis.taps.value; reader.tap++, reader.output = 0) {
        NO_UNROLL for (int i = 0; i < axis.run_count; i++) {
            const CoordinateRun& run = axis.runs[i];
            const Index distance = (index - run.first) * run.direction;
            if (run.direction ? !is_in_range(distance, run.length) : index != run.first) continue;
            // The outputs whose product with the stride is in [begin, end) read the element.
            const Index begin = run.begin + distance - reader.tap * axis.dilation,
                        end = begin + (run.direction ? 1 : run.length);
            Index output = max<Index>(begin, 0) + axis.stride.value - 1;
            extract_index(output, axis.stride);
            output = max(output, reader.output);
            if (output < axis.outputs.value && output * axis.stride.value < end)
                return {reader.tap, output};
        }
    }
    return reader;
}

// The real (0) or imaginary (1) part of the element at `address`.
DEVICE Scalar load_part(const ArrayConfig& array, const char* address, int part) {
    if (part && !array.format.is_complex) return 0;
    unsigned words[2] = {};
    load_bytes(array, words, address + part * array.format.byte_count, array.format.byte_count);
    return unpack_scalar(array.format, words, 0);
}

KERNEL(WINDOW_THREAD_COUNT, 1) fold(BY_VALUE Params params, char* image, const char* windows) {
    Index rest = get_grid_thread_index(), indices[AXIS_COUNT], destination = params.start;
    if (rest >= params.thread_count) return;
    const Format& format = config.image.format;
    const int part = extract_index(rest, 1 + format.is_complex);
    Reader first_readers[AXIS_COUNT], readers[AXIS_COUNT];
    bool has_reader = true;
    UNROLL for (int i = AXIS_COUNT - 1; i >= 0; i--) {
        const WindowAxis& axis = params.axes[i];
        const Index index = extract_index(rest, axis.written_count);
        destination += index * axis.image_stride;
        indices[i] = axis.first + index;
        readers[i] = first_readers[i] = find_reader(axis, indices[i], {0, 0});
        has_reader &= readers[i].tap < axis.taps.value;
    }
    if (config.accumulates && !has_reader) return;
    const Repeats& repeats = params.repeats;
    CompensatedSum sums[MAX_REPEAT_COUNT];
    auto add_terms = [&](const ArrayConfig& array, const char* first, Index stride) {
        Scalar terms[MAX_REPEAT_COUNT] = {};
        UNROLL for (int i = 0; i < MAX_REPEAT_COUNT; i++) {
            if (i < repeats.size) terms[i] = load_part(array, first + i * stride, part);
        }
        UNROLL for (int i = 0; i < MAX_REPEAT_COUNT; i++) sums[i].add_term(terms[i]);
    };
    if (config.accumulates) add_terms(config.image, image + destination, repeats.image_stride);
    while (has_reader) {
        Index source = 0;
        has_reader = false;
        UNROLL for (int i = AXIS_COUNT - 1; i >= 0; i--) {
            const WindowAxis& axis = params.axes[i];
            source += readers[i].tap * axis.tap_stride + readers[i].output * axis.output_stride;
            if (has_reader) continue;
            // An axis that has no reader left starts again, and the next axis advances.
            readers[i] = find_reader(axis, indices[i], {readers[i].tap, readers[i].output + 1});
            has_reader = readers[i].tap < axis.taps.value;
            if (!has_reader) readers[i] = first_readers[i];
        }
        add_terms(config.windows, windows + source, repeats.window_stride);
    }
    UNROLL for (int i = 0; i < MAX_REPEAT_COUNT; i++) {
        unsigned words[2] = {};
        pack_scalars(format, words, &sums[i].total, 1);
        const Index offset = destination + i * repeats.image_stride + part * format.byte_count;
        if (i < repeats.size) store_bytes(config.image, image + offset, words, format.byte_count);
    }
}
