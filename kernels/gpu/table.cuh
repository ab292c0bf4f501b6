/* kernels/gpu/table.cuh: lists the functions that both arithmetics share. */
#pragma once

#include "kernels/gpu/ops.cuh"
#include "kernels/gpu/recurrence.cuh"
#include "kernels/gpu/rope.cuh"
#include "kernels/gpu/streams.cuh"

namespace lks {

/* The caller adds matrix_bytes, matrix, embed, matmul, attention and attend_latent. */
template <arithmetic (&Math)(), class Out> lks_backend shared_table() {
    lks_backend table = {};
    table.name = LKS_BACKEND_NAME;
    table.open = [](lks_device **out, uint32_t index, uint32_t, uint32_t, lks_fault *fault) {
        return open_device(out, Math(), index, fault);
    };
    table.close = close_device;
    table.describe = describe;
    table.bank_bytes = bank_bytes;
    table.scratch_bytes = [](const lks_limits *limits) { return scratch_bytes(Math(), limits); };
    table.reserve = reserve;
    table.floats = floats;
    table.write_rows = write_rows;
    table.lend_memory = lend_memory;
    table.take_back = free_pinned;
    table.bank = create_bank;
    table.write_bank_rows = write_bank_rows;
    table.attach_pages = attach_pages;
    table.attach_state = attach_state;
    table.copy_pages = copy_pages;
    table.pin = pin;
    table.run = run;
    table.read_floats = table.write_floats = copy_floats;
    table.rope = rope;
    table.rms_norm = rms_norm<Out>;
    table.swiglu = swiglu<Out>;
    table.rms_norm_columns = rms_norm_columns<Out>;
    table.swiglu_columns = swiglu_columns<Out>;
    table.weighted_swiglu = weighted_swiglu<Out>;
    table.store_kv = store_kv<Out>;
    table.take_rows = take_rows<Out>;
    table.copy_rows = copy_rows;
    table.sample = sample;
    table.experts = experts;
    table.route = route;
    table.run_wave = run_wave;
    table.add_picks = add_picks;
    table.send = send;
    table.await_send = await_send;
    table.collapse_streams = collapse_streams<Out>;
    table.expand_streams = expand_streams;
    table.average_streams = average_streams;
    table.compress = compress;
    table.choose_rows = choose_rows;
    table.recur = recur<Out>;
    table.previous_rows = previous_rows;
    table.keep_rows = keep_rows;
    return table;
}

} // namespace lks
